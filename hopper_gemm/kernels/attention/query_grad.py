"""Runs after the backward kernel: scales and rounds the sums of the queries' gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from hopper_gemm.device import wgmma
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.row_store import store_row
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.kernels.attention.query_sums import THREADS, QuerySums
from hopper_gemm.kernels.attention.sequences import Sequences
from hopper_gemm.plan.attention.spec import QueryGradSpec, QueryTileSizes
from hopper_gemm.plan.hardware import WARP, WARP_ROWS, WARPGROUP
from hopper_gemm.plan.layout import Layout


class _Tensors(NamedTuple):
    sequences: Strided
    marks: Strided
    sums: Strided
    query_grad: Strided


@cute.kernel
def query_grad(spec: Constexpr[QueryGradSpec], sizes: QueryTileSizes, tensors: _Tensors) -> None:
    """A CTA takes a tile, and each thread what that thread of the consumers has added."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    index, thread = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.thread_idx()[0])
    tiles, out = spec.tiles, tensors.query_grad
    sequences = Sequences(tiles.sequences, sizes.lengths, tensors.sequences.address)
    tile, acc = sequences.query_tile(sizes.slots, index), wgmma.accumulator(1, tiles.own_cols)
    consumer = thread // WARPGROUP
    QuerySums(tiles, tensors.marks.address, tensors.sums.address, consumer).load(index, acc)
    top, col = tiles.corner(consumer)
    upper = top + thread % WARPGROUP // WARP * WARP_ROWS + thread % WARP // 4
    factor = sequences.poisoned(sizes.scale.scale)
    for half in cutlass.range_constexpr(2):
        row = upper + 8 * half
        cols = (Int32(out.layout.cols) - col) * (row < tile.queries)
        store_row(acc, half, factor, tiles.dtype, out.at(tile.matrix, tile.row + row, col, 2), cols)


@cute.jit
def launch(
    spec: Constexpr[QueryGradSpec], sizes: QueryTileSizes, layouts: Sequence[Layout], *of_call: Any
) -> None:
    query_grad.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    query_grad(spec, sizes, bind(_Tensors, layouts, of_call)).launch(
        grid=(sizes.slots.tiles, 1, 1),
        block=(THREADS, 1, 1),
        use_pdl=True,
        stream=of_call[-1],
    )


def signature(spec: QueryGradSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(QueryTileSizes, _Tensors)
