"""A convolution's arguments, checked. Error types are those of PyTorch's for the same mistake."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from hopper_gemm.gemm.checks import check_broadcast, check_like, check_tensor
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED
from hopper_gemm.plan.convolution.geometry import Geometry

Tensor = torch.Tensor

DTYPES = (torch.bfloat16, torch.float16)
_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name not in GATED)


def check_operands(input: Tensor, weight: Tensor) -> None:
    if input.dtype not in DTYPES:
        check_tensor("input", input)
        raise NotImplementedError(
            f"input is {input.dtype}. Convert it to torch.bfloat16 or torch.float16, or call this "
            "under torch.autocast."
        )
    check_like("weight", weight, "input", input)


def check_epilogue(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
    activation: str | None,
) -> None:
    """For a result of this shape."""
    if bias is not None:
        check_like("bias", bias, "input", input)
        if bias.shape != weight.shape[:1]:
            raise RuntimeError(
                f"bias is {tuple(bias.shape)}. Pass one value for each of the weight's "
                f"{weight.shape[0]} filters."
            )
    if residual is not None:
        check_like("residual", residual, "input", input)
        check_broadcast("residual", residual, shape)
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}. Use one of {', '.join(_ACTIVATIONS)}.")


def geometry_of(
    rank: int,
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Geometry:
    """The geometry that PyTorch's arguments give, over so many axes."""
    if not _is_integer(groups):
        raise TypeError(f"groups is {groups!r}. Pass an integer.")
    _check_shapes(rank, tuple(input_shape), tuple(weight_shape), groups)
    taps = weight_shape[2:]
    stride, dilation = _of_axes("stride", stride, rank, 1), _of_axes("dilation", dilation, rank, 1)
    if isinstance(padding, str):
        totals = _named_padding(padding, taps, stride, dilation)
        before = tuple([total // 2 for total in totals])
        after = tuple([total - total // 2 for total in totals])
    else:
        before = after = _of_axes("padding", padding, rank, 0)
    # The dilation of a single tap means nothing, and may be past TMA's limits.
    dilation = tuple([1 if count == 1 else x for count, x in zip(taps, dilation, strict=True)])
    geometry = Geometry(stride, dilation, before, after, operator.index(groups))
    axes = geometry.axes(input_shape, weight_shape)
    if any(axis.outputs < 1 for axis in axes):
        raise RuntimeError(
            f"the padded input is {tuple(x.before + x.size + x.after for x in axes)}, and the "
            f"dilated kernel is {tuple(x.reach + 1 for x in axes)}. The kernel can't be greater "
            "than the input: add padding."
        )
    return geometry


def _check_shapes(rank: int, input: tuple[int, ...], weight: tuple[int, ...], groups: int) -> None:
    axes = ", ".join(("depth", "height", "width")[-rank:])
    if len(input) not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"input is {input}. Pass it as (batch, channels, {axes}), or without the batch."
        )
    if len(weight) != rank + 2 or any(size == 0 for size in weight):
        raise RuntimeError(
            f"weight is {weight}. Pass it as (filters, channels / groups, {axes}), none of them 0."
        )
    if groups < 1 or weight[0] % groups:
        raise RuntimeError(
            f"groups is {groups}. Use a positive divisor of the weight's {weight[0]} filters."
        )
    channels, *sizes = input[-rank - 1 :]
    if channels != weight[1] * groups:
        raise RuntimeError(
            f"input is {input}, and weight is {weight} with groups={groups}. Give input "
            f"{weight[1] * groups} channels, not {channels}."
        )
    if any(size == 0 for size in sizes) and not (len(input) == rank + 2 and input[0] == 0):
        raise RuntimeError(f"input is {input}. Give it a {axes} of at least 1.")


def _of_axes(name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    """A number for each axis."""
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(_is_integer(value) for value in values):
        raise TypeError(f"{name} is {given!r}. Pass an integer, or a tuple of {rank}.")
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} is {given!r}. Pass one integer, or {rank}.")
    if any(value < least for value in values):
        raise RuntimeError(f"{name} is {given!r}. Use at least {least}.")
    return tuple([operator.index(value) for value in values]) * (rank // len(values))


def _named_padding(
    name: str, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """The zeros on both sides of each axis, together."""
    if name == "valid":
        return [0] * len(taps)
    if name != "same":
        raise RuntimeError(f'padding is {name!r}. Use "valid", "same", or numbers.')
    if any(x != 1 for x in stride):
        raise RuntimeError(f'padding="same" needs a stride of 1, not {stride}. Pass numbers.')
    return [(count - 1) * x for count, x in zip(taps, dilation, strict=True)]


def _is_integer(value: object) -> bool:
    return (isinstance(value, int) or hasattr(value, "__index__")) and not isinstance(value, bool)
