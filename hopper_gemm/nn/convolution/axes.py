"""A layer's numbers, axis by axis."""

from typing import Any

from torch import nn

from hopper_gemm.plan.convolution.geometry import Axis


def axes_of(layer: nn.Conv2d | nn.Conv3d) -> tuple[Axis, ...]:
    """On an image of no size. A padding that has a name is within the kernel's reach."""
    padding = 0 if isinstance(layer.padding, str) else layer.padding
    numbers = layer.kernel_size, layer.stride, layer.dilation, padding, padding
    rank = 2 if isinstance(layer, nn.Conv2d) else 3
    return tuple(Axis(0, *(_along(x, axis) for x in numbers)) for axis in range(rank))


def _along(numbers: Any, axis: int) -> Any:
    """PyTorch takes one number, bare or in a sequence, for all axes."""
    return numbers[axis % len(numbers)] if isinstance(numbers, tuple | list) else numbers
