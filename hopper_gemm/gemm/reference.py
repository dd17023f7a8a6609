"""What a request means, in plain PyTorch."""

import torch

from hopper_gemm.epilogues.quantize import converted
from hopper_gemm.epilogues.recipe import join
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
        values = [_scaled_sums(request)]
        if recipe is not NO_EPILOGUE:
            values = recipe.reference(values[0], request.inputs, request.scalars)
    if request.options.keeps_partials:
        values[1:] = [total[None] for total in values[1:]]
    return [converted(x, result.dtype) for x, result in zip(values, results, strict=True)]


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
