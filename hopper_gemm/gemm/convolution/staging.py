"""How a convolution's tensors reach its products: where they lie, or through a repacked copy.

All tensors here are a builder's stand-ins, arranged by group.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.gemm.convolution.views import has_lines, merged, pixel_rows, tma_strides
from hopper_gemm.gemm.copies import add_copy_between
from hopper_gemm.plan.convolution.geometry import Axis
from hopper_gemm.plan.convolution.im2col import Im2col, Sweep
from hopper_gemm.plan.hardware import LINE_BYTES, TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor, round_up
from hopper_gemm.plan.layout import Layout
from hopper_gemm.runtime.call import CallBuilder

Tensor = torch.Tensor

_LINE = LINE_BYTES // 2  # the most channels that one load takes of a pixel
_MANY_CHANNELS = 320  # from here on, a half-empty K step costs less than short ones
_FEW_PIXELS = 256  # of an image, which would leave much of its own tiles empty


class Images(NamedTuple):
    """Images that TMA can unfold."""

    tensor: Tensor
    tap_channels: int  # rounded up, so that no load takes in two taps
    run: int
    group_channels: int
    group_images: int

    @property
    def layout(self) -> Layout:
        groups, images, *sizes, channels = self.tensor.shape
        _, image_stride, *strides, _ = tma_strides(self.tensor)
        if self.group_images:
            images, image_stride = groups * images, self.tensor.stride(1)
        channels += (groups - 1) * self.group_channels
        batches = (*sizes[-2::-1], images), (*strides[-2::-1], image_stride)
        return Layout(sizes[-1], channels, strides[-1], 1, *batches)

    def im2col(self, axes: Sequence[Axis], taps: Sequence[range]) -> Im2col:
        """`taps` has those of the weight that each axis takes, as parts of a tap's number."""
        sweeps = tuple(Sweep.of(axis, x.step) for axis, x in zip(axes, taps, strict=True))[::-1]
        run_pitch, first = self.run * (self.run < self.tap_channels), sum(x.start for x in taps)
        groups = self.group_channels, self.group_images
        return Im2col(sweeps, Divisor.of(self.run), run_pitch, first, *groups)


class Staging:
    """Adds to a builder the copies that come before the products, and those that follow them."""

    def __init__(self, builder: CallBuilder) -> None:
        self._builder, self.copied_bytes = builder, 0
        self._following: list[tuple[Tensor, Tensor]] = []

    def images_along_k(self, x: Tensor) -> Images:
        """For a product that sums over taps and channels."""
        groups, images, *_, channels = x.shape
        tap_channels = round_up(channels, _LINE // 2 if channels < _MANY_CHANNELS else _LINE)
        # The taps of a short run read the same pixels while those are still in L2.
        run = math.gcd(tap_channels, _LINE)
        # A step that ran on into the next group would let a NaN of that group into this one's sums.
        if groups > 1 and channels < tap_channels:
            return Images(self.repacked(x, group_axis=0), tap_channels, run, 0, images)
        return self.images_across(x)._replace(tap_channels=tap_channels, run=run)

    def images_across(self, x: Tensor) -> Images:
        """For a product that sums over pixels. Its groups lie side by side."""
        if not has_lines(x) or (len(x) > 1 and x.stride(0) != x.shape[-1]):
            x = self.repacked(x)
        tap_channels = round_up(x.shape[-1], _LINE)
        return Images(x, tap_channels, tap_channels, tma_strides(x)[0], 0)

    def by_tap(self, weight: Tensor) -> Tensor:
        """The weight as (groups, taps, filters, channels), where TMA can read it."""
        if not has_lines(weight) or merged(weight, 2, -2) is None:
            weight = self.repacked(weight, group_axis=0)
        return weight.flatten(2, -2).transpose(1, 2)

    def rows(self, x: Tensor) -> Tensor:
        """The matrices of all of its pixels, where TMA can read them."""
        if not has_lines(x) or pixel_rows(x, by_image=False) is None:
            x = self.repacked(x)
        return x.flatten(1, -2)[None]

    def addend(self, x: Tensor) -> Tensor:
        """An input of the epilogue, whose rows must match the target's."""
        return x if pixel_rows(x, by_image=not _are_small(x)) is not None else self.repacked(x)

    def repacked(self, x: Tensor, group_axis: int = -2) -> Tensor:
        """A copy whose channels start on 16 bytes. Its groups lie side by side, or outermost."""
        copy = self._like(x, group_axis)
        add_copy_between(self._builder, x, copy)
        return copy

    def target(self, result: Tensor, has_phases: bool = False) -> Tensor:
        """Where products write images. That is a channels-last copy, where it saves time."""
        is_awkward = has_phases or _are_small(result)
        if not is_awkward or pixel_rows(result, by_image=False) is not None:
            return result
        self._following.append((self._like(result, -2), result))
        return self._following[-1][0]

    def weight_target(self, result: Tensor, tap_channels: int) -> Tensor:
        """Where a product writes the weight's gradient: rows of taps of so many channels."""
        *outer, channels = result.shape
        if tap_channels == channels and merged(result, 2, -1) is not None:
            return result
        padded = self._scratch(result, (*outer, tap_channels))
        self._following.append((padded[..., :channels], result))
        return padded

    def finish(self) -> None:
        """Adds the copies from targets to their results."""
        for target, result in self._following:
            add_copy_between(self._builder, target, result)

    def _like(self, x: Tensor, group_axis: int) -> Tensor:
        *outer, channels = x.movedim(0, group_axis).shape
        padded = self._scratch(x, (*outer, round_up(channels, TMA_ALIGNMENT // x.itemsize)))
        return padded.movedim(group_axis, 0)[..., :channels]

    def _scratch(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = self._builder.scratch(like.new_empty(shape))
        self.copied_bytes += tensor.nbytes
        return tensor


def _are_small(images: Tensor) -> bool:
    """Whether a product for each of these images would cost more than a copy of them all."""
    _, count, *sizes, _ = images.shape
    return count > 1 and math.prod(sizes) < _FEW_PIXELS
