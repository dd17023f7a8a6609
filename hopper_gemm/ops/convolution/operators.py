"""A convolution as two operators: itself, and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hopper_gemm.gemm.convolution import engine
from hopper_gemm.gemm.convolution.request import Backward, Forward
from hopper_gemm.ops.convolution.memory_format import dense_strides
from hopper_gemm.ops.linear.activations import ACTIVATIONS, layer_recipe
from hopper_gemm.ops.pytorch.dispatch import operator, refuse_second_derivatives, wanted
from hopper_gemm.plan.convolution.geometry import Geometry

Tensor = torch.Tensor


def _geometry(*fields: Any) -> Geometry:
    """From an operator's arguments, of which the dispatcher has made lists."""
    stride, dilation, before, after, groups = fields
    return Geometry(tuple(stride), tuple(dilation), tuple(before), tuple(after), groups)


def _result_layout(
    geometry: Geometry, input_shape: torch.Size, weight_shape: torch.Size, channels_last: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its shape and its strides."""
    shape = geometry.result_shape(input_shape, weight_shape)
    return shape, dense_strides(shape, channels_last)


_remembered_layout = functools.lru_cache(maxsize=4096)(_result_layout)


def forward_request(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    geometry: Geometry,
    channels_last: bool,
    activation: str = "",
    keeps: bool = False,
) -> Forward:
    """With new outputs: the result and, with `keeps`, the values before the activation."""
    layout = _remembered_layout(geometry, input.shape, weight.shape, channels_last)
    outs = [input.new_empty_strided(*layout) for _ in range(1 + keeps)]
    recipe = layer_recipe((bias is not None) + (residual is not None), activation, keeps)
    return Forward(geometry, recipe, input, weight, bias, residual, outs)


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    dilation: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    groups: int,
    channels_last: bool,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    geometry = _geometry(stride, dilation, before, after, groups)
    request = forward_request(
        input, weight, bias, residual, geometry, channels_last, activation, keeps
    )
    engine.run(request)
    return request.outs[0], request.outs[1] if keeps else input.new_empty(0)


def _forward_fake(input: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, _, *fields, channels_last, _, keeps = others
    layout = _result_layout(Geometry(*fields), input.shape, weight.shape, channels_last)
    pre = input.new_empty_strided(*layout) if keeps else input.new_empty(0)
    return input.new_empty_strided(*layout), pre


def _forward_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, residual, *ctx.numbers, ctx.activation, keeps = inputs
    pre = output[1] if keeps else None
    if ctx.activation and not keeps:  # it was exported without gradients, or `vmap` hid them
        pre = convolution(input, weight, bias, residual, *ctx.numbers, "", False)[0]
    ctx.shapes = input.shape, weight.shape
    ctx.residual_shape = None if residual is None else residual.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        input if weight.requires_grad else None,
        weight if input.requires_grad else None,
        pre,
    )


def _forward_backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    input, weight, pre = ctx.saved_tensors
    if ctx.activation:
        refuse_second_derivatives(
            "a convolution with an activation", "Drop activation, and apply it in PyTorch."
        )
        grad = ACTIVATIONS[ctx.activation].derivative(pre).reference(grad)
    of_input, of_weight, of_bias, of_residual = wanted(ctx)[:4]
    operands = input if of_weight else None, weight if of_input else None
    return (
        *_gradients_where_given(grad, *operands, *ctx.shapes, *ctx.numbers),
        grad.sum([0, *range(2, grad.dim())]) if of_bias else None,
        grad.sum_to_size(ctx.residual_shape) if of_residual else None,
        *[None] * 8,
    )


def _gradients(
    grad: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    groups: int,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    """The input's gradient if the weight is given, and the weight's if the input is."""
    geometry = _geometry(stride, dilation, before, after, groups)
    grad_input = _new_gradient(grad, input_shape, channels_last, weight is not None)
    grad_weight = _new_gradient(grad, weight_shape, channels_last, input is not None)
    if grad.numel() == 0:
        grad_weight.zero_()
    targets = None if weight is None else grad_input, None if input is None else grad_weight
    engine.run(Backward(geometry, grad, input, weight, *targets))
    return grad_input, grad_weight


def _gradients_fake(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    input_shape, weight_shape, *_, channels_last = others
    return (
        _new_gradient(grad, input_shape, channels_last, weight is not None),
        _new_gradient(grad, weight_shape, channels_last, input is not None),
    )


def _new_gradient(
    grad: Tensor, shape: Sequence[int], channels_last: bool, is_wanted: bool
) -> Tensor:
    if not is_wanted:
        return grad.new_empty(0)
    return grad.new_empty_strided(shape, dense_strides(shape, channels_last))


def _gradients_where_given(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, *others: Any
) -> tuple[Tensor | None, Tensor | None]:
    """`gradients`, with None for each that it leaves out."""
    if input is None and weight is None:
        return None, None
    grad_input, grad_weight = gradients(grad, input, weight, *others)
    return None if weight is None else grad_input, None if input is None else grad_weight


def _gradients_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shapes, ctx.numbers = inputs[3:5], inputs[5:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3])


def _gradients_backward(
    ctx: Any, along_input: Tensor | None, along_weight: Tensor | None
) -> tuple[Tensor | None, ...]:
    """A convolution is linear in each operand, so its second derivatives are convolutions too."""
    grad, input, weight = ctx.saved_tensors
    of_grad, of_input, of_weight = wanted(ctx)[:3]
    terms = [
        convolution(x, w, None, None, *ctx.numbers, "", False)[0]
        for x, w in ((along_input, weight), (input, along_weight))
        if of_grad and x is not None and w is not None
    ]
    operands = along_input if of_weight else None, along_weight if of_input else None
    return (
        functools.reduce(torch.add, terms) if terms else None,
        *_gradients_where_given(grad, *operands, *ctx.shapes, *ctx.numbers),
        *[None] * 8,
    )


convolution = operator(
    "convolution", _forward, _forward_fake, _forward_save, _forward_backward, tensors=4
)
gradients = operator(
    "convolution_gradients",
    _gradients,
    _gradients_fake,
    _gradients_save,
    _gradients_backward,
    tensors=3,
)
