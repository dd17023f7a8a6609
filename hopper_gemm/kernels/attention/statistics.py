"""Runs ahead of the backward kernel: gathers a tile of queries' statistics, and clears its marks.

A row's *delta* is the product of its result and that result's gradient. A row that is not there, or
that sees no key, gets a log-sum-exp of +inf, so all its weights come out as 0.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import across_lanes, either
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.words import floats_in
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.kernels.attention.scores import LOG2_E
from hopper_gemm.kernels.attention.sequences import QueryTile, Sequences
from hopper_gemm.plan.attention.spec import MAX_HEAD_SIZE, QueryTileSizes, StatisticsSpec
from hopper_gemm.plan.layout import Layout

_THREADS = 256
_ROW_LANES = 8
_ITEMS = 8  # of a load


class _Tensors(NamedTuple):
    out: Strided
    lse: Strided
    grad: Strided
    lse_grad: Strided
    sequences: Strided
    marks: Strided
    statistics: Strided
    delta: Strided


@cute.kernel
def statistics(spec: Constexpr[StatisticsSpec], sizes: QueryTileSizes, tensors: _Tensors) -> None:
    """A CTA takes a tile, and eight lanes a row."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    index, thread = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.thread_idx()[0])
    sequences = Sequences(spec.tiles.sequences, sizes.lengths, tensors.sequences.address)
    tile = sequences.query_tile(sizes.slots, index)
    marks = tensors.marks.address + Int64(index) * spec.tiles.marks_bytes
    ptx.store_if(4 * thread < spec.tiles.marks_bytes, marks + Int64(4 * thread), Float32(0))
    target = tensors.statistics.address + Int64(index) * spec.tiles.statistics_bytes
    for first in cutlass.range_constexpr(0, spec.tiles.rows, _THREADS // _ROW_LANES):
        _gather(spec, tensors, tile, first + thread // _ROW_LANES, thread % _ROW_LANES, target)


def _gather(
    spec: StatisticsSpec, tensors: _Tensors, tile: QueryTile, row: Int32, lane: Int32, target: Int64
) -> None:
    is_real, line = row < tile.queries, tile.row + row

    def item_of(tensor: Strided) -> Float32:
        return ptx.load_if(0, Int32(is_real), tensor.at(tile.matrix, line, 0, 4), 4)[0].bitcast(
            Float32
        )

    def items_of(tensor: Strided) -> list[Float32]:
        address = tensor.at(tile.matrix, line, lane * _ITEMS, 2)
        cols = (Int32(tensor.layout.cols) - lane * _ITEMS) * is_real
        starts = range(0, MAX_HEAD_SIZE, _ROW_LANES * _ITEMS)
        words = [word for col in starts for word in ptx.load_if(col, cols, address + 2 * col, 16)]
        return [value for word in words for value in floats_in(word, spec.tiles.dtype)]

    lse, pairs = item_of(tensors.lse), (items_of(tensors.out), items_of(tensors.grad))
    delta = across_lanes(operator.add, sum(map(operator.mul, *pairs), Float32(0)), (1, 2, 4))
    if spec.has_lse_grad:
        delta -= item_of(tensors.lse_grad)
    lse = either(is_real & (lse != -math.inf), lse if spec.are_scaled else lse * LOG2_E, math.inf)
    own = target + Int64(spec.tiles.place_of(row) * 4)
    ptx.store_if(lane == 0, own, lse)
    ptx.store_if(lane == 0, own + 4 * spec.tiles.rows, delta)
    ptx.store_if(is_real & (lane == 0), tensors.delta.at(tile.matrix, line, 0, 4), delta)


@cute.jit
def launch(
    spec: Constexpr[StatisticsSpec], sizes: QueryTileSizes, layouts: Sequence[Layout], *of_call: Any
) -> None:
    statistics.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    statistics(spec, sizes, bind(_Tensors, layouts, of_call)).launch(
        grid=(sizes.slots.tiles, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def signature(spec: StatisticsSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(QueryTileSizes, _Tensors)
