"""A linear layer as two operators: a plain one, and one with an activation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.epilogues.recipe import join
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.checks import check_addend, check_like
from hopper_gemm.gemm.float8 import for_weight_gradient
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.addmm import accumulate, add_product
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED, layer_recipe
from hopper_gemm.ops.matmul.plain import gradient_like, mm, refuse_float8_gradients, summable
from hopper_gemm.ops.pytorch.dispatch import operator, refuse_second_derivatives, wanted

Tensor = torch.Tensor


def rows(tensor: Tensor) -> Tensor:
    # Not `flatten`, which the batched gradients of a vectorised Jacobian do not take.
    *leading, width = tensor.shape
    return tensor if len(leading) == 1 else tensor.reshape(math.prod(leading), width)


def weight_gradient(
    grad: Tensor, x: Tensor, is_column_major: bool, float8: str, buffer: Tensor | None = None
) -> Tensor | None:
    """`grad.T @ x` over all rows; or None, once that has been added to `buffer`."""
    float8 = for_weight_gradient(float8)
    if buffer is None:
        return gradient_like(rows(grad).T, rows(x), (), is_column_major, float8)
    accumulate(buffer, rows(grad).T.detach(), rows(x).detach(), float8)
    return None


@functools.cache
def _options(
    has_bias: bool, out_dtype: torch.dtype | None, float8: str, activation: str | None, keeps: bool
) -> Options:
    recipe = layer_recipe(int(has_bias), activation, keeps)
    return Options(recipe, out_dtype, float8=float8, transposes_b=True, check=_check_layer)


def layer_request(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    float8: str,
    activation: str | None = None,
    keeps: bool = False,
) -> Request:
    """A layer's forward pass. With `keeps`, it also gives the values before the activation."""
    options = _options(bias is not None, out_dtype, float8, activation, keeps)
    weights = Operand(weight, None, None if up is None else Operand(up))
    return Request(Operand(x), weights, options, None, () if bias is None else (bias,))


def check_layer_shapes(x: Tensor, weight: Tensor) -> None:
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}. Pass x as (..., in) and "
            "weight as (out, in)."
        )


def _check_layer(request: Request) -> None:
    """What `linear` asks beyond the engine, in the names of its own arguments."""
    x, weight, weights = request.a.data, request.b.data, request.b.parts()
    check_like("weight", weight, "x", x)
    check_layer_shapes(x, weight)
    for bias in request.inputs:
        shape = (*x.shape[:-1], weight.shape[0] * len(weights))
        check_addend("bias", bias, x, shape, request.options.out_dtype or x.dtype)


def _layer_gradients(
    ctx: Any, grad: Tensor, x: Tensor, weights: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Of x, each weight and the bias, where `needed`, from the gradient before the activation."""
    dtype, strides, bias_shape, buffer, float8 = ctx.layer
    refuse_float8_gradients(dtype)
    if buffer is not None:
        refuse_second_derivatives("linear with weight_grad")
    x_wanted, *weights_wanted, bias_wanted = needed
    grad_bias = summable(grad).sum_to_size(bias_shape) if bias_wanted else None
    parts, buffers = [grad.to(dtype)], [buffer]
    if len(weights_wanted) == 2:
        parts = list(parts[0].tensor_split(2, -1))
        buffers = [None, None] if buffer is None else buffer.tensor_split(2)
    grad_x = mm(parts[0], weights[0], None, "", float8) if x_wanted else None
    if grad_x is not None and len(parts) == 2:
        total = add_product(rows(grad_x), rows(parts[1]), weights[1], None, 1.0, 1.0, float8)
        grad_x = total.view_as(grad_x)
    grad_weights = [
        weight_gradient(part, x, strides[0] == 1, float8, buffer) if is_wanted else None
        for part, is_wanted, buffer in zip(parts, weights_wanted, buffers, strict=True)
    ]
    return [grad_x, *grad_weights, grad_bias]


def _plain_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_grad: Tensor | None,
    out_dtype: torch.dtype | None,
    float8: str,
) -> Tensor:
    return engine.run(layer_request(x, weight, None, bias, out_dtype, float8))[0]


def _plain_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, out_dtype: Any, float8: str
) -> Tensor:
    [result] = check(layer_request(x, weight, None, bias, out_dtype, float8))
    return result.new(x)


def _plain_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, out_dtype: Any, float8: str
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype, unchecked."""
    return (*x.shape[:-1], *weight.shape[:1]), out_dtype or x.dtype


def _plain_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, buffer, _, float8 = inputs
    # The buffer is not saved for backward: other layers and steps add to it meanwhile.
    ctx.layer = x.dtype, weight.stride(), bias is not None and bias.shape, buffer, float8
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _wanted(ctx: Any) -> list[bool]:
    *_, buffer, _ = ctx.layer
    return wanted(ctx, has_side_effects=buffer is not None)


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return *_layer_gradients(ctx, grad, x, [weight], _wanted(ctx)[:3]), None, None, None


def _activated_forward(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    weight_grad: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str,
    keeps: bool,
    float8: str,
) -> tuple[Tensor, Tensor]:
    """The result and, with `keeps`, the values before the activation."""
    results = engine.run(layer_request(x, weight, up, bias, out_dtype, float8, activation, keeps))
    return results[0], results[1] if keeps else x.new_empty(0)


def _activated_fake(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, _: Any, *options: Any
) -> tuple[Tensor, Tensor]:
    out_dtype, activation, keeps, float8 = options
    results = check(layer_request(x, weight, up, bias, out_dtype, float8, activation, keeps))
    return results[0].new(x), results[1].new(x) if keeps else x.new_empty(0)


def _activated_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, up, bias, buffer, _, ctx.activation, _, float8 = inputs
    ctx.set_materialize_grads(False)
    ctx.layer = x.dtype, weight.stride(), bias is not None and bias.shape, buffer, float8
    ctx.is_pair = up is not None
    keeps_x = weight.requires_grad or (up is not None and up.requires_grad)
    weights = (weight, up) if x.requires_grad else ()
    ctx.save_for_backward(x if keeps_x else None, output[1], *weights)


def _activated_backward(
    ctx: Any, grad: Tensor | None, grad_pre: Tensor | None
) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("linear with an activation")
    x, pre, *weights = ctx.saved_tensors
    if grad is not None:
        if grad.dtype in FLOAT8_NAMES:  # PyTorch's derivatives do not take it
            grad, pre = grad.float(), pre.float()
        activation = ACTIVATIONS[ctx.activation]
        parts = activation.derivative(*activation.inputs(pre)).reference(grad)
        through = join(parts) if ctx.activation in GATED else parts
        grad_pre = through if grad_pre is None else through + grad_pre
    if grad_pre is None:
        return (None,) * 9
    needed = _wanted(ctx)[:4]
    if not ctx.is_pair:
        del needed[2]
    grads = _layer_gradients(ctx, grad_pre, x, weights, needed)
    if not ctx.is_pair:
        grads.insert(2, None)
    return *grads, *[None] * 5


plain_linear = operator(
    "linear",
    _plain_forward,
    _plain_fake,
    _plain_save,
    _plain_backward,
    tensors=4,
    describe=_plain_result,
)
activated_linear = operator(
    "activated_linear",
    _activated_forward,
    _activated_fake,
    _activated_save,
    _activated_backward,
    tensors=5,
)
