"""Two linear layers with an activation between, and no kernel but their GEMMs.

The first GEMM's epilogue applies the activation. In backward, the epilogue of the second layer's
input gradient applies its derivative, and sums the first layer's bias gradient.
"""

from typing import Any

import torch

from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.epilogues.taps import ColumnSum
from hopper_gemm.ops.activations import ACTIVATIONS, GATED
from hopper_gemm.ops.dispatch import (
    autocast,
    custom_op,
    is_plain,
    needs_grad,
    operator,
    refuse_second_derivatives,
    wanted,
)
from hopper_gemm.ops.float8 import product_in
from hopper_gemm.ops.fusion import Fusion
from hopper_gemm.ops.layer import activated_linear, rows, run_linear, weight_gradient
from hopper_gemm.ops.linear import linear_in

Tensor = torch.Tensor


def mlp(
    x: Tensor,
    first: Tensor,
    up: Tensor | None,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None,
    activation: str,
    float8: str,
) -> Tensor:
    """`linear(linear(x, first or (first, up), first_bias, activation), second, second_bias)`."""
    if x.dim() < 2 or not needs_grad(x, first, up, first_bias):
        hidden = linear_in(float8, x, first if up is None else (first, up), first_bias, activation)
        return linear_in(float8, hidden, second, second_bias)
    if float8 and x.dim() > 2:  # blocks are of a matrix
        flat = mlp(rows(x), first, up, first_bias, second, second_bias, activation, float8)
        return torch.unflatten(flat, 0, x.shape[:-1])
    if torch._C._is_any_autocast_enabled():
        tensors = map(autocast, (x, first, up, first_bias, second, second_bias))
        x, first, up, first_bias, second, second_bias = tensors
    # A gated layer's bias has two halves, and takes the ordinary way to its gradient.
    summed_bias = None if activation in GATED else first_bias
    first_bias = first_bias if summed_bias is None else summed_bias.detach()
    hidden, pre = activated_linear(x, first, up, first_bias, None, None, activation, True, float8)
    result: Tensor = _second_layer(
        hidden.detach(), pre, second, second_bias, summed_bias, activation, float8
    )
    return result


def _write_gradient(
    grad: Tensor,
    weight: Tensor,
    pre: Tensor,
    grad_pre: Tensor,
    activation: str,
    sums: bool,
    float8: str,
) -> Tensor:
    """Writes the gradient of `pre`, which it may overwrite, and returns its columns' sums."""
    derivative, inputs = ACTIVATIONS[activation].derivative, ACTIVATIONS[activation].inputs
    out, *outs = inputs(grad_pre)
    fusion = Fusion(recipe_of(key_of(derivative, *[ColumnSum] * sums)), inputs(pre), outs=outs)
    results = product_in(float8, grad, weight, out, None, fusion)
    return results[-1] if sums else pre.new_empty(0, dtype=torch.float32)


@custom_op("mlp_gradient")
def _mlp_gradient(
    grad: Tensor, weight: Tensor, pre: Tensor, activation: str, sums: bool, float8: str
) -> tuple[Tensor, Tensor]:
    grad_pre = pre.new_empty(pre.shape)
    return grad_pre, _write_gradient(grad, weight, pre, grad_pre, activation, sums, float8)


@_mlp_gradient.register_fake
def _mlp_gradient_fake(
    grad: Tensor, weight: Tensor, pre: Tensor, activation: str, sums: bool, float8: str
) -> tuple[Tensor, Tensor]:
    return pre.new_empty(pre.shape), pre.new_empty(
        pre.shape[-1] if sums else 0, dtype=torch.float32
    )


def _forward(
    hidden: Tensor,
    pre: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    first_bias: Tensor | None,
    activation: str,
    float8: str,
) -> Tensor:
    """`hidden` is the activation of `pre`. The gradient goes to `pre` and `first_bias` instead."""
    return run_linear(hidden, weight, None, bias, None, float8)[0]


def _fake(hidden: Tensor, pre: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(*hidden.shape[:-1], weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, pre, weight, _, _, ctx.activation, ctx.float8 = inputs
    # A saved-tensor hook may keep what it is given.
    ctx.owns_pre = torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    ctx.save_for_backward(hidden if weight.requires_grad else None, pre, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("a fused MLP")
    hidden, pre, weight = ctx.saved_tensors
    float8 = ctx.float8
    weight_wanted, bias_wanted, sums = wanted(ctx)[2:5]
    grad_weight = (
        weight_gradient(grad, hidden, weight.stride(0) == 1, float8) if weight_wanted else None
    )
    runs_again = torch._C._autograd._get_current_graph_task_keep_graph()
    if ctx.owns_pre and not runs_again and is_plain(grad, weight, pre):
        # Nobody will read `pre` again, so its gradient takes its memory. `.data` hides the write
        # from the first layer, which saved `pre` too.
        grad_pre = pre.data
        column_sums = _write_gradient(
            grad, weight, grad_pre, grad_pre, ctx.activation, sums, float8
        )
    else:
        grad_pre, column_sums = _mlp_gradient(grad, weight, pre, ctx.activation, sums, float8)
    grad_bias = rows(grad).sum(0) if bias_wanted else None
    return None, grad_pre, grad_weight, grad_bias, column_sums if sums else None, None, None


_second_layer = operator("mlp_second_layer", _forward, _fake, _save, _backward, tensors=5)
