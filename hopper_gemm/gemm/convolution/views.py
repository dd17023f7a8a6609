"""A convolution's tensors as the views that its products take.

Each is first arranged *by group*: as (groups, images or filters, *axes, channels of a group).
"""

import itertools
import math

import torch

from hopper_gemm.gemm.planning import view_of
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.layout import Gap, Layout, Matrix

Tensor = torch.Tensor


def images_by_group(images: Tensor, groups: int) -> Tensor:
    return torch.unflatten(images, 1, (groups, -1)).movedim(1, 0).movedim(2, -1)


def weight_by_group(weight: Tensor, groups: int) -> Tensor:
    return torch.unflatten(weight, 0, (groups, -1)).movedim(2, -1)


def merged(tensor: Tensor, first: int, last: int) -> Tensor | None:
    """A view with these axes and all between as one; or None, if they are not one run."""
    shape, strides, end = tensor.shape, tensor.stride(), last % tensor.dim() + 1
    run = [(shape[axis], strides[axis]) for axis in range(first, end) if shape[axis] > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(run)):
        return None
    size, stride = math.prod(shape[first:end]), run[-1][1] if run else strides[last]
    return tensor.as_strided(
        (*shape[:first], size, *shape[end:]), (*strides[:first], stride, *strides[end:])
    )


def pixel_rows(images: Tensor, by_image: bool) -> Tensor | None:
    """Matrices of pixels by channels, as (images or 1, groups, pixels, channels); or None."""
    rows = merged(images if by_image else images.unsqueeze(1), 2, -2)
    return None if rows is None else rows.transpose(0, 1)


def with_gaps(images: Tensor) -> tuple[Matrix, tuple[Gap, ...]]:
    """The matrices of all pixels, where those are not one run."""
    (groups, *sizes, channels), (of_groups, *strides, of_channels) = images.shape, images.stride()
    batches = (groups, 1), (of_groups * (groups > 1), 0)
    layout = Layout(math.prod(sizes), channels, strides[-1], of_channels, *batches)
    gaps = (
        Gap(Divisor.of(math.prod(sizes[axis:])), strides[axis - 1] - sizes[axis] * strides[axis])
        for axis in range(1, len(sizes))
    )
    return Matrix(layout, view_of(images).aligned), tuple(gaps)


def has_lines(tensor: Tensor) -> bool:
    """Whether TMA can read it: its last axis is contiguous, and always starts on 16 bytes."""
    *steps, last = (
        x if size > 1 else None for size, x in zip(tensor.shape, tensor.stride(), strict=True)
    )
    are_aligned = all(x is None or x * tensor.itemsize % TMA_ALIGNMENT == 0 for x in steps)
    return view_of(tensor).aligned and last in (1, None) and are_aligned


def tma_strides(tensor: Tensor) -> list[int]:
    """Its strides, with 0 for an axis of size 1, whose own may be anything."""
    return [x * (size > 1) for size, x in zip(tensor.shape, tensor.stride(), strict=True)]
