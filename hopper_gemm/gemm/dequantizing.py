"""`dequantize`: a packed weight as a dense one, by its kernel or else in PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm import memo
from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor, ceil_div
from hopper_gemm.plan.layout import Matrix, View, broadcast_layout, kernel_layout
from hopper_gemm.plan.packed.decoding import (
    DEQUANTIZE_ITEMS,
    DEQUANTIZE_ROWS,
    DEQUANTIZE_THREADS,
    Decoding,
    DequantizeSpec,
)
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.call import Call, CallBuilder, address_of
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor


class _Dequantizing(NamedTuple):
    weight: Packed
    dtype: torch.dtype
    scalars: Sequence[float] = ()


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    """A new contiguous tensor, in the stored order of the columns."""
    codes = weight.codes
    has_vectors = dtype.itemsize == 2 and weight.packing.depth % DEQUANTIZE_ITEMS == 0
    is_on_gpu = (codes.is_cuda or rehearsal.covers(codes)) and codes.numel() > 0
    if is_on_gpu and has_vectors and batch_of(codes).is_row_major(1):
        return streams.run_on(codes.get_device(), _run, _Dequantizing(weight, dtype))
    return weight.reference().to(dtype).contiguous()


def decoding_of(weight: Packed) -> Decoding:
    name, scale_dtype = weight.packing.format, str(weight.scales.dtype).removeprefix("torch.")
    return Decoding(name, FORMATS[name].bits, scale_dtype, weight.zeros is not None)


def batch_of(tensor: Tensor) -> Matrix:
    """One of a weight's tensors, as a matrix for each expert."""
    view = View(tuple(tensor.shape), tensor.stride(), address_of(tensor) % TMA_ALIGNMENT == 0)
    return Matrix(broadcast_layout(view, view.shape[:-2]), view.aligned)


def _run(stream: Stream, request: _Dequantizing) -> Tensor:
    codes, scales, zeros, _, packing, _ = request.weight
    options = packing, request.dtype
    call, addresses = memo.recall(_prepare, request, stream, options, (codes, scales, zeros))
    return call.run(stream, addresses, request)[0]


def _prepare(request: _Dequantizing, card: Card, settings: Settings) -> Call:
    builder, (weight, dtype, _) = CallBuilder(), request
    sources = [builder.given(x) for x in weight[:3] if isinstance(x, Tensor)]
    tensors = [builder.result(sources[0].new_empty(weight.shape, dtype=dtype)), *sources]
    across = ceil_div(weight.shape[-1], DEQUANTIZE_ITEMS * DEQUANTIZE_THREADS)
    down = ceil_div(weight.shape[-2], DEQUANTIZE_ROWS)
    sizes = tuple(map(Divisor.of, (weight.packing.group_size, across, down)))
    layouts = [kernel_layout(batch_of(x).layout) for x in tensors]
    builder.launch(
        DequantizeSpec(decoding_of(weight), DTYPE_NAMES[dtype]), [sizes, layouts], tensors
    )
    return builder.build()
