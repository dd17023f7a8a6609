"""Lowering: a convolution, or its gradients, as launches of the GEMM and of the repack kernel.

| pass | M | N | K | unfolded |
|---|---|---|---|---|
| forward | output pixels | filters | taps, channels | the input |
| the input's gradient, by phase | its pixels | channels | taps, filters | the output's gradient |
| the weight's gradient | filters | taps, channels | output pixels | the input |

Groups are the products' batch. A pointwise layer has nothing to unfold, and is a plain product.
All tensors here are a builder's stand-ins, arranged by group.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hopper_gemm.epilogues.recipe import Recipe
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.convolution import views
from hopper_gemm.gemm.convolution.request import Backward, Forward
from hopper_gemm.gemm.convolution.views import has_lines, matrix_of, merged, pixel_rows
from hopper_gemm.gemm.copies import add_copy_between
from hopper_gemm.gemm.prepare import add_operand_copies, add_workspace
from hopper_gemm.gemm.request import NO_EPILOGUE
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.convolution.geometry import Axis
from hopper_gemm.plan.convolution.im2col import Convolution, Im2col, Sweep
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.hardware import LINE_BYTES, TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor, round_up
from hopper_gemm.plan.layout import Gap, Layout, Matrix
from hopper_gemm.runtime.call import CallBuilder

Tensor = torch.Tensor

_LINE = LINE_BYTES // 2  # the channels that one load takes of a pixel, at most


class _Images(NamedTuple):
    """Images that TMA can unfold."""

    tensor: Tensor
    group_channels: int
    group_images: int

    @property
    def layout(self) -> Layout:
        groups, images, *sizes, channels = self.tensor.shape
        _, image_stride, *strides, _ = views.tma_strides(self.tensor)
        if self.group_images:
            images, image_stride = groups * images, self.tensor.stride(1)
        channels += (groups - 1) * self.group_channels
        batches = (*sizes[-2::-1], images), (*strides[-2::-1], image_stride)
        return Layout(sizes[-1], channels, strides[-1], 1, *batches)

    def im2col(self, axes: Sequence[Axis], taps: Sequence[range], tap_channels: int) -> Im2col:
        """`taps` has those of the weight that each axis takes, as parts of a tap's number."""
        sweeps = tuple(Sweep.of(axis, x.step) for axis, x in zip(axes, taps, strict=True))[::-1]
        last_tap, first = math.prod(map(len, taps)) - 1, sum(x.start for x in taps)
        return Im2col(sweeps, Divisor.of(tap_channels), last_tap, first, *self[1:])


class _Results(NamedTuple):
    """What a product's epilogue writes and reads."""

    outs: Sequence[Tensor]  # matrices, unless they have gaps
    inputs: Sequence[Tensor] = ()
    recipe: Recipe = NO_EPILOGUE
    has_gaps: bool = False


class Lowering:
    """Adds a request's launches to its builder, and lists the plans of its products."""

    def __init__(self, card: Card, settings: Settings) -> None:
        self.builder, self._card, self._settings = CallBuilder(), card, settings
        self.plans: list[Plan] = []
        self.copied_bytes = 0

    def forward(self, request: Forward) -> None:
        x, weight, bias, residual, *outs = self._given(request.tensors())
        request = request._replace(input=x, weight=weight, bias=bias, residual=residual, outs=outs)
        geometry, groups = request.geometry, request.geometry.groups
        axes = geometry.axes(x.shape, weight.shape)
        x, weight = views.images_by_group(x, groups), views.weight_by_group(weight, groups)
        outs, addends = (
            [views.images_by_group(y, groups) for y in z] for z in (outs, request.addends())
        )
        results = self._results(outs, addends, request.recipe)
        if not self._add_pointwise(axes, x, weight.flatten(2), results):
            taps = _tap_numbers(axes)
            self._add_over_taps(self._images(x), axes, taps, self._taps_of(weight), results)

    def backward(self, request: Backward) -> None:
        geometry, groups = request.geometry, request.geometry.groups
        grad, x, weight, grad_input, grad_weight = self._given(request.tensors())
        axes, grad = geometry.axes(*request.shapes()), views.images_by_group(grad, groups)
        if grad_input is not None:
            grad_input = views.images_by_group(grad_input, groups)
            grad = self._add_input_gradient(
                axes, grad, views.weight_by_group(weight, groups), grad_input
            )
        if grad_weight is not None:
            grad_weight = views.weight_by_group(grad_weight, groups)
            self._add_weight_gradient(axes, grad, views.images_by_group(x, groups), grad_weight)

    def _add_input_gradient(
        self, axes: Sequence[Axis], grad: Tensor, weight: Tensor, result: Tensor
    ) -> Tensor:
        """Returns `grad`, or its repacked copy, which the weight's gradient can read too."""
        if self._add_pointwise(axes, grad, weight.flatten(2).mT, self._results([result])):
            return grad
        images, by_tap = self._images(grad), self._taps_of(weight).mT
        for phases in itertools.product(*(axis.phases() for axis in axes)):
            inputs, own_taps, own_axes = zip(*phases, strict=True)
            taps = [x[own][::-1] for x, own in zip(_tap_numbers(axes), own_taps, strict=True)]
            self._add_over_taps(
                images, own_axes, taps, by_tap, self._results([result[:, :, *inputs]])
            )
        return images.tensor

    def _add_pointwise(
        self, axes: Sequence[Axis], x: Tensor, weight: Tensor, results: _Results
    ) -> bool:
        """Adds a plain product, if the layer is one and the rows of `x` match the results'."""
        images = len(results.outs[0])
        rows = pixel_rows(x, by_image=images > 1)
        if rows is None or not all(axis.is_pointwise for axis in axes):
            return False
        weight = weight.expand(images, *weight.shape)
        self._add_product(
            rows, weight, _problem(matrix_of(rows), matrix_of(weight), x, results), results
        )
        return True

    def _add_over_taps(
        self,
        images: _Images,
        axes: Sequence[Axis],
        taps: Sequence[range],
        weight: Tensor,
        results: _Results,
    ) -> None:
        """Adds a product of unfolded images and `weight`, which is (groups, taps, N, K)."""
        im2col = images.im2col(axes, taps, _tap_channels(images.tensor))
        depth, is_k_major = (im2col.last_tap + 1) * im2col.tap_channels.value, has_lines(weight)
        of_weight = _tma_layout(weight) if is_k_major else _tma_layout(weight.mT).transposed()
        out = _outs(results)[0][0].layout
        a, b = _nominal(out.rows, depth, True, out), _nominal(out.cols, depth, is_k_major, out)
        convolution = Convolution("a", im2col, images.layout, of_weight)
        problem = _problem(a, b, weight, results)._replace(convolution=convolution)
        self._add_product(images.tensor, weight, problem, results)

    def _add_weight_gradient(
        self, axes: Sequence[Axis], grad: Tensor, x: Tensor, result: Tensor
    ) -> None:
        grad, channels = self._rows_of(grad), x.shape[-1]
        if all(axis.is_pointwise for axis in axes):
            x, results = self._rows_of(x), _Results([result.flatten(2)[None]])
            self._add_product(
                grad, x, _problem(matrix_of(grad.mT), matrix_of(x.mT), x, results), results
            )
            return
        images, tap_channels = self._images(x, sums_channels=False), round_up(channels, _LINE)
        is_direct = tap_channels == channels and merged(result, 2, -1) is not None
        padded = result if is_direct else self._scratch(result, (*result.shape[:-1], tap_channels))
        results = _Results([padded.flatten(2)[None]])
        out, pixels = matrix_of(results.outs[0]).layout, grad.shape[-2]
        a, b = (_nominal(size, pixels, False, out) for size in (out.rows, out.cols))
        im2col = images.im2col(axes, _tap_numbers(axes), tap_channels)
        convolution = Convolution("b", im2col, images.layout, _tma_layout(grad).transposed())
        problem = _problem(a, b, x, results)._replace(convolution=convolution)
        self._add_product(grad, images.tensor, problem, results)
        if not is_direct:
            add_copy_between(self.builder, padded[..., :channels], result)

    def _add_product(self, a: Tensor, b: Tensor, problem: Problem, results: _Results) -> None:
        plan = planning.plan_for(problem, None, self._card, self._settings)
        self.plans.append(plan)
        a, b = add_operand_copies(self.builder, plan, [b, a] if plan.config.swap_ab else [a, b])
        workspace = add_workspace(self.builder, plan)
        addresses = Addresses([a], [b], [], results.outs, results.inputs, [], None, *workspace)
        self.builder.launch(plan.spec, [plan.arguments()], addresses.flatten())

    def _results(
        self, outs: Sequence[Tensor], inputs: Sequence[Tensor] = (), recipe: Recipe = NO_EPILOGUE
    ) -> _Results:
        """As one matrix of all pixels, or else as one for each image, or else with gaps."""
        inputs = [x if pixel_rows(x, True) is not None else self._repacked(x) for x in inputs]
        for by_image in (False, True):
            rows = [y for x in (*outs, *inputs) if (y := pixel_rows(x, by_image)) is not None]
            if len(rows) == len(outs) + len(inputs):
                return _Results(rows[: len(outs)], rows[len(outs) :], recipe)
        return _Results(outs, has_gaps=True)

    def _images(self, x: Tensor, sums_channels: bool = True) -> _Images:
        groups, images, *_, channels = x.shape
        # A step that ran on into the next group would let a NaN of that group into this one's sums.
        if groups > 1 and sums_channels and channels % _tap_channels(x):
            return _Images(self._repacked(x, group_axis=0), 0, images)
        if not has_lines(x) or (groups > 1 and x.stride(0) != channels):
            x = self._repacked(x)
        return _Images(x, views.tma_strides(x)[0], 0)

    def _taps_of(self, weight: Tensor) -> Tensor:
        """The weight as (groups, taps, filters, channels), where TMA can read it."""
        if not has_lines(weight) or merged(weight, 2, -2) is None:
            weight = self._repacked(weight, group_axis=0)
        return weight.flatten(2, -2).transpose(1, 2)

    def _rows_of(self, x: Tensor) -> Tensor:
        """The matrix of all of its pixels, where TMA can read it."""
        if not has_lines(x) or pixel_rows(x, by_image=False) is None:
            x = self._repacked(x)
        return x.flatten(1, -2)[None]

    def _repacked(self, x: Tensor, group_axis: int = -2) -> Tensor:
        """A copy whose channels start on 16 bytes. Its groups lie outermost, or side by side."""
        *outer, channels = x.movedim(0, group_axis).shape
        padded = self._scratch(x, (*outer, round_up(channels, TMA_ALIGNMENT // x.itemsize)))
        copy = padded.movedim(group_axis, 0)[..., :channels]
        add_copy_between(self.builder, x, copy)
        return copy

    def _scratch(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = self.builder.scratch(like.new_empty(shape))
        self.copied_bytes += tensor.nbytes
        return tensor

    def _given(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        return [None if x is None else self.builder.given(x) for x in tensors]


def _tap_channels(x: Tensor) -> int:
    """The K that each tap takes up: whole steps, which are short where the channels are few."""
    return _LINE // 2 if x.shape[-1] <= _LINE // 2 else round_up(x.shape[-1], _LINE)


def _tap_numbers(axes: Sequence[Axis]) -> list[range]:
    """What each axis's taps add to the number of a tap."""
    counts = [math.prod(axis.taps for axis in axes[first:]) for first in range(len(axes) + 1)]
    return [range(0, count, pitch) for count, pitch in itertools.pairwise(counts)]


def _tma_layout(matrices: Tensor) -> Layout:
    layout = matrix_of(matrices).layout
    return layout._replace(row_stride=views.tma_strides(matrices)[-2], col_stride=1)


def _nominal(rows: int, depth: int, is_k_major: bool, out: Layout) -> Matrix:
    """A matrix that stands for an operand in a problem. Only its sizes and its order count."""
    vector = TMA_ALIGNMENT // 2
    depth = round_up(depth, vector)
    strides = (depth, 1) if is_k_major else (1, round_up(rows, vector))
    return Matrix(Layout(rows, depth, *strides, out.batches, (0, 0)), True)


def _outs(results: _Results) -> tuple[tuple[Matrix, ...], tuple[Gap, ...]]:
    if not results.has_gaps:
        return tuple(map(matrix_of, results.outs)), ()
    matrix, gaps = views.with_gaps(results.outs[0])
    return (matrix,), gaps


def _problem(a: Matrix, b: Matrix, operand: Tensor, results: _Results) -> Problem:
    (outs, gaps), inputs = _outs(results), results.inputs
    return Problem(
        DTYPE_NAMES[operand.dtype],
        DTYPE_NAMES[results.outs[0].dtype],
        (a,),
        (b,),
        outs,
        tuple(map(matrix_of, inputs)),
        tuple(DTYPE_NAMES[x.dtype] for x in inputs),
        results.recipe.program,
        gaps=gaps,
    )
