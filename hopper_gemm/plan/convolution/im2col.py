"""The unfolded input: a matrix that is never stored, and that TMA's im2col mode reads.

It has a line for each output pixel. Along a line lie the taps, one after another, each with a *run*
of its channels; and then the taps again, with the next run. A load takes some channels of one tap
from consecutive lines: TMA steps from the first line's pixel through the rows and the images, and
reads zeros in the padding.

Axes run from the width outwards, as in a tensor map. The kernel traces these functions with the
DSL's integers, and the tests run them with `int`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopper_gemm.plan.convolution.geometry import Axis
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.layout import Layout


class Unfolding(NamedTuple):
    """All of a convolution that its kernel is compiled for.

    Where the unfolded operand is K-major, the product sums over taps, and the other is the weight.
    Otherwise it sums over pixels, and gives the weight's gradient.
    """

    operand: str  # "a" or "b"
    rank: int  # the image's axes

    def __str__(self) -> str:
        return f"im2col{self.rank}d{self.operand}"


class Sweep(NamedTuple):
    """The kernel's way along one axis."""

    outputs: Divisor
    stride: int
    lower: int  # where its first tap starts
    upper: int  # and where that stops, counted from the last pixel
    taps: Divisor
    dilation: int
    tap_pitch: int  # among the weight's taps. It is negative where they are taken backwards.

    @staticmethod
    def of(axis: Axis, tap_pitch: int) -> "Sweep":
        outputs, taps, upper = (
            Divisor.of(axis.outputs),
            Divisor.of(axis.taps),
            axis.after - axis.reach,
        )
        return Sweep(outputs, axis.stride, -axis.before, upper, taps, axis.dilation, tap_pitch)


class Tap(NamedTuple):
    """Where a position along a line lies."""

    channel: int  # within its group
    offsets: Sequence[int]  # from the line's pixel
    in_weight: int  # which of the weight's taps multiplies it


class Im2col(NamedTuple):
    """Where each element of the unfolded input lies. A batch is of groups, and then of images."""

    sweeps: Sequence[Sweep]
    run: Divisor  # no load may take in two
    # From one run to the next. With only one it is 0: a ragged tile then reads the first taps
    # again, which takes TMA less time than zeros.
    run_pitch: int
    first_in_weight: int
    # From one group to the next, in the tensor map. One of the two is 0.
    group_channels: int
    group_images: int

    def pixel(self, line: int, batch: Sequence[int]) -> list[int]:
        """The coordinates of a line's first tap, and then its image."""
        coordinates, (group, image) = [], batch
        for sweep in self.sweeps:
            line, output = sweep.outputs.divmod(line)
            coordinates.append(output * sweep.stride + sweep.lower)
        return [*coordinates, line + image + group * self.group_images]

    def tap(self, position: int) -> Tap:
        (rest, channel), pairs = self.run.divmod(position), []
        for sweep in self.sweeps:
            rest, index = sweep.taps.divmod(rest)
            pairs.append((index, sweep))
        channel += rest * self.run_pitch
        in_weight = sum((index * x.tap_pitch for index, x in pairs), self.first_in_weight)
        return Tap(channel, [index * x.dilation for index, x in pairs], in_weight)


class Convolution(NamedTuple):
    """What the two matrices of a convolution's problem stand for."""

    unfolded: str  # "a" or "b"
    im2col: Im2col
    images: Layout  # pixels by channels. The batches are the further axes, and then the images.
    other: Layout  # the output's gradient; or the weight, in a batch of taps and then of groups

    @property
    def unfolding(self) -> Unfolding:
        return Unfolding(self.unfolded, len(self.im2col.sweeps))

    @property
    def repeats(self) -> float:
        """How often the unfolded input holds each pixel that it reads."""
        return math.prod(max(1, x.taps.value / x.stride) for x in self.im2col.sweeps)

    def swapped(self) -> "Convolution":
        return self._replace(unfolded="b" if self.unfolded == "a" else "a")
