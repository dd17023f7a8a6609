"""`conv2d` and `conv3d`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn import functional

from hopper_gemm.gemm.checks import check_type
from hopper_gemm.ops.convolution import checks
from hopper_gemm.ops.convolution.memory_format import is_channels_last
from hopper_gemm.ops.convolution.operators import convolution
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import needs_grad
from hopper_gemm.plan.convolution.geometry import Axis, Geometry
from hopper_gemm.plan.layout import MAX_SIZE
from hopper_gemm.torch_private import is_any_autocast_enabled

Tensor = torch.Tensor
Sizes = int | Sequence[int]

_MAX_PIXELS = MAX_SIZE  # of one product, over all of its images
_MAX_REMEMBERED = 4096
_layers: dict[tuple[Any, ...], "Layer"] = {}


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv2d(...) + residual)`, in one kernel, in bf16 or fp16.

    Args:
        input: (batch, channels, height, width), or without the batch. Channels-last is fastest.
        weight: (filters, channels / groups, height, width).
        bias: one value for each filter.
        stride: one number, or one for each axis; so are `padding` and `dilation`.
        padding: the zeros on each side, or "valid" or "same".
        dilation: the distance between the kernel's taps.
        groups: into how many independent parts the channels and the filters are cut.
        activation: "relu", "relu2", "gelu", "gelu_tanh" or "silu".
        residual: added before the activation, as in a ResNet. It broadcasts to the result.

    Returns:
        A channels-last tensor if `input` or `weight` is one, and else a contiguous one.
    """
    numbers = stride, padding, dilation, groups
    return _convolve(2, input, weight, bias, numbers, activation, residual)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`conv2d`, with an axis of depth before the height, as in `F.conv3d`."""
    numbers = stride, padding, dilation, groups
    return _convolve(3, input, weight, bias, numbers, activation, residual)


class Layer(NamedTuple):
    """What follows from a call's shapes, strides and numbers."""

    geometry: Geometry
    shape: tuple[int, ...]  # of the result
    channels_last: bool
    is_too_large: bool


def layer_of(rank: int, input: Tensor, weight: Tensor, numbers: Sequence[Any]) -> Layer:
    """Checks the operands, and the stride, padding, dilation and groups in `numbers`."""
    checks.check_operands(input, weight)
    input_shape, input_strides, weight_shape = tuple(input.shape), input.stride(), weight.shape
    geometry = checks.geometry_of(rank, input_shape, weight_shape, *numbers)
    shape = geometry.result_shape(input_shape, weight_shape)
    if len(input_shape) == rank + 1:  # as `unsqueeze` lays it out
        input_strides = (input_shape[0] * input_strides[0], *input_strides)
        input_shape = (1, *input_shape)
    channels_last = is_channels_last(input_shape, input_strides) or is_channels_last(
        weight_shape, weight.stride()
    )
    axes = geometry.axes(input_shape, weight_shape)
    # Asked of symbols, this would bound a dynamic size.
    is_too_large = not is_compiling() and _pixels(input_shape[0], axes) > _MAX_PIXELS
    return Layer(geometry, shape, bool(channels_last), is_too_large)


def _pixels(images: int, axes: Sequence[Axis]) -> int:
    """The most that any of the layer's products has."""
    return images * math.prod(max(axis.size, axis.outputs) for axis in axes)


def _checked(rank: int, tensors: Sequence[Any], numbers: Any, activation: str | None) -> Layer:
    """The layer of a call that is sound."""
    input, weight, bias, residual = tensors
    layer = layer_of(rank, input, weight, numbers)
    checks.check_epilogue(input, weight, bias, residual, layer.shape, activation)
    return layer


def _recall(rank: int, tensors: Sequence[Any], numbers: Any, activation: str | None) -> Layer:
    """`_checked`, remembered: it takes as long as all the rest of a warm call."""
    key: tuple[Any, ...] = rank, activation, *numbers, *map(type, numbers)
    try:
        for x in tensors:
            key += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device, x.layout)
        layer = _layers.get(key)
    except (RuntimeError, TypeError):  # a list or a symbol has no hash, a sparse tensor no strides
        return _checked(rank, tensors, numbers, activation)
    if layer is None:
        if len(_layers) >= _MAX_REMEMBERED:
            _layers.clear()
        layer = _layers[key] = _checked(rank, tensors, numbers, activation)
    return layer


def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numbers: Sequence[Any],
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    check_type("input", input)
    check_type("weight", weight)
    for name, addend in (("bias", bias), ("residual", residual)):
        if addend is not None:
            check_type(name, addend)
    if is_any_autocast_enabled():
        input, weight, bias, residual = map(autocast, (input, weight, bias, residual))
    check = _checked if is_compiling() else _recall
    layer = check(rank, (input, weight, bias, residual), numbers, activation)
    has_batch, geometry = input.dim() == rank + 2, layer.geometry
    if not has_batch:
        input = input.unsqueeze(0)
    keeps = activation is not None and needs_grad(input, weight, bias, residual)
    options = layer.channels_last, activation or "", keeps
    if layer.is_too_large:
        result = _in_parts(input, weight, bias, residual, geometry, options)
    else:
        result = convolution(input, weight, bias, residual, *geometry, *options)[0]
    return result if has_batch else result.squeeze(0)


def _in_parts(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    geometry: Geometry,
    options: Sequence[Any],
) -> Tensor:
    """Halves the result until each part has no more pixels than TMA can count."""
    axes, shape = (
        geometry.axes(input.shape, weight.shape),
        geometry.result_shape(input.shape, weight.shape),
    )
    if _pixels(shape[0], axes) <= _MAX_PIXELS or shape[0] == math.prod(shape[2:]) == 1:
        return convolution(input, weight, bias, residual, *geometry, *options)[0]
    if shape[0] > 1:
        dim, inputs = 0, input.tensor_split([shape[0] // 2])
    else:
        index = max(range(len(axes)), key=lambda each: axes[each].outputs)
        dim, axis, half = 2 + index, axes[index], axes[index].outputs // 2
        padded = functional.pad(input, [*[0, 0] * (len(axes) - 1 - index), axis.before, axis.after])
        first = padded.narrow(dim, 0, (half - 1) * axis.stride + axis.reach + 1)
        inputs = first, padded.tensor_split([half * axis.stride], dim)[1]
        axes[index] = axis._replace(before=0, after=0)
    residuals: Sequence[Tensor | None] = None, None
    if residual is not None:
        residuals = residual.expand(shape).tensor_split([shape[dim] // 2], dim)
    geometry, pairs = Geometry.of(axes, geometry.groups), zip(inputs, residuals, strict=True)
    return torch.cat([_in_parts(x, weight, bias, r, geometry, options) for x, r in pairs], dim)
