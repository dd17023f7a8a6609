"""`linear`, with or without an activation."""

import functools
from typing import Any

import torch

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Epilogue, key_of
from hopper_gemm.epilogues.recipe import Recipe, join, recipe_of
from hopper_gemm.epilogues.taps import Keep
from hopper_gemm.ops.activations import ACTIVATIONS, GATED
from hopper_gemm.ops.addmm import add_product, addmm
from hopper_gemm.ops.checks import check_addend, check_like, check_type, check_types, split_pair
from hopper_gemm.ops.dispatch import autocast, needs_grad, operator, refuse_second_derivatives
from hopper_gemm.ops.fusion import Fusion, Signature, signature
from hopper_gemm.ops.mm import gradient_like, mm
from hopper_gemm.ops.product import product

Tensor = torch.Tensor


def linear(
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor],
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """`F.linear`, and then an activation, in one kernel.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features). For "swiglu" and "geglu" it has the gate's rows and
            then the up projection's, or is such a pair; the result has half as many features.
        bias: added before the activation; for a gated one, the gate's and then the up projection's.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "silu", "swiglu" or "geglu".
        out_dtype: the result's dtype, by default that of `x`.
        weight_grad: an fp32 tensor of the weight's shape. Backward adds the weight's gradient to
            it, unrounded, and leaves `weight.grad` alone.
    """
    up = None
    if activation is not None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}. Use one of {', '.join(ACTIVATIONS)}.")
        weight, up = split_pair("weight", weight)
    weight = check_types(x, weight, None, out_dtype, None, ("x", "weight"))
    if bias is not None:
        check_type("bias", bias)
    if weight_grad is not None:
        _check_weight_grad(weight_grad, weight, up)
    if torch._C._is_any_autocast_enabled():
        x, weight, up, bias = autocast(x), autocast(weight), autocast(up), autocast(bias)
    if x.dim() == 1 or weight.dim() == 1:
        return _of_vectors(x, weight, up, bias, activation, out_dtype, weight_grad)
    if activation is None:
        return _plain(x, weight, bias, weight_grad, out_dtype)
    keeps = needs_grad(x, weight, up, bias)
    return activated_linear(x, weight, up, bias, weight_grad, out_dtype, activation, keeps)[0]


def rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def weight_gradient(
    grad: Tensor, x: Tensor, is_column_major: bool, buffer: Tensor | None = None
) -> Tensor | None:
    """`grad.T @ x` over all rows; or None, once that has been added to `buffer`."""
    if buffer is None:
        return gradient_like(rows(grad).T, rows(x), (), is_column_major)
    addmm(buffer, rows(grad).T.detach(), rows(x).detach(), out=buffer, out_dtype=buffer.dtype)
    return None


def _of_vectors(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    weight_grad: Tensor | None,
) -> Tensor:
    lift = torch.atleast_2d
    result = linear(
        lift(x),
        lift(weight) if up is None else (lift(weight), lift(up)),
        bias if bias is None or weight.dim() > 1 else bias.unsqueeze(-1),
        activation=activation,
        out_dtype=out_dtype,
        weight_grad=weight_grad if weight_grad is None else lift(weight_grad),
    )
    result = result.squeeze(0) if x.dim() == 1 else result
    return result.squeeze(-1) if weight.dim() == 1 else result


def _check_weight_grad(buffer: Tensor, weight: Tensor, up: Tensor | None) -> None:
    check_type("weight_grad", buffer)
    shape = tuple(weight.shape) if up is None else (2 * weight.shape[0], *weight.shape[1:])
    fits = (tuple(buffer.shape), buffer.dtype, buffer.device) == (
        shape,
        torch.float32,
        weight.device,
    )
    if not fits or buffer.requires_grad:
        raise RuntimeError(
            f"weight_grad is {tuple(buffer.shape)}, {buffer.dtype}, on {buffer.device}. Pass a "
            f"float32 tensor of shape {shape} on {weight.device}, that does not require grad."
        )


@functools.cache
def _recipe(has_bias: bool, activation: str | None, keeps: bool) -> Recipe | None:
    pieces: list[type[Epilogue]] = [Bias] * has_bias + [Keep] * keeps
    pieces += [ACTIVATIONS[activation].piece] if activation else []
    return recipe_of(key_of(*pieces)) if pieces else None


def _fusion(
    up: Tensor | None, bias: Tensor | None, activation: str | None, keeps: bool
) -> Fusion | None:
    recipe = _recipe(bias is not None, activation, keeps)
    if recipe is None:
        return None
    return Fusion(recipe, () if bias is None else (bias,), (), up if up is None else up.T)


def _signature(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str | None = None,
    keeps: bool = False,
) -> Signature:
    """Checks the arguments under their own names, and returns what they give."""
    check_like("weight", weight, "x", x)
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}. Pass x as (..., in) and "
            "weight as (out, in)."
        )
    if bias is not None:
        shape = (*x.shape[:-1], weight.shape[0] * (1 if up is None else 2))
        check_addend("bias", bias, x, shape, out_dtype or x.dtype)
    return signature(x, weight.T, out_dtype, None, _fusion(up, bias, activation, keeps))


def run_linear(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str | None = None,
    keeps: bool = False,
) -> list[Tensor]:
    arguments = (x, weight, up, bias, out_dtype, activation, keeps)
    # `product` remembers its own checks, so these run only where it would miss or misname a fault.
    if weight.dim() != 2 or (bias is not None and bias.dtype != x.dtype):
        _signature(*arguments)
    try:
        return product(x, weight.t(), None, out_dtype, None, _fusion(up, bias, activation, keeps))
    except RuntimeError:
        _signature(*arguments)
        raise


def _save_layer(
    ctx: Any, x: Tensor, weights: list[Tensor], bias: Tensor | None, buffer: Tensor | None, pre: Any
) -> None:
    ctx.x_wanted, ctx.dtype = x.requires_grad, x.dtype
    ctx.weights = [(weight.requires_grad, weight.stride(0) == 1) for weight in weights]
    ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None
    ctx.buffer = buffer  # not saved for backward: other layers and steps add to it meanwhile
    keeps_x = any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(x if keeps_x else None, pre, *(weights if x.requires_grad else ()))


def _layer_gradients(ctx: Any, grad: Tensor, x: Tensor, weights: list[Tensor]) -> list[Any]:
    """Of x, each weight and the bias, from the gradient before the activation."""
    grad_bias = None if ctx.bias_shape is None else grad.sum_to_size(ctx.bias_shape)
    count = len(ctx.weights)
    parts = grad.to(ctx.dtype).tensor_split(2, -1) if count == 2 else [grad.to(ctx.dtype)]
    grad_x = mm(parts[0], weights[0], None, "") if ctx.x_wanted else None
    if grad_x is not None and count == 2:
        grad_x = add_product(rows(grad_x), rows(parts[1]), weights[1], None, 1.0, 1.0).view_as(
            grad_x
        )
    buffers = (
        [ctx.buffer] * count if ctx.buffer is None or count == 1 else ctx.buffer.tensor_split(2)
    )
    grad_weights = [
        weight_gradient(part, x, is_column_major, buffer) if is_wanted else None
        for part, (is_wanted, is_column_major), buffer in zip(
            parts, ctx.weights, buffers, strict=True
        )
    ]
    return [grad_x, *grad_weights, grad_bias]


def _plain_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_grad: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return run_linear(x, weight, None, bias, out_dtype)[0]


def _plain_fake(x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, out_dtype: Any) -> Tensor:
    [(shape, dtype)] = _signature(x, weight, None, bias, out_dtype)
    return x.new_empty(shape, dtype=dtype)


def _plain_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, buffer, _ = inputs
    _save_layer(ctx, x, [weight], bias, buffer, None)


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, _, *weights = ctx.saved_tensors
    return *_layer_gradients(ctx, grad, x, weights), None, None


def _activated_forward(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    weight_grad: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    """The result and, with `keeps`, the values before the activation."""
    results = run_linear(x, weight, up, bias, out_dtype, activation, keeps)
    return results[0], results[1] if keeps else x.new_empty(0)


def _activated_fake(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, _: Any, *options: Any
) -> tuple[Tensor, Tensor]:
    outputs = [*_signature(x, weight, up, bias, *options), ((0,), x.dtype)]
    result, pre = (x.new_empty(shape, dtype=dtype) for shape, dtype in outputs[:2])
    return result, pre


def _activated_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, up, bias, buffer, _, ctx.activation, _ = inputs
    ctx.set_materialize_grads(False)
    _save_layer(ctx, x, [weight] if up is None else [weight, up], bias, buffer, output[1])


def _activated_backward(
    ctx: Any, grad: Tensor | None, grad_pre: Tensor | None
) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("linear with an activation")
    x, pre, *weights = ctx.saved_tensors
    # In an MLP the next layer has taken the derivative already, and only `grad_pre` arrives.
    if grad is not None:
        activation = ACTIVATIONS[ctx.activation]
        parts = activation.derivative(*activation.inputs(pre)).reference(grad)
        through = join(parts) if ctx.activation in GATED else parts
        grad_pre = through if grad_pre is None else through + grad_pre
    if grad_pre is None:
        return (None,) * 8
    grad_x, grad_weight, *grad_up, grad_bias = _layer_gradients(ctx, grad_pre, x, weights)
    return grad_x, grad_weight, *(grad_up or [None]), grad_bias, None, None, None, None


_plain = operator("linear", _plain_forward, _plain_fake, _plain_save, _plain_backward, tensors=4)
activated_linear = operator(
    "activated_linear",
    _activated_forward,
    _activated_fake,
    _activated_save,
    _activated_backward,
    tensors=5,
)
