"""How a kernel slides over an image, and which such ways TMA's im2col mode can follow.

A *tap* is one position in the kernel. Axes are in PyTorch's order, with the width last.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hopper_gemm.plan.integers import ceil_div

_MAX_STRIDE = 8
# How far a padding or a kernel may reach, by the number of axes, which share a field of 16 bits.
_MAX_REACH = {2: 127, 3: 15}


class Axis(NamedTuple):
    """Output `o` takes its tap `t` from input `o * stride + t * dilation - before`."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    before: int  # the zeros round the input. A negative number crops it.
    after: int

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.reach - 1) // self.stride + 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads its own input alone."""
        return self.taps == 1 and self.stride == 1 and self.before == 0 and self.after == 0

    @property
    def cuts_patches(self) -> bool:
        """Whether the kernel's positions adjoin, so that each input is read once."""
        return self.taps == self.stride and self.dilation == 1 and self.before == self.after == 0

    @property
    def has_empty_phases(self) -> bool:
        """Whether no tap falls on some of the inputs, all along the axis."""
        return self.taps < self.stride or math.gcd(self.stride, self.dilation) > 1

    def fits_tma(self, rank: int) -> bool:
        """Whether im2col mode can follow it and its phases, in an image of so many axes."""
        farthest = max(self.before, self.after, self.reach)
        return self.stride <= _MAX_STRIDE and farthest <= _MAX_REACH[rank]

    def phases(self) -> Iterator["Phase"]:
        """The input's gradient, as convolutions that multiply no zeros between the outputs."""
        common = math.gcd(self.stride, self.dilation)
        for first in range(min(self.stride, self.size)):
            taps = [
                tap
                for tap in range(self.taps)
                if (first + self.before - tap * self.dilation) % self.stride == 0
            ]
            if taps:
                before = (taps[-1] * self.dilation - first - self.before) // self.stride
                axis = Axis(self.outputs, len(taps), 1, self.dilation // common, before, 0)
                after = ceil_div(self.size - first, self.stride) - axis.outputs
                yield Phase(
                    slice(first, None, self.stride),
                    slice(taps[0], None, self.stride // common),
                    axis._replace(after=after),
                )


class Phase(NamedTuple):
    """The inputs that the same taps fall on, and the convolution that gives their gradient."""

    inputs: slice
    taps: slice  # which it takes backwards
    axis: Axis  # over the output's gradient


class Geometry(NamedTuple):
    """All of a convolution but its tensors. Each sequence has a number for each axis."""

    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    groups: int

    @staticmethod
    def of(axes: Sequence[Axis], groups: int) -> "Geometry":
        _, _, stride, dilation, before, after = zip(*axes, strict=True)
        return Geometry(stride, dilation, before, after, groups)

    def axes(self, input_shape: Sequence[int], weight_shape: Sequence[int]) -> list[Axis]:
        rank = len(self.stride)
        fields = input_shape[-rank:], weight_shape[-rank:], *self[:-1]
        return [Axis(*numbers) for numbers in zip(*fields, strict=True)]

    def result_shape(
        self, input_shape: Sequence[int], weight_shape: Sequence[int]
    ) -> tuple[int, ...]:
        """It has a batch axis if the input has."""
        sizes = [axis.outputs for axis in self.axes(input_shape, weight_shape)]
        return *input_shape[: -len(sizes) - 1], weight_shape[0], *sizes
