"""Dequantises a whole weight: for its input's gradient, and ahead of a product with many rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.packed.arithmetic import decode
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.layout import Layout
from hopper_gemm.plan.packed.decoding import (
    DEQUANTIZE_ITEMS,
    DEQUANTIZE_ROWS,
    DEQUANTIZE_THREADS,
    DequantizeSpec,
)
from hopper_gemm.plan.packed.packing import RUN_BYTES


class Sizes(NamedTuple):
    group_size: Divisor
    across: Divisor  # CTAs
    down: Divisor


@cute.kernel
def dequantize(
    spec: Constexpr[DequantizeSpec], sizes: Sizes, out: Strided, sources: Sequence[Strided]
) -> None:
    """`sources` are the codes, and then the factors."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    band, across = sizes.across.divmod(Uint32(cute.arch.block_idx()[0]))
    expert, down = sizes.down.divmod(band)
    batch, (codes, *factors), bits = (expert, Uint32(0)), sources, spec.decoding.bits
    thread = across * DEQUANTIZE_THREADS + Uint32(cute.arch.thread_idx()[0])
    col, run_threads = thread * DEQUANTIZE_ITEMS, RUN_BYTES // bits
    group, byte = sizes.group_size.floor(col), thread // run_threads * RUN_BYTES
    rows_left = Int32(out.layout.rows - down * DEQUANTIZE_ROWS) * (col < out.layout.cols)
    loaded = []
    for index in cutlass.range_constexpr(DEQUANTIZE_ROWS):
        row = down * DEQUANTIZE_ROWS + index
        run = ptx.load_if(index, rows_left, codes.at(batch, row, byte, 1), RUN_BYTES)
        of_group = [
            ptx.load_if(
                index, rows_left, x.at(batch, group, row, ITEM_BYTES[dtype]), ITEM_BYTES[dtype]
            )[0]
            for x, dtype in zip(factors, spec.decoding.factor_dtypes, strict=True)
        ]
        loaded.append((row, run, of_group))
    shift = thread % run_threads * bits  # makes this thread's pair a word's first
    for index in cutlass.range_constexpr(DEQUANTIZE_ROWS):
        row, run, of_group = loaded[index]
        pairs = [decode(spec.decoding, spec.dtype, word >> shift, of_group)[0] for word in run]
        ptx.store_vector_if(rows_left > index, out.at(batch, row, col, 2), pairs)


@cute.jit
def launch(
    spec: Constexpr[DequantizeSpec], sizes: Sizes, layouts: Sequence[Layout], *of_call: Any
) -> None:
    """`of_call` is the address of the result and of each source; then the stream."""
    dequantize.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    out, *sources = (Strided(*pair) for pair in zip(of_call[:-1], layouts, strict=True))
    dequantize(spec, sizes, out, sources).launch(
        grid=(sizes.across.value * sizes.down.value * out.layout.batches[0], 1, 1),
        block=(DEQUANTIZE_THREADS, 1, 1),
        use_pdl=True,
        stream=of_call[-1],
    )


def signature(spec: DequantizeSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    count = 2 + len(spec.decoding.factor_dtypes)
    return spec, typed(Sizes), (typed(Layout),) * count, *[Int64(0)] * count
