"""Quantisation to FP8, with a scale for each block, and the transposed copy from the same read.

Each thread keeps a patch of 8 x 8 in registers, while its cluster agrees on each block's absmax in
shared memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int8, Int16, Int32, Int64, Uint32

from hopper_gemm.device import float8, patch, ptx, tma
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.words import PACKED_KINDS, floats_in
from hopper_gemm.kernels.float8.maxima import Maxima
from hopper_gemm.plan.float8.blocks import Block, shift_of
from hopper_gemm.plan.float8.quantize import SIDE, THREADS, QuantizeArguments, QuantizeSpec, Target
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.layout import Layout

# Each row's words. Left packed until they are stored, they leave registers for more CTAs.
Patch = list[list[Uint32]]


class Addresses(NamedTuple):
    data: Int64
    scales: Int64
    maxima: Int64  # between two launches; zeros before the first


class _Seat(NamedTuple):
    """Where a thread's patch lies."""

    row: Uint32  # in the matrix
    col: Uint32
    lanes_across: int


@cute.kernel
def quantize(
    spec: Constexpr[QuantizeSpec], arguments: QuantizeArguments, source: Int64, addresses: Any
) -> None:
    blocks = list(dict.fromkeys([target.block for target in spec.targets]))
    seat = _seat(spec, arguments)
    smem = cutlass.memory.SmemAllocator()
    factors = smem.allocate_tensor(Float32, cute.make_layout((THREADS, 2)), 16)
    maxima = Maxima.allocate(
        smem, spec.is_clustered, arguments.cluster_rows * arguments.cluster_cols
    )
    # Blocks that span a cluster have one shape, and take in whole warps.
    maxima.start(offers=THREADS // WARP * len(_corners(blocks[0])))
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    words = _load(spec, source, arguments.source, seat)

    if cutlass.const_expr(spec.measures):
        maxima.wait_for_start()
        for index in cutlass.range_constexpr(len(blocks)):
            _offer(spec, words, blocks[index], seat, maxima, index)
        maxima.wait_for_offers()

    for index in cutlass.range_constexpr(len(spec.targets)):
        block, own = spec.targets[index].block, addresses[index]
        agreed = maxima.slots[None, blocks.index(block)]
        _scale(spec, block, seat, agreed, factors[None, index], arguments.scales[index], own)

    if cutlass.const_expr(spec.converts):
        cute.arch.sync_threads()
        for index in cutlass.range_constexpr(len(spec.targets)):
            data = Strided(addresses[index].data, arguments.data[index])
            _store(spec, spec.targets[index], words, factors[None, index], data, seat)


def _seat(spec: QuantizeSpec, arguments: QuantizeArguments) -> _Seat:
    """In a square tile a warp is 4 x 8 patches, so that it writes whole sectors either way."""
    tile_rows, tile_cols = spec.tile
    lanes_across = 8 if tile_rows == tile_cols else WARP
    warps_across = tile_cols // SIDE // lanes_across
    thread = Uint32(cute.arch.thread_idx()[0])
    warp, lane = thread // WARP, thread % WARP
    cluster, rank = Uint32(cute.arch.block_idx()[0]), Uint32(0)
    height, width = 1, 1
    if spec.is_clustered:
        cluster, rank = Uint32(cute.arch.cluster_idx()[0]), Uint32(cute.arch.block_idx_in_cluster())
        height, width = arguments.cluster_rows, arguments.cluster_cols
    top = cluster // arguments.clusters_across * height + rank // width
    left = cluster % arguments.clusters_across * width + rank % width
    down = warp // warps_across * (WARP // lanes_across) + lane // lanes_across
    across = warp % warps_across * lanes_across + lane % lanes_across
    return _Seat(top * tile_rows + down * SIDE, left * tile_cols + across * SIDE, lanes_across)


def _load(spec: QuantizeSpec, source: Int64, layout: Layout, seat: _Seat) -> Patch:
    lines = [cute.make_rmem_tensor(SIDE, tma.DTYPES[spec.source_dtype]) for _ in range(SIDE)]
    for index, line in enumerate(lines):
        line.fill(0)
        patch.move(line, source, layout, (seat.row + index, seat.col), 1, spec.vector_loads, True)
    rows = (cute.recast_tensor(line, Uint32) for line in lines)
    return [[Uint32(row[index]) for index in range(cute.size(row))] for row in rows]


def _absmax(spec: QuantizeSpec, words: Patch, block: Block) -> list[Float32]:
    """Of the patch's part of each of its blocks."""

    def larger(*pair: Uint32) -> Uint32:
        return ptx.compute(
            "max.xorsign.abs", *pair, result=Uint32, kind=PACKED_KINDS[spec.source_dtype]
        )

    lines = words if block[0] == 1 else zip(*words, strict=True)
    groups = [floats_in(functools.reduce(larger, line), spec.source_dtype) for line in lines]
    if block[0] > 1:
        columns = [value for group in groups for value in group]
        groups = [[value] for value in columns] if block[1] == 1 else [columns]
    return list(map(float8.absmax, groups))


def _corners(block: Block) -> list[tuple[int, int]]:
    """Where, within a patch, it enters each of its blocks."""
    rows, cols = (range(SIDE if side == 1 else 1) for side in block)
    return [(row, col) for row in rows for col in cols]


def _slot(spec: QuantizeSpec, block: Block, row: Uint32, col: Uint32) -> Int32:
    """Of the block that holds this element, in shared memory."""
    return Int32(row % spec.tile[0] if block[0] == 1 else col % spec.tile[1] * (block[1] == 1))


def _offer(
    spec: QuantizeSpec, words: Patch, block: Block, seat: _Seat, maxima: Maxima, column: int
) -> None:
    # The lanes that share a block differ in these bits.
    distances = [d for d in (1, 2, 4, 8, 16) if block[d < seat.lanes_across] > 1]
    rank = (Uint32(cute.arch.lane_idx()) & sum(distances)) // distances[0]
    for (row, col), own in zip(_corners(block), _absmax(spec, words, block), strict=True):
        slot = _slot(spec, block, seat.row + row, seat.col + col)
        maxima.offer(column, slot, float8.largest_of_lanes(own, distances), rank)


@cute.jit
def _scale(
    spec: Constexpr[QuantizeSpec],
    block: Constexpr[Block],
    seat: _Seat,
    agreed: cute.Tensor,
    factors: cute.Tensor,
    layout: Layout,
    addresses: Addresses,
) -> None:
    """A thread for each of the tile's blocks writes its scale, or else its absmax so far."""
    (tile_rows, tile_cols), (by_row, by_col) = spec.tile, (block[0] == 1, block[1] == 1)
    slot = Uint32(cute.arch.thread_idx()[0])
    row = seat.row // tile_rows * tile_rows + slot * int(by_row)
    col = seat.col // tile_cols * tile_cols + slot * int(by_col)
    down, across = row >> shift_of(block[0]), col >> shift_of(block[1])
    offset = (down * layout.row_stride + across * layout.col_stride) * 4
    count = tile_rows * by_row + tile_cols * by_col or 1
    if (slot < count) & (down < layout.rows) & (across < layout.cols):
        so_far = cute.make_ptr(Float32, addresses.maxima + offset, AddressSpace.gmem)
        largest = (
            agreed[slot] if cutlass.const_expr(spec.measures) else cute.make_tensor(so_far, 1)[0]
        )
        if cutlass.const_expr(spec.converts):
            scale, factor = float8.scale_for(largest, spec.dtype)
            factors[slot] = factor
            ptx.store_if(_starts(row, col, block), addresses.scales + offset, scale)
        else:
            ptx.emit("red.global.max.u32 [$0], $1;", Int64(so_far.toint()), largest.bitcast(Uint32))


def _starts(row: Uint32, col: Uint32, block: Sequence[int]) -> Boolean:
    return ((row & (block[0] - 1)) | (col & (block[1] - 1))) == 0


def _transposed(words: Patch) -> Patch:
    if len(words[0]) == SIDE:
        return [list(column) for column in zip(*words, strict=True)]
    return [
        [
            ptx.compute("prmt", upper, lower, Uint32(halves), result=Uint32, kind="b32")
            for upper, lower in zip(column[::2], column[1::2], strict=True)
        ]
        for column in zip(*words, strict=True)
        for halves in (0x5410, 0x7632)  # both low halves, then both high ones
    ]


def _store(
    spec: QuantizeSpec,
    target: Target,
    words: Patch,
    factors: cute.Tensor,
    data: Strided,
    seat: _Seat,
) -> None:
    first = _slot(spec, target.block, seat.row, seat.col)
    top, left = seat.row, seat.col
    by_line, along_line = (side == 1 for side in target.block)
    if target.transposes:
        words = _transposed(words)
        top, left = left, top
        by_line, along_line = along_line, by_line
    own = [factors[first + index] for index in range(len(_corners(target.block)))]
    for index, row in enumerate(words):
        values = (x for word in row for x in floats_in(word, spec.source_dtype))
        line = [x * own[index * by_line + at * along_line] for at, x in enumerate(values)]
        packed = cute.make_rmem_tensor(SIDE // 2, Int16)
        for place, pair in enumerate(float8.pairs(line, spec.dtype)):
            packed[place] = pair
        at = (top + index, left)
        patch.move(cute.recast_tensor(packed, Int8), *data, at, 1, spec.vector_stores, False)


@cute.jit
def launch(
    spec: Constexpr[QuantizeSpec],
    arguments: QuantizeArguments,
    source: Int64,
    addresses: Any,
    stream: CUstream,
) -> None:
    """`addresses` has each target's `Addresses`."""
    quantize.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    ctas = arguments.cluster_rows * arguments.cluster_cols
    quantize(spec, arguments, source, addresses).launch(
        grid=(arguments.clusters * ctas, 1, 1),
        block=(THREADS, 1, 1),
        cluster=(ctas, 1, 1) if cutlass.const_expr(spec.is_clustered) else None,
        # This bounds the registers. `min_blocks_per_mp` would too, but needs a GPU to compile.
        max_number_threads=(THREADS * spec.resident_ctas, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: QuantizeSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    layout, count = typed(Layout, batch_rank=0), len(spec.targets)
    arguments = QuantizeArguments(layout, (layout,) * count, (layout,) * count, *[typed(int)] * 4)
    return spec, arguments, Int64(0), (Addresses(*[Int64(0)] * 3),) * count
