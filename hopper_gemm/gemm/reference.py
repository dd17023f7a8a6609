"""What a request means, in plain PyTorch."""

from collections.abc import Sequence

import torch

from hopper_gemm.epilogues.quantize import converted
from hopper_gemm.epilogues.recipe import Recipe, join
from hopper_gemm.gemm import groups
from hopper_gemm.gemm.request import NO_EPILOGUE, Request
from hopper_gemm.gemm.results import Result
from hopper_gemm.gemm.scales import fit_an_epilogue, scaled_operands
from hopper_gemm.gemm.settings import limits
from hopper_gemm.plan.gemm.problem import product_shape

Tensor = torch.Tensor


def reference(request: Request, results: list[Result]) -> list[Tensor]:
    """New tensors with the outputs of an upright request, whose recipe does not quantise."""
    recipe = request.options.recipe
    with torch.autocast("cpu", enabled=False):
        values = [_scaled_sums(request) if request.offs is None else _grouped_sums(request)]
        if recipe is not NO_EPILOGUE:
            values = through_epilogue(
                values[0], recipe, request.inputs, request.scalars, request.offs
            )
    if request.options.keeps_partials:
        values[1:] = [total[None] for total in values[1:]]
    return [converted(x, result.dtype) for x, result in zip(values, results, strict=True)]


def through_epilogue(
    sums: Tensor,
    recipe: Recipe,
    inputs: Sequence[Tensor],
    scalars: Sequence[float],
    offs: Tensor | None,
) -> list[Tensor]:
    """The recipe's outputs. With groups of rows, each row takes its own group's inputs."""
    if offs is None or sums.dim() == 3:
        return recipe.reference(sums, inputs, scalars)
    rows, count = torch.arange(sums.shape[0], device=sums.device), offs.shape[0]
    group = torch.searchsorted(offs.contiguous(), rows, right=True)
    is_covered, picked = group < count, []
    for x in (each.to(sums.dtype) for each in inputs):
        if x.dim() == 3 and len(x) <= 1:
            x = x.sum(0)
        elif x.dim() == 3:  # not expanded first, or its gradient would be that large
            x = x[group.clamp(max=count - 1), 0 if x.shape[1] == 1 else rows]
        # What an uncovered row holds must reach neither a result nor a gradient.
        picked.append(x.where(is_covered[:, None], 0))
    values = recipe.reference(sums, picked, scalars)
    return [x.where(is_covered.view(-1, *[1] * (x.dim() - 1)), 0) for x in values]


def _grouped_sums(request: Request) -> Tensor:
    """Group by group. Only on the CPU are there values to multiply, and offsets to read."""
    a, b, offs = request.a, request.b, request.offs
    assert offs is not None
    dtype = torch.float64 if limits().batch_invariant else torch.float32
    sums = a.data.new_zeros(groups.product_shape(request), dtype=dtype)
    if not offs.is_cpu:
        return sums
    bounds, lines = [0, *offs.tolist()], a.data.shape[0 if sums.dim() == 2 else 1]
    if bounds != sorted(bounds) or bounds[-1] > lines:
        raise ValueError(
            f"offs is {offs.tolist()}. Pass each group's end: they never fall, and are from 0 "
            f"to {lines}."
        )
    left, right = a.data.float(), b.data.float()
    if scaled := scaled_operands(request):
        left, right = scaled[0].dequantized(), scaled[1].dequantized().mT
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        if sums.dim() == 2:
            sums[span] = _sums(left[span], right[group])
        else:
            sums[group] = _sums(left[:, span], right[span])
    return sums


def _scaled_sums(request: Request) -> Tensor:
    """The product, with any scales applied where the kernel applies them: before or after."""
    scaled = scaled_operands(request)
    if scaled and not fit_an_epilogue(scaled):
        return _sums(scaled[0].dequantized(), join([x.dequantized().T for x in scaled[1:]]))
    sums = _sums(request.a.data.float(), join([part.data.float() for part in request.b.parts()]))
    if not scaled:
        return sums
    cols = join([x.scales.T.expand(1, x.data.shape[0]) for x in scaled[1:]])
    return sums * scaled[0].scales * cols


def _sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. On a GPU one of them is empty, and cuBLAS is not asked even for that."""
    if a.is_cuda or (a.is_cpu and limits().batch_invariant):
        return _summed_in_order(a, b)
    return a @ b


def _summed_in_order(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float64, one step of K at a time. BLAS would choose its order by the sizes.

    The result stays in float64 for the epilogue, since PyTorch's fp32 activations round the last
    elements of a tensor differently from the others.
    """
    shape = product_shape(a.shape, b.shape)
    a, b = torch.atleast_2d(a).double(), (b if b.dim() > 1 else b.unsqueeze(1)).double()
    sums = a.new_zeros(product_shape(a.shape, b.shape))
    for k in range(a.shape[-1] if sums.numel() else 0):
        sums.addcmul_(a[..., k, None], b[..., k, None, :])  # each product is exact
    return sums.view(shape)
