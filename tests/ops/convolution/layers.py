"""Convolutions to test, and their meaning in float64."""

import random
import warnings
from typing import NamedTuple

import torch
from torch.nn import functional

import hopper_gemm as hg
from tests.helpers import BF16, FORMULAS, assert_same, integers, with_gradients


class Layer(NamedTuple):
    input: tuple[int, ...]
    filters: int
    taps: tuple[int, ...]
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    channels_last: bool = True

    @property
    def numbers(self):
        return self.stride, self.padding, self.dilation, self.groups

    def tensors(self, device, dtype=BF16):
        """An input, a weight and a bias of small integers."""
        rank = len(self.taps)
        weight = self.filters, self.input[-rank - 1] // self.groups, *self.taps
        x, w, bias = (
            integers(*shape, device=device, dtype=dtype)
            for shape in (self.input, weight, weight[:1])
        )
        if self.channels_last:
            x, w = (t.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1) for t in (x, w))
        return [x, w, bias]

    def ours(self, x, weight, bias=None, residual=None, activation=None):
        function = hg.conv2d if len(self.taps) == 2 else hg.conv3d
        return function(x, weight, bias, *self.numbers, activation=activation, residual=residual)

    def theirs(self, x, weight, bias=None, residual=None, activation=None):
        function = functional.conv2d if len(self.taps) == 2 else functional.conv3d
        with warnings.catch_warnings(action="ignore"):  # that an even kernel may need a copy
            result = function(x, weight, bias, *self.numbers)
        result = result if residual is None else result + residual
        return FORMULAS[activation](result) if activation else result

    def with_gradients(self, function, tensors, dtype=None):
        """Under an upstream gradient in the layer's own memory format."""
        channels = -len(self.taps) - 1
        place = -1 if self.channels_last else channels
        return with_gradients(lambda *x: function(*x).movedim(channels, place), tensors, dtype)

    def assert_exact(self, tensors):
        """Its result and its gradients, which are sums of small integers, are rounded once."""
        got = self.with_gradients(self.ours, tensors)
        # Without cuDNN, whose transforms would not be exact.
        with torch.backends.cudnn.flags(enabled=False):
            want = self.with_gradients(
                self.theirs, [x.contiguous() for x in tensors], torch.float64
            )
        for ours, exact in zip(got, want, strict=True):
            assert_same(ours, exact.to(ours.dtype))


LAYERS = {
    "3x3": Layer((3, 64, 14, 15), 128, (3, 3), padding=1),
    "3x3, contiguous": Layer((3, 64, 16, 18), 72, (3, 3), padding=1, channels_last=False),
    "odd sizes, contiguous": Layer((2, 37, 7, 9), 21, (3, 2), 2, 1, channels_last=False),
    "pointwise": Layer((2, 72, 9, 9), 40, (1, 1)),
    "pointwise, contiguous": Layer((2, 72, 16, 16), 40, (1, 1), channels_last=False),
    "pointwise, small and contiguous": Layer((5, 72, 7, 7), 40, (1, 1), channels_last=False),
    "pointwise, strided and contiguous": Layer((2, 64, 9, 10), 64, (1, 1), 2, channels_last=False),
    "large and odd, contiguous": Layer((2, 40, 17, 19), 24, (3, 3), 1, 1, channels_last=False),
    "pointwise, strided": Layer((2, 64, 9, 10), 64, (1, 1), 2),
    "strided": Layer((2, 128, 14, 13), 64, (3, 3), 2, 1),
    "several runs of channels": Layer((2, 328, 5, 6), 160, (3, 2), 1, 1),
    "dilated": Layer((2, 40, 20, 20), 24, (3, 3), (2, 3), (5, 2), (4, 2)),
    "1 channel": Layer((2, 1, 12, 12), 1, (3, 3), padding=1),
    "3 channels": Layer((2, 3, 30, 31), 64, (7, 7), 2, 3),
    "5 channels": Layer((2, 5, 11, 12), 3, (3, 3), padding=1, channels_last=False),
    "a kernel larger than the image": Layer((2, 16, 3, 2), 8, (7, 5), padding=(3, 2)),
    "same, with an even kernel": Layer((2, 32, 9, 9), 32, (4, 2), 1, "same", (1, 3)),
    "valid": Layer((2, 32, 9, 9), 32, (3, 3), 1, "valid"),
    "unread rows": Layer((2, 32, 10, 11), 32, (3, 3), 3),
    "more padding than kernel": Layer((2, 8, 4, 4), 8, (2, 2), padding=5),
    "groups": Layer((2, 128, 9, 9), 256, (3, 3), 1, 1, groups=2),
    "narrow groups": Layer((2, 12, 9, 9), 15, (3, 3), 2, 1, groups=3),
    "pointwise groups": Layer((2, 12, 5, 5), 16, (1, 1), groups=2),
    "depthwise": Layer((2, 24, 9, 9), 48, (3, 3), 1, 1, groups=24),
    "depthwise, contiguous": Layer((2, 9, 8, 8), 9, (5, 5), 2, 2, groups=9, channels_last=False),
    "no batch axis": Layer((32, 9, 9), 32, (3, 3), padding=1),
    "one pixel": Layer((1, 64, 3, 3), 64, (3, 3)),
    "patches": Layer((2, 3, 45, 42), 96, (14, 14), 14, channels_last=False),
    "the farthest reach": Layer((1, 8, 130, 130), 8, (2, 2), 8, 127, 127),
    "a stride past TMA's": Layer((2, 16, 30, 30), 8, (3, 3), (9, 2), 1, groups=2),
    "a dilation past TMA's": Layer((1, 8, 4, 140), 8, (3, 3), 1, (1, 130), (1, 130)),
    "3x3x3": Layer((2, 64, 5, 6, 7), 64, (3, 3, 3), padding=1),
    "3x3x3, contiguous": Layer((2, 16, 4, 6, 8), 24, (3, 3, 3), (1, 2, 2), 1, channels_last=False),
    "tubes": Layer((2, 3, 4, 16, 16), 64, (2, 8, 8), (2, 8, 8), channels_last=False),
    "the farthest reach in 3D": Layer((1, 8, 17, 16, 18), 8, (2, 2, 2), 2, 15, 15),
    "a padding past TMA's in 3D": Layer((1, 8, 2, 3, 4), 8, (1, 2, 2), 1, (0, 16, 1)),
    "3D without a batch axis": Layer((3, 4, 6, 6), 8, (3, 3, 3), 1, "same"),
}


# Each gives a tensor of the same shape, with other strides.
VIEWS = {
    "cropped": lambda x: functional.pad(x, (1, 2, 3, 1))[..., 3:-1, 1:-2],
    "some of the channels": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "misaligned": lambda x: torch.cat([x[:, :1], x], 1)[:, 1:],
    "transposed": lambda x: x.mT.contiguous(memory_format=torch.channels_last).mT,
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "one value": lambda x: x[:1, :1, :1, :1].expand_as(x),
}


def random_layer(seed):
    """Most fit TMA's limits, and some do not."""
    draw = random.Random(seed)
    rank, groups = draw.choice([2, 2, 3]), draw.choice([1, 1, 1, 2, 3])
    channels, filters = (groups * draw.choice([1, 3, 8, 24, 40, 64, 72, 128]) for _ in range(2))

    def of_axes(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    taps, stride = of_axes(1, 1, 2, 3, 3, 7 - rank), of_axes(1, 1, 1, 1, 2, 2, 3, 4, 9)
    padding, dilation = of_axes(0, 0, 1, 1, 2, 4), of_axes(1, 1, 1, 2, 3, 8)
    sizes = [
        max(1, (count - 1) * step + 1 - 2 * pad) + draw.randrange(30 // rank)
        for count, step, pad in zip(taps, dilation, padding, strict=True)
    ]
    shape = draw.randint(1, 3), channels, *sizes
    return Layer(shape, filters, taps, stride, padding, dilation, groups, draw.random() < 0.6)
