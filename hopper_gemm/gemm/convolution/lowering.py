"""Lowering: a convolution, or its gradients, as launches of the GEMM kernel.

| pass | M | N | K | unfolded |
|---|---|---|---|---|
| forward | output pixels | filters | taps, channels | the input |
| the input's gradient, by phase | its pixels | channels | taps, filters | the output's gradient |
| the weight's gradient | filters | taps, channels | output pixels | the input |

Groups are the products' batch. A pointwise layer has nothing to unfold, and is a plain product.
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
from hopper_gemm.gemm.convolution.staging import Images, Staging
from hopper_gemm.gemm.convolution.views import pixel_rows
from hopper_gemm.gemm.planning import matrix_of
from hopper_gemm.gemm.prepare import add_operand_copies, add_workspace
from hopper_gemm.gemm.request import NO_EPILOGUE
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.convolution.geometry import Axis
from hopper_gemm.plan.convolution.im2col import Convolution
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.hardware import VECTOR_ITEMS
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.layout import Gap, Layout, Matrix
from hopper_gemm.runtime.call import CallBuilder

Tensor = torch.Tensor


class _Results(NamedTuple):
    """What a product's epilogue writes and reads."""

    outs: Sequence[Tensor]
    matrices: tuple[Matrix, ...]  # of `outs`
    inputs: Sequence[Tensor] = ()
    recipe: Recipe = NO_EPILOGUE
    gaps: tuple[Gap, ...] = ()

    @staticmethod
    def of_images(
        outs: Sequence[Tensor], inputs: Sequence[Tensor] = (), recipe: Recipe = NO_EPILOGUE
    ) -> "_Results":
        """As a matrix of all pixels, or else as one for each image. Only a phase has gaps."""
        for by_image in (False, True):
            rows = [y for x in (*outs, *inputs) if (y := pixel_rows(x, by_image)) is not None]
            if len(rows) == len(outs) + len(inputs):
                outs, inputs = rows[: len(outs)], rows[len(outs) :]
                return _Results(outs, tuple(map(matrix_of, outs)), inputs, recipe)
        matrix, gaps = views.with_gaps(outs[0])
        return _Results(outs, (matrix,), gaps=gaps)

    @staticmethod
    def of_weight(out: Tensor) -> "_Results":
        return _Results([out], (matrix_of(out.flatten(2)[None]),))


class Lowering:
    """Adds one request's launches to its builder, and lists the plans of its products."""

    def __init__(self, card: Card, settings: Settings) -> None:
        self.builder, self._card, self._settings = CallBuilder(), card, settings
        self.staging = Staging(self.builder)
        self.plans: list[Plan] = []

    def forward(self, request: Forward) -> None:
        axes, groups = request.geometry.axes(*request.shapes()), request.geometry.groups
        x, weight, bias, residual, *outs = self._given(request.tensors())
        addends = request._replace(bias=bias, residual=residual, outs=outs).addends()
        x, weight = views.images_by_group(x, groups), views.weight_by_group(weight, groups)
        targets = [self.staging.target(views.images_by_group(out, groups)) for out in outs]
        inputs = [self.staging.addend(views.images_by_group(each, groups)) for each in addends]
        results = _Results.of_images(targets, inputs, request.recipe)
        if not self._add_pointwise(axes, x, weight.flatten(2), results):
            images, by_tap = self.staging.images_along_k(x), self.staging.by_tap(weight)
            self._add_over_taps(images, axes, _tap_numbers(axes), by_tap, results)
        self.staging.finish()

    def backward(self, request: Backward) -> None:
        axes, groups = request.geometry.axes(*request.shapes()), request.geometry.groups
        grad, x, weight, of_input, of_weight = self._given(request.tensors())
        grad = views.images_by_group(grad, groups)
        if of_input is not None:
            weight = views.weight_by_group(weight, groups)
            of_input = views.images_by_group(of_input, groups)
            grad = self._add_input_gradient(axes, grad, weight, of_input)
        if of_weight is not None:
            x, of_weight = (
                views.images_by_group(x, groups),
                views.weight_by_group(of_weight, groups),
            )
            self._add_weight_gradient(axes, self.staging.rows(grad), x, of_weight)
        self.staging.finish()

    def _add_input_gradient(
        self, axes: Sequence[Axis], grad: Tensor, weight: Tensor, result: Tensor
    ) -> Tensor:
        """Returns `grad`, or its repacked copy, which the weight's gradient can read too."""
        if not any(axis.has_empty_phases for axis in axes):  # or its zeros must stay
            result = self.staging.target(result, has_phases=any(x.stride > 1 for x in axes))
        if self._add_pointwise(axes, grad, weight.flatten(2).mT, _Results.of_images([result])):
            return grad
        images, by_tap = self.staging.images_along_k(grad), self.staging.by_tap(weight).mT
        for phases in itertools.product(*(axis.phases() for axis in axes)):
            pixels, own_taps, own_axes = zip(*phases, strict=True)
            taps = [x[own][::-1] for x, own in zip(_tap_numbers(axes), own_taps, strict=True)]
            results = _Results.of_images([result[:, :, *pixels]])
            self._add_over_taps(images, own_axes, taps, by_tap, results)
        return images.tensor

    def _add_weight_gradient(
        self, axes: Sequence[Axis], grad: Tensor, x: Tensor, result: Tensor
    ) -> None:
        """`grad` has a row for each pixel."""
        if all(axis.is_pointwise for axis in axes):
            self._add_plain(grad.mT, self.staging.rows(x).mT, _Results.of_weight(result))
            return
        images = self.staging.images_across(x)
        results = _Results.of_weight(self.staging.weight_target(result, images.tap_channels))
        out, pixels = results.matrices[0].layout, grad.shape[-2]
        a, b = (_nominal(size, pixels, False, out) for size in (out.rows, out.cols))
        im2col, of_grad = images.im2col(axes, _tap_numbers(axes)), _tma_layout(grad).transposed()
        convolution = Convolution("b", im2col, images.layout, of_grad)
        self._add_product([grad, images.tensor], a, b, results, convolution)

    def _add_pointwise(
        self, axes: Sequence[Axis], x: Tensor, weight: Tensor, results: _Results
    ) -> bool:
        """Adds a plain product, if the layer is one and the rows of `x` match the results'."""
        images = results.matrices[0].layout.batches[1]
        rows = pixel_rows(x, by_image=images > 1)
        if rows is None or not all(axis.is_pointwise for axis in axes):
            return False
        self._add_plain(rows, weight.expand(images, *weight.shape), results)
        return True

    def _add_plain(self, a: Tensor, b: Tensor, results: _Results) -> None:
        self._add_product([a, b], matrix_of(a), matrix_of(b), results)

    def _add_over_taps(
        self,
        images: Images,
        axes: Sequence[Axis],
        taps: Sequence[range],
        weight: Tensor,
        results: _Results,
    ) -> None:
        """Adds a product of unfolded images and `weight`, which is (groups, taps, N, K)."""
        im2col, is_k_major = images.im2col(axes, taps), views.has_lines(weight)
        out, depth = results.matrices[0].layout, math.prod(map(len, taps)) * images.tap_channels
        a, b = _nominal(out.rows, depth, True, out), _nominal(out.cols, depth, is_k_major, out)
        of_weight = _tma_layout(weight) if is_k_major else _tma_layout(weight.mT).transposed()
        convolution = Convolution("a", im2col, images.layout, of_weight)
        self._add_product([images.tensor, weight], a, b, results, convolution)

    def _add_product(
        self,
        operands: list[Tensor],
        a: Matrix,
        b: Matrix,
        results: _Results,
        convolution: Convolution | None = None,
    ) -> None:
        """Plans `a @ b.T`, and adds its launch on these two tensors."""
        outs, matrices, inputs, recipe, gaps = results
        problem = Problem(
            DTYPE_NAMES[operands[0].dtype],
            DTYPE_NAMES[outs[0].dtype],
            (a,),
            (b,),
            matrices,
            tuple(map(matrix_of, inputs)),
            tuple(DTYPE_NAMES[x.dtype] for x in inputs),
            recipe.program,
            convolution=convolution,
            gaps=gaps,
        )
        plan = planning.plan_for(problem, None, self._card, self._settings)
        self.plans.append(plan)
        operands = operands[::-1] if plan.config.swap_ab else operands
        first, second = add_operand_copies(self.builder, plan, operands)
        workspace = add_workspace(self.builder, plan)
        addresses = Addresses([first], [second], [], outs, inputs, [], None, *workspace)
        self.builder.launch(plan.spec, [plan.arguments()], addresses.flatten())

    def _given(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        return [None if x is None else self.builder.given(x) for x in tensors]


def _tap_numbers(axes: Sequence[Axis]) -> list[range]:
    """What each axis's taps add to the number of a tap."""
    counts = [math.prod(axis.taps for axis in axes[first:]) for first in range(len(axes) + 1)]
    return [range(0, count, pitch) for count, pitch in itertools.pairwise(counts)]


def _tma_layout(matrices: Tensor) -> Layout:
    layout = matrix_of(matrices).layout
    return layout._replace(row_stride=views.tma_strides(matrices)[-2], col_stride=1)


def _nominal(rows: int, depth: int, is_k_major: bool, out: Layout) -> Matrix:
    """A matrix that stands for an operand in a problem. Only its sizes and its order count."""
    depth = round_up(depth, VECTOR_ITEMS)
    strides = (depth, 1) if is_k_major else (1, round_up(rows, VECTOR_ITEMS))
    return Matrix(Layout(rows, depth, *strides, out.batches, (0, 0)), True)
