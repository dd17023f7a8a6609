"""Quantisation to FP8, with a scale for each block, and the transposed copy from the same read.

Each thread keeps a fragment of 8 x 8 in registers, while its cluster reduces each block's absmax in
shared memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int8, Int16, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.exchange import Exchange
from hopper_gemm.device.memory import DTYPES, Strided, load_fragment, store_fragment
from hopper_gemm.device.words import PACKED_KINDS, float8_pairs, floats_in
from hopper_gemm.kernels.float8 import scaling
from hopper_gemm.plan.float8.blocks import Block
from hopper_gemm.plan.float8.quantize import SIDE, THREADS, QuantizeArguments, QuantizeSpec, Target
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import log2
from hopper_gemm.plan.layout import Layout

# Each row's words. Left packed until they are stored, they leave registers for more CTAs.
Fragment = list[list[Uint32]]


class Addresses(NamedTuple):
    """Where one target's results go."""

    data: Int64
    scales: Int64
    maxima: Int64  # between two launches; zeros before the first


class _Position(NamedTuple):
    """Where a thread's fragment lies."""

    row: Uint32  # in the matrix
    col: Uint32
    lanes_across: int


@cute.kernel
def quantize(
    spec: Constexpr[QuantizeSpec], arguments: QuantizeArguments, source: Int64, addresses: Any
) -> None:
    """A CTA loads a tile, finds its blocks' scales, and stores it in FP8 for each target."""
    blocks = list(dict.fromkeys([target.block for target in spec.targets]))
    position = _position(spec, arguments)
    smem = cutlass.memory.SmemAllocator()
    factors = smem.allocate_tensor(Float32, cute.make_layout((THREADS, 2)), 16)
    ctas = arguments.cluster_rows * arguments.cluster_cols
    exchange = Exchange.allocate(smem, 2 * THREADS, spec.is_clustered, keeps_max=True)
    maxima = exchange.received((THREADS, 2))  # a column for each of at most two shapes of block
    maxima[cute.arch.thread_idx()[0], None].fill(0.0)
    # Blocks that span a cluster have one shape, and take in whole warps.
    exchange.start(THREADS // WARP * len(_corners(blocks[0])) * ctas)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    words = _load(spec, source, arguments.source, position)

    if cutlass.const_expr(spec.measures):
        exchange.wait_for_start()
        for index in cutlass.range_constexpr(len(blocks)):
            _measure(spec, words, blocks[index], position, exchange, ctas, maxima[None, index])
        exchange.wait()

    for index in cutlass.range_constexpr(len(spec.targets)):
        block, own = spec.targets[index].block, addresses[index]
        reduced = maxima[None, blocks.index(block)]
        _scale(spec, block, position, reduced, factors[None, index], arguments.scales[index], own)

    if cutlass.const_expr(spec.converts):
        cute.arch.sync_threads()
        for index in cutlass.range_constexpr(len(spec.targets)):
            data = Strided(addresses[index].data, arguments.data[index])
            _store(spec, spec.targets[index], words, factors[None, index], data, position)


def _position(spec: QuantizeSpec, arguments: QuantizeArguments) -> _Position:
    """This thread's place. In a square tile a warp is 4 x 8, to write whole sectors either way."""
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
    if not spec.measures:  # backwards, to begin with what the measuring launch has left in L2
        cluster = arguments.clusters - 1 - cluster
    top = cluster // arguments.clusters_across * height + rank // width
    left = cluster % arguments.clusters_across * width + rank % width
    down = warp // warps_across * (WARP // lanes_across) + lane // lanes_across
    across = warp % warps_across * lanes_across + lane % lanes_across
    return _Position(top * tile_rows + down * SIDE, left * tile_cols + across * SIDE, lanes_across)


def _load(spec: QuantizeSpec, source: Int64, layout: Layout, position: _Position) -> Fragment:
    """This thread's fragment, with zeros past the matrix."""
    lines = [cute.make_rmem_tensor(SIDE, DTYPES[spec.source_dtype]) for _ in range(SIDE)]
    for index, line in enumerate(lines):
        line.fill(0)
        at = (position.row + index, position.col)
        load_fragment(line, Strided(source, layout), at, spec.vector_loads)
    rows = (cute.recast_tensor(line, Uint32) for line in lines)
    return [[Uint32(row[index]) for index in range(cute.size(row))] for row in rows]


def _absmax(spec: QuantizeSpec, words: Fragment, block: Block) -> list[Float32]:
    """The absmax of the fragment's part of each of its blocks."""

    def packed_absmax(*pair: Uint32) -> Uint32:
        return ptx.compute(
            "max.xorsign.abs", *pair, result=Uint32, kind=PACKED_KINDS[spec.source_dtype]
        )

    lines = words if block[0] == 1 else zip(*words, strict=True)
    groups = [floats_in(functools.reduce(packed_absmax, line), spec.source_dtype) for line in lines]
    if block[0] > 1:
        columns = [value for group in groups for value in group]
        groups = [[value] for value in columns] if block[1] == 1 else [columns]
    return list(map(scaling.absmax, groups))


def _corners(block: Block) -> list[tuple[int, int]]:
    """Where, within a fragment, each of its blocks begins."""
    rows, cols = (range(SIDE if side == 1 else 1) for side in block)
    return [(row, col) for row in rows for col in cols]


def _slot(spec: QuantizeSpec, block: Block, row: Uint32, col: Uint32) -> Int32:
    """The slot in shared memory of the block that holds this element."""
    if block[0] == 1:
        return Int32(row % spec.tile[0])
    return Int32(col % spec.tile[1] if block[1] == 1 else 0)


def _measure(
    spec: QuantizeSpec,
    words: Fragment,
    block: Block,
    position: _Position,
    exchange: Exchange,
    ctas: Uint32,
    slots: cute.Tensor,
) -> None:
    """Sends this warp's absmax of each block to that block's slot in every CTA of the cluster."""
    # The lanes that hold the same block differ in these bits. Low bits run across, and high down.
    is_tall, is_wide = block[0] > 1, block[1] > 1
    distances = [d for d in (1, 2, 4, 8, 16) if (is_wide if d < position.lanes_across else is_tall)]
    rank = (Uint32(cute.arch.lane_idx()) & sum(distances)) // distances[0]
    for (row, col), own in zip(_corners(block), _absmax(spec, words, block), strict=True):
        slot = _slot(spec, block, position.row + row, position.col + col)
        largest = scaling.absmax_of_lanes(own, distances)
        address = Int32((slots.iterator + slot).toint())
        _send(exchange, address, largest, rank, ctas)


@cute.jit
def _send(exchange: Exchange, address: Int32, value: Float32, rank: Uint32, ctas: Uint32) -> None:
    """Some lanes hold the same `value`, and the r-th of them tells cluster rank r."""
    if rank < ctas:
        exchange.send(address, [value], rank)


@cute.jit
def _scale(
    spec: Constexpr[QuantizeSpec],
    block: Constexpr[Block],
    position: _Position,
    reduced: cute.Tensor,
    factors: cute.Tensor,
    layout: Layout,
    addresses: Addresses,
) -> None:
    """A thread for each of the tile's blocks writes its scale, or else its absmax so far."""
    (tile_rows, tile_cols), (by_row, by_col) = spec.tile, (block[0] == 1, block[1] == 1)
    slot = Uint32(cute.arch.thread_idx()[0])
    row = position.row // tile_rows * tile_rows + (slot if by_row else 0)
    col = position.col // tile_cols * tile_cols + (slot if by_col else 0)
    down, across = row >> log2(block[0]), col >> log2(block[1])
    offset = (down * layout.row_stride + across * layout.col_stride) * 4
    count = tile_rows if by_row else tile_cols if by_col else 1
    if (slot < count) & (down < layout.rows) & (across < layout.cols):
        so_far = cute.make_ptr(Float32, addresses.maxima + offset, AddressSpace.gmem)
        largest = (
            reduced[slot] if cutlass.const_expr(spec.measures) else cute.make_tensor(so_far, 1)[0]
        )
        if cutlass.const_expr(spec.converts):
            scale, factor = scaling.scale_for(largest, spec.dtype)
            factors[slot] = factor
            ptx.store_if(_starts(row, col, block), addresses.scales + offset, scale)
        else:
            ptx.emit("red.global.max.u32 [$0], $1;", Int64(so_far.toint()), largest.bitcast(Uint32))


def _starts(row: Uint32, col: Uint32, block: Sequence[int]) -> Boolean:
    """Whether this element is the first of its block."""
    return ((row & (block[0] - 1)) | (col & (block[1] - 1))) == 0


def _transposed(words: Fragment) -> Fragment:
    """The fragment's transpose. Words of two values trade halves."""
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
    words: Fragment,
    factors: cute.Tensor,
    data: Strided,
    position: _Position,
) -> None:
    """Scales the fragment, rounds it to FP8, and stores it for one target."""
    first = _slot(spec, target.block, position.row, position.col)
    top, left = position.row, position.col
    by_line, along_line = (side == 1 for side in target.block)
    if target.transposes:
        words = _transposed(words)
        top, left = left, top
        by_line, along_line = along_line, by_line
    own = [factors[first + index] for index in range(len(_corners(target.block)))]
    for index, row in enumerate(words):
        values = (x for word in row for x in floats_in(word, spec.source_dtype))
        of_line = own if along_line else [own[index if by_line else 0]] * SIDE
        line = [x * factor for x, factor in zip(values, of_line, strict=True)]
        packed = cute.make_rmem_tensor(SIDE // 2, Int16)
        for place, pair in enumerate(float8_pairs(line, spec.dtype)):
            packed[place] = pair
        at = (top + index, left)
        store_fragment(cute.recast_tensor(packed, Int8), data, at, spec.vector_stores)


@cute.jit
def launch(
    spec: Constexpr[QuantizeSpec],
    arguments: QuantizeArguments,
    source: Int64,
    *of_call: Any,
) -> None:
    """Launches a CTA for each tile. `of_call` is each target's `Addresses`, and then the stream."""
    quantize.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    ctas = arguments.cluster_rows * arguments.cluster_cols
    quantize(spec, arguments, source, _by_target(of_call[:-1])).launch(
        grid=(arguments.clusters * ctas, 1, 1),
        block=(THREADS, 1, 1),
        cluster=(ctas, 1, 1) if cutlass.const_expr(spec.is_clustered) else None,
        # This bounds the registers. `min_blocks_per_mp` would too, but needs a GPU to compile.
        max_number_threads=(THREADS * spec.resident_ctas, 1, 1),
        use_pdl=True,
        stream=of_call[-1],
    )


def _by_target(addresses: Sequence[Int64]) -> list[Addresses]:
    size = len(Addresses._fields)
    return [Addresses(*addresses[at : at + size]) for at in range(0, len(addresses), size)]


def signature(spec: QuantizeSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    layout, count = typed(Layout, batch_rank=0), len(spec.targets)
    arguments = QuantizeArguments(layout, (layout,) * count, (layout,) * count, *[typed(int)] * 4)
    return spec, arguments, Int64(0), *[Int64(0)] * (count * len(Addresses._fields))
