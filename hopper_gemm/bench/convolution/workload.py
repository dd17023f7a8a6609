"""A convolution as the meter's workload: its sizes, its tensors and its check."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import DTYPES, Tensors, check_sums
from hopper_gemm.ops.convolution.memory_format import dense_strides
from hopper_gemm.plan.convolution.geometry import Geometry
from hopper_gemm.plan.layout import MAX_SIZE

Sizes = tuple[int, ...]

_MOST_ELEMENTS = 1 << 40  # of a tensor: more than any card holds
# Over a typical sum. cuDNN's search may choose a transform, such as Winograd's, that rounds more.
_SUM_ERROR = 2**-5


@dataclass(frozen=True)
class Convolution:
    """One layer, forward or for the gradients of its input and its weight.

    `image`, and each of the four fields from `kernel` on, has a number for each axis.
    """

    batch: int
    channels: int
    image: Sizes
    filters: int
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int = 1
    has_bias: bool = False
    is_backward: bool = False
    is_contiguous: bool = False  # or else channels-last
    suite: str = ""
    dtype: str = "bf16"
    device: str = "cuda"

    def __post_init__(self) -> None:
        if self.dtype not in ("bf16", "fp16"):
            raise ValueError(f"--dtype is {self.dtype}. A convolution takes bf16 or fp16.")
        if self.has_bias and self.is_backward:
            raise ValueError("--gradients times the input's and the weight's alone. Drop --bias.")
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(
                f"--groups is {self.groups}. Give a divisor of both the {self.channels} channels "
                f"and the {self.filters} filters."
            )
        padded = tuple(x + 2 * zeros for x, zeros in zip(self.image, self.padding, strict=True))
        if min(self.result_shape) < 1:
            raise ValueError(
                f"the kernel {_text(self.kernel)}, dilated by {_text(self.dilation)}, is larger "
                f"than the padded image, {_text(padded)}. Give a smaller one, or more --padding."
            )
        if self.batch * math.prod(padded) > MAX_SIZE or max(self._elements) > _MOST_ELEMENTS:
            raise ValueError(
                f"the layer on {_text(self.input_shape)} is too large. Keep its padded pixels "
                f"within {MAX_SIZE:,}, and each tensor's elements within {_MOST_ELEMENTS:,}."
            )

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def input_shape(self) -> Sizes:
        return self.batch, self.channels, *self.image

    @property
    def weight_shape(self) -> Sizes:
        return self.filters, self.channels // self.groups, *self.kernel

    @property
    def result_shape(self) -> Sizes:
        geometry = Geometry(self.stride, self.dilation, self.padding, self.padding, self.groups)
        return geometry.result_shape(self.input_shape, self.weight_shape)

    @property
    def numbers(self) -> tuple[Sizes, Sizes, Sizes, int]:
        """The arguments of `conv2d` after the bias."""
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def shape(self) -> Shape:
        """Forward as a product for each group: pixels by filters, over taps times channels."""
        pixels = math.prod(self.result_shape) // self.filters
        suite = self.suite and f"{self.suite}, {self.passes}"  # so that no mean mixes passes
        return Shape(
            pixels, self.filters // self.groups, self._depth, batch=self.groups, suite=suite
        )

    @property
    def op(self) -> str:
        """The whole layer, so that a results file needs no new key."""
        parts = [
            f"conv{self.rank}d {_text(self.kernel)}",
            f"{_text(self.input_shape)} to {self.filters}",
            f"stride {_brief(self.stride)}" if max(self.stride) > 1 else "",
            f"padding {_brief(self.padding)}" if any(self.padding) else "",
            f"dilation {_brief(self.dilation)}" if max(self.dilation) > 1 else "",
            f"{self.groups} groups" if self.groups > 1 else "",
            "contiguous" if self.is_contiguous else "",
            self.passes,
        ]
        return ", ".join(filter(None, parts))

    @property
    def passes(self) -> str:
        forward = "forward with a bias" if self.has_bias else "forward"
        return "both gradients" if self.is_backward else forward

    @property
    def flops(self) -> int:
        """Taps that fall on the padding count too."""
        return (4 if self.is_backward else 2) * math.prod(self.result_shape) * self._depth

    @property
    def bytes(self) -> int:
        input, weight, result = self._elements
        operands = (input + weight) * (2 if self.is_backward else 1) + self.has_bias * self.filters
        return (operands + result) * DTYPES[self.dtype].itemsize

    def new_tensors(self) -> Tensors:
        """The input and the weight; and then any bias, or for backward the result's gradient."""
        like = torch.empty(0, dtype=DTYPES[self.dtype], device=self.device)
        shapes = [self.input_shape, self.weight_shape, *[self.result_shape] * self.is_backward]
        layouts = ((shape, dense_strides(shape, not self.is_contiguous)) for shape in shapes)
        tensors = [like.new_empty_strided(*layout).normal_() for layout in layouts]
        if self.has_bias:  # as large as a sum, so that the check sees a missing one
            tensors.append(like.new_empty(self.filters).normal_(std=self._depth**0.5))
        return tuple(tensors)

    def by_pytorch(self, input: Tensor, weight: Tensor, third: Tensor | None = None) -> Tensors:
        """The result, or the two gradients."""
        if not self.is_backward:
            convolve = functional.conv2d if self.rank == 2 else functional.conv3d
            return (convolve(input, weight, third, *self.numbers),)
        geometry = self.stride, self.padding, self.dilation, False, [0] * self.rank, self.groups
        of_input, of_weight, _ = torch.ops.aten.convolution_backward(
            third, input, weight, None, *geometry, [True, True, False]
        )
        return of_input, of_weight

    def expected(self, tensors: Tensors) -> Tensors:
        """In fp32. PyTorch may use TF32, which holds every 16-bit operand exactly."""
        return self.by_pytorch(*(tensor.float() for tensor in tensors))

    def check(self, out: Tensor, expected: Tensor) -> None:
        check_sums(out, expected, _SUM_ERROR)

    @property
    def _depth(self) -> int:
        """The terms of a sum, forward."""
        return math.prod(self.weight_shape[1:])

    @property
    def _elements(self) -> list[int]:
        return [math.prod(x) for x in (self.input_shape, self.weight_shape, self.result_shape)]


def usual_padding(kernel: Sizes, dilation: Sizes) -> Sizes:
    """With an odd kernel and a stride of 1, it keeps the image's size."""
    return tuple((taps - 1) * x // 2 for taps, x in zip(kernel, dilation, strict=True))


def square(
    batch: int, channels: int, filters: int, size: int, kernel: int = 3, stride: int = 1
) -> Convolution:
    """A 2D layer whose axes are alike, with the usual padding."""
    taps, dilation = (kernel, kernel), (1, 1)
    padding = usual_padding(taps, dilation)
    return Convolution(
        batch, channels, (size, size), filters, taps, (stride, stride), padding, dilation
    )


def _text(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def _brief(sizes: Sizes) -> str:
    return _text(sizes[:1] if len(set(sizes)) == 1 else sizes)
