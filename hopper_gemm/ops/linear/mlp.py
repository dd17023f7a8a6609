"""Two linear layers with an activation between, and no kernel but their GEMMs.

The first GEMM's epilogue applies the activation. In backward, the epilogue of the second layer's
input gradient applies its derivative, and sums the first layer's bias gradient.

Each layer is one node of the autograd graph, which owns that layer's parameters and whose first
output alone has a gradient. Pipeline schedules that split the backward pass rely on both.
"""

from typing import Any

import torch

from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.epilogues.taps import ColumnSum
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED
from hopper_gemm.ops.linear.layer import (
    layer_request,
    pair_gradients,
    rows,
    save_layer,
    weight_gradient,
)
from hopper_gemm.ops.linear.linear import linear_in
from hopper_gemm.ops.matmul.plain import mm
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.checkpointing import has_saved_tensor_hooks, saving_first
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain, needs_grad, operator, wanted
from hopper_gemm.torch_private import backward_keeps_graph, is_any_autocast_enabled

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
    if is_any_autocast_enabled():
        tensors = map(autocast, (x, first, up, first_bias, second, second_bias))
        x, first, up, first_bias, second, second_bias = tensors
    # A gated layer's bias has two halves, and takes the ordinary way to its gradient.
    sums = activation not in GATED and first_bias is not None and first_bias.requires_grad
    pre, hidden = _first_layer(x, first, up, first_bias, activation, float8)
    result: Tensor = _second_layer(
        hidden.detach(), pre, second, second_bias, activation, sums, float8
    )
    return result


def _first_forward(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, activation: str, float8: str
) -> tuple[Tensor, Tensor]:
    """The values before the activation, and after it. Only the former take a gradient."""
    hidden, pre = engine.run(layer_request(x, weight, up, bias, None, float8, activation, True))
    return pre, hidden


def _first_fake(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, activation: str, float8: str
) -> tuple[Tensor, Tensor]:
    hidden, pre = check(layer_request(x, weight, up, bias, None, float8, activation, True))
    return pre.new(x), hidden.new(x)


def _first_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, up, bias, _, float8 = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    save_layer(ctx, x, weight, up, bias, None, float8)


def _first_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    x, _, *weights = ctx.saved_tensors
    *needed, bias_wanted = wanted(ctx)[:4]
    sums = getattr(grad, "_column_sums", None) if bias_wanted else None
    *grads, grad_bias = pair_gradients(
        ctx, grad, x, weights, [*needed, bias_wanted and sums is None]
    )
    return *grads, grad_bias if sums is None else sums, None, None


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
    recipe = recipe_of(key_of(derivative, ColumnSum) if sums else key_of(derivative))
    options = Options(recipe, float8=float8)
    results = engine.run(
        Request(Operand(grad), Operand(weight), options, out, inputs(pre), (), outs)
    )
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


def _second_forward(
    hidden: Tensor,
    pre: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    sums: bool,
    float8: str,
) -> Tensor:
    """The second layer. `hidden` is the activation of `pre`, which gets the gradient instead."""
    return engine.run(layer_request(hidden, weight, None, bias, None, float8))[0]


def _second_result(
    hidden: Tensor, pre: Tensor, weight: Tensor, *_: Any
) -> tuple[tuple[int, ...], torch.dtype]:
    return (*hidden.shape[:-1], weight.shape[0]), hidden.dtype


def _second_fake(hidden: Tensor, *others: Any) -> Tensor:
    return hidden.new_empty(_second_result(hidden, *others)[0])


def _second_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, pre, weight, _, ctx.activation, ctx.sums, ctx.float8 = inputs
    ctx.owns_pre = not has_saved_tensor_hooks()  # a hook may keep what it is given
    ctx.save_for_backward(hidden if weight.requires_grad else None, pre, weight)


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    hidden, pre, weight = ctx.saved_tensors
    pre_wanted, weight_wanted, bias_wanted = wanted(ctx)[1:4]
    grad_pre = grad_weight = None
    if torch.is_grad_enabled():  # create_graph=True: autograd must see the activation
        # The new graph reads `pre`, and adds to its gradient.
        ctx.owns_pre = ctx.sums = False
        [hidden] = recipe_of(key_of(ACTIVATIONS[ctx.activation].piece)).reference(pre, [], [])
        hidden = hidden.to(pre.dtype)
    if weight_wanted:
        grad_weight = weight_gradient(grad, hidden, weight.stride(0) == 1, ctx.float8)
    if pre_wanted and torch.is_grad_enabled():
        grad_hidden = mm(grad, weight, None, "", ctx.float8)
        [grad_pre] = torch.autograd.grad(hidden, pre, grad_hidden, create_graph=True)
    elif pre_wanted:
        grad_pre = _fused_gradient(ctx, grad, weight, pre)
    grad_bias = rows(grad).sum(0) if bias_wanted else None
    return None, grad_pre, grad_weight, grad_bias, None, None, None


def _fused_gradient(ctx: Any, grad: Tensor, weight: Tensor, pre: Tensor) -> Tensor:
    """The gradient of `pre`, from one GEMM."""
    settings = ctx.activation, ctx.sums, ctx.float8
    if ctx.owns_pre and is_plain(grad, weight, pre) and not backward_keeps_graph():
        grad_pre: Any = pre.data  # nobody will read `pre` again, so its gradient takes its memory
        column_sums = _write_gradient(grad, weight, grad_pre, grad_pre, *settings)
    else:
        grad_pre, column_sums = _mlp_gradient(grad, weight, pre, *settings)
    if ctx.sums and not torch.compiler.is_dynamo_compiling():  # which sets no attribute
        grad_pre._column_sums = column_sums  # if they get lost, the first layer sums for itself
    result: Tensor = grad_pre
    return result


_first_layer = operator(
    "mlp_first_layer", _first_forward, _first_fake, _first_save, _first_backward, tensors=4
)
_second_layer = saving_first(
    operator(
        "mlp_second_layer", _second_forward, _second_fake, _second_save, _second_backward, tensors=4
    ),
    _second_result,
    _second_save,
    _second_backward,
    tensors=4,
)
