"""The kernels that copy one tensor, quantised or transposed: alone, or ahead of a GEMM."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import new_scales, reference
from hopper_gemm.gemm import memo
from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.planning import matrix_of, view_of
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.float8.blocks import Quantization, scales_shape
from hopper_gemm.plan.float8.quantize import plan_quantize
from hopper_gemm.plan.layout import Matrix, broadcast_layout, coalesce, dense
from hopper_gemm.plan.repack import Copy, plan_copy, plan_copy_between
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.call import Call, CallBuilder
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor


class _Copying(NamedTuple):
    """A request for a copy of `x`: quantised to `form`, or else as it is."""

    x: Tensor
    form: Quantization | None
    transposed: bool
    scalars: Sequence[float] = ()


def quantize(x: Tensor, form: Quantization, transposed: bool = False) -> list[Tensor]:
    """A matrix's FP8 data and scales; and then, on request, those of its transpose."""
    if (x.is_cuda or rehearsal.covers(x)) and x.numel():
        return streams.run_on(x.get_device(), _run, _Copying(x, form, transposed))
    return [*reference(x, form), *(reference(x.T, form) if transposed else ())]


def transpose(x: Tensor) -> Tensor:
    """A contiguous copy of `x.mT`."""
    if (x.is_cuda or rehearsal.covers(x)) and x.numel():
        return streams.run_on(x.get_device(), _run, _Copying(x, None, transposed=True))[0]
    return new_transposed(x).copy_(x.mT)


def new_quantized(x: Tensor, form: Quantization, transposed: bool) -> list[Tensor]:
    """Empty tensors like `quantize`'s results."""
    results = []
    for shape in [x.shape, x.shape[::-1]] if transposed else [x.shape]:
        results.append(x.new_empty(shape, dtype=getattr(torch, form.dtype)))
        results.append(new_scales(x, scales_shape(shape, form.block)))
    return results


def new_transposed(x: Tensor) -> Tensor:
    """An empty tensor like `transpose`'s result."""
    return x.new_empty((*x.shape[:-2], x.shape[-1], x.shape[-2]))


def add_quantize(
    builder: CallBuilder,
    allocate: Callable[[Tensor], Tensor],
    x: Tensor,
    form: Quantization,
    transposed: bool = False,
) -> list[Tensor]:
    """Adds the launches that quantise a stand-in. Returns their results, which `allocate` makes."""
    matrix, dtype = matrix_of(x), DTYPE_NAMES[x.dtype]
    kernels, arguments = plan_quantize(matrix, dtype, form.dtype, form.block, transposed)
    results = [allocate(like) for like in new_quantized(x, form, transposed)]
    tensors: list[Tensor | None] = [x]
    for data, scales in zip(results[::2], results[1::2], strict=True):
        maxima = builder.scratch(scales, zeroed=True) if len(kernels) > 1 else None
        tensors += data, scales, maxima
    for kernel in kernels:
        builder.launch(kernel, [arguments], tensors)
    return results


def add_copy(builder: CallBuilder, copy: Copy, source: Tensor, target: Tensor) -> None:
    """Adds a launch of the repack kernel."""
    builder.launch(copy.spec, [copy.source, copy.target, copy.ctas], [source, target])


def add_copy_between(builder: CallBuilder, source: Tensor, target: Tensor) -> None:
    """Adds a copy into a view of a dense tensor. Its rows may be padded to whole vectors."""
    copy = plan_copy_between(view_of(source), view_of(target), source.element_size())
    add_copy(builder, copy, source, target)


def _run(stream: Stream, request: _Copying) -> list[Tensor]:
    options = request.form, request.transposed
    call, addresses = memo.recall(_prepare, request, stream, options, [request.x])
    return call.run(stream, addresses, request)


def _prepare(request: _Copying, card: Card, settings: Settings) -> Call:
    builder = CallBuilder()
    x = builder.given(request.x)
    if request.form is not None:
        add_quantize(builder, builder.result, x, request.form, request.transposed)
    else:
        view = view_of(x)
        [layout] = coalesce([broadcast_layout(view, view.shape[:-2]).transposed()])
        target = dense(layout.rows, layout.cols, layout.cols, layout.batches)
        copy = plan_copy(Matrix(layout, view.aligned), target, x.element_size())
        add_copy(builder, copy, x, builder.result(new_transposed(x)))
    return builder.build()
