"""Folding: the taps along some axes become channels, which leaves those axes pointwise.

It serves an input whose few channels would fill little of a K step, a patch embedding, and an axis
that TMA cannot follow. Along the width alone, and without groups or dilation, the folded input is
a view of a padded copy, in which pixels overlap. Otherwise it is a copy, with each of those taps.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from hopper_gemm.gemm.convolution.request import Backward, Forward
from hopper_gemm.plan.convolution.geometry import Axis, Geometry
from hopper_gemm.plan.hardware import VECTOR_ITEMS
from hopper_gemm.plan.integers import round_up

Tensor = torch.Tensor

_FEW_CHANNELS = 32


class Folding:
    """How one layer is folded, if at all."""

    def __init__(self, geometry: Geometry, input: Sequence[int], weight: Sequence[int]) -> None:
        self._axes, self._groups = geometry.axes(input, weight), geometry.groups
        self.folded = _axes_to_fold(self._axes, input[1], geometry.groups)
        self._channels = self._padded_channels = weight[1]
        self._pads = [
            [axis.before, axis.after] if index in self.folded else [0, 0]
            for index, axis in enumerate(self._axes)
        ]
        width = self._axes[-1]
        if self.folded == [len(self._axes) - 1] and geometry.groups == width.dilation == 1:
            # Each folded pixel must start on 16 bytes.
            multiple = VECTOR_ITEMS // math.gcd(VECTOR_ITEMS, width.stride)
            self._padded_channels = round_up(weight[1], multiple)
            self._pads[-1][1] += -(width.before + width.size + width.after) % VECTOR_ITEMS
        axes = [
            Axis(axis.outputs, 1, 1, 1, 0, 0) if index in self.folded else axis
            for index, axis in enumerate(self._axes)
        ]
        self._geometry = Geometry.of(axes, geometry.groups)
        self._taps = [self._axes[index].taps for index in self.folded]
        channels = math.prod(self._taps) * self._padded_channels
        self._input_shape = input[0], *(axis.size for axis in axes), geometry.groups * channels
        self._weight_shape = weight[0], *(axis.taps for axis in axes), channels

    def forward(self, request: Forward) -> Forward:
        """The same request, folded."""
        x, weight = self._input(request.input), self._weight(request.weight)
        return request._replace(geometry=self._geometry, input=x, weight=weight)

    def backward(self, request: Backward, run: Callable[[Backward], None]) -> None:
        """Fills the request's gradients from folded ones, which `run` computes."""
        _, grad, x, weight, grad_input, grad_weight, _ = request
        if weight is not None and grad_input is not None:
            # In fp32, since its taps are yet to be added up.
            folded = grad.new_empty(self._input_shape, dtype=torch.float32)
            weight = self._weight(weight)
            run(Backward(self._geometry, grad, None, weight, folded.movedim(-1, 1), None))
            grad_input.copy_(self._input_gradient(folded))
        if x is not None and grad_weight is not None:
            folded = grad.new_empty(self._weight_shape)
            run(Backward(self._geometry, grad, self._input(x), None, None, folded.movedim(-1, 1)))
            by_tap = folded.unflatten(-1, (*self._taps, -1))
            self._by_tap(grad_weight).copy_(by_tap[..., : self._channels])

    def copied_bytes(self, request: Forward) -> int:
        """All that `forward` allocates. Padding and folding may each copy."""
        x, weight = request.input.movedim(1, -1), self._by_tap(request.weight)
        padded_x, padded_weight = self._padded(x, self._pads), self._padded(weight, [])
        made = padded_x, self._folded(padded_x), padded_weight
        storages = {y.untyped_storage() for y in (*made, padded_weight.reshape(self._weight_shape))}
        return sum(y.nbytes() for y in storages - {x.untyped_storage(), weight.untyped_storage()})

    def _input(self, input: Tensor) -> Tensor:
        return self._folded(self._padded(input.movedim(1, -1), self._pads))

    def _folded(self, padded: Tensor) -> Tensor:
        x = torch.unflatten(padded, -1, (self._groups, -1))
        for index in self.folded:
            x = _windows(x, 1 + index, self._axes[index])
        return x.reshape(self._input_shape).movedim(-1, 1)

    def _weight(self, weight: Tensor) -> Tensor:
        return self._padded(self._by_tap(weight), []).reshape(self._weight_shape).movedim(-1, 1)

    def _by_tap(self, weight: Tensor) -> Tensor:
        """A view that ends with the folded axes' taps, and then the channels."""
        weight = weight.movedim(1, -1)
        for index in self.folded:
            weight = weight.unsqueeze(-2).transpose(1 + index, -2)
        return weight

    def _padded(self, tensor: Tensor, of_axes: list[list[int]]) -> Tensor:
        pads = [0, self._padded_channels - self._channels, *(x for y in of_axes[::-1] for x in y)]
        return functional.pad(tensor, pads) if any(pads) else tensor

    def _input_gradient(self, folded: Tensor) -> Tensor:
        """From that of the folded input. Windows overlap, so their taps are added one by one."""
        grad = torch.unflatten(folded, -1, (self._groups, *self._taps, -1))[..., : self._channels]
        for index in reversed(self.folded):
            axis, shape = self._axes[index], list(grad.select(-2, 0).shape)
            shape[1 + index] = axis.before + axis.size + axis.after
            total = grad.new_zeros(shape)
            windows = _windows(total, 1 + index, axis)
            for target, part in zip(windows.unbind(-2), grad.unbind(-2), strict=True):
                target += part
            grad = total.narrow(1 + index, axis.before, axis.size)
        return grad.flatten(-2).movedim(-1, 1)


def pays_to_fold(channels: int) -> bool:
    """Whole vectors of channels are read where they lie, and folding would copy them."""
    return channels < _FEW_CHANNELS and channels % VECTOR_ITEMS > 0


def _axes_to_fold(axes: Sequence[Axis], channels: int, groups: int) -> list[int]:
    """The indices of those that must be folded, or had better be."""
    chosen = {index for index, axis in enumerate(axes) if not axis.fits_tma(len(axes))}
    if groups == 1 and pays_to_fold(channels):
        if all(axis.cuts_patches for axis in axes):
            chosen |= {index for index, axis in enumerate(axes) if axis.taps > 1}
        elif axes[-1].taps > 1 and axes[-1].dilation == 1:
            chosen.add(len(axes) - 1)
    return sorted(chosen)


def _windows(padded: Tensor, dim: int, axis: Axis) -> Tensor:
    """A view with the outputs along `dim`, and their taps along a new axis before the channels."""
    windows = padded.unfold(dim, axis.reach + 1, axis.stride).narrow(dim, 0, axis.outputs)
    return windows[..., :: axis.dilation].mT
