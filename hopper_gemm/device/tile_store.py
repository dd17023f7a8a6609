"""From a warp's accumulator fragments, through shared memory, to a matrix in global memory.

Each warp buffers and stores its own 16 rows, a subtile at a time, so no warp waits for another.
A lane's values come in the order of `wgmma.value_coord`. The writes to shared memory are raw PTX,
since the DSL derives its own from an MMA atom, and `wgmma.py` has none.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx, tma
from hopper_gemm.device.memory import DTYPES, Batch, Strided
from hopper_gemm.device.wgmma import value_coord
from hopper_gemm.device.words import float8_pairs
from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.hardware import SWIZZLE_PERIOD, TMA_ALIGNMENT, WARP, WARP_ROWS
from hopper_gemm.plan.integers import round_up, select
from hopper_gemm.plan.layout import Window
from hopper_gemm.plan.tiles import Subtile


def output_map(matrix: Strided, subtile: Subtile) -> tma.TensorMap:
    """Host: the tensor map of a result. TMA may write to the end of each row's last 16 bytes."""
    cols = round_up(matrix.layout.cols, TMA_ALIGNMENT // subtile.item_bytes)
    padded = matrix.layout._replace(cols=cols)
    return tma.tensor_map(matrix.address, subtile.dtype, padded, WARP_ROWS, subtile.span)


@dataclass(frozen=True)
class TileStore:
    """A warp's buffers in shared memory, and the stores that go through them."""

    subtiles: Constexpr[tuple[Subtile, ...]]  # of each of the matrices that are stored together
    depth: Constexpr[int]  # how many subtiles can be in flight
    adds: Constexpr[bool]  # to what the matrices hold
    transposes: Constexpr[bool]  # a buffer's lines are columns, for `store_by_vectors`
    address: Int32

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        subtiles: Sequence[Subtile],
        warps: int,
        depth: int,
        adds: bool = False,
        transposes: bool = False,
    ) -> "TileStore":
        """The buffers of so many warps. Each then takes its own with `of_warp`."""
        buffers = warps * depth * len(subtiles)
        memory = smem.allocate(buffers * max(x.bytes for x in subtiles), SWIZZLE_PERIOD)
        return TileStore(tuple(subtiles), depth, adds, transposes, Int32(memory.toint()))

    @property
    def subtile(self) -> Subtile:
        """The first matrix's."""
        first: Subtile = self.subtiles[0]
        return first

    @property
    def _buffer_bytes(self) -> int:
        """Every buffer has the largest's size, which keeps each aligned for its swizzle."""
        return int(max(x.bytes for x in self.subtiles))

    def of_warp(self, warp: Int32) -> "TileStore":
        offset = warp * (self.depth * len(self.subtiles) * self._buffer_bytes)
        return dataclasses.replace(self, address=self.address + offset)

    def stage(self, index: int, fragments: Sequence[list[Float32]]) -> list[Int32]:
        """Rounds each matrix's part of a tile's subtile `index` into a buffer. Returns those."""
        if index == 0:  # the tile before may still have any buffer
            self.wait_for_buffers()
        elif index >= self.depth:
            self.wait_for_buffers(in_flight=self.depth - 1)
        count = len(self.subtiles)
        first = index % self.depth * count
        buffers = [self.address + (first + n) * self._buffer_bytes for n in range(count)]
        write = _write_transposed if self.transposes else _write
        for subtile, values, buffer in zip(self.subtiles, fragments, buffers, strict=True):
            write(subtile, values, buffer)
        return buffers

    def wait_for_buffers(self, in_flight: int = 0) -> None:
        """Waits until TMA has read all but the latest `in_flight` subtiles."""
        cute.arch.cp_async_bulk_wait_group(in_flight, read=True)
        cute.arch.sync_warp()

    def drain(self) -> None:
        """Keeps shared memory alive until TMA has read it. A warp calls this last."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def store_by_tma(
        self, buffers: Sequence[Int32], maps: Sequence[Int64], corner: Sequence[int]
    ) -> None:
        """Starts storing each buffer at `corner`, (column, row, *batch), by a map's address."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            for tensor_map, buffer in zip(maps, buffers, strict=True):
                tma.store(tensor_map, corner, buffer, self.adds)
        cute.arch.cp_async_bulk_commit_group()

    def store_by_vectors(
        self,
        buffers: Sequence[Int32],
        matrices: Sequence[Strided],
        corner: Sequence[int],
        window: Window,
    ) -> None:
        """The same by threads, for what lies in `window`, whose lines must be whole 16 bytes."""
        left, top, inner, outer = corner
        cute.arch.sync_warp()
        for subtile, matrix, buffer in zip(self.subtiles, matrices, buffers, strict=True):
            target = _Target(matrix, (inner, outer), top, left, window)
            if self.transposes:
                _copy_vectors(_transposed(subtile), subtile.cols, buffer, target.transposed())
            else:
                _copy_vectors(subtile, WARP_ROWS, buffer, target)

    def store_by_items(
        self,
        buffers: Sequence[Int32],
        matrices: Sequence[Strided],
        corner: Sequence[int],
        window: Window,
    ) -> None:
        """The same, an item at a time, for matrices of any strides."""
        left, top, inner, outer = corner
        cute.arch.sync_warp()
        for subtile, matrix, buffer in zip(self.subtiles, matrices, buffers, strict=True):
            target = _Target(matrix, (inner, outer), top, left, window)
            _copy_items(subtile, self.adds, buffer, target)


def rounded(subtile: Subtile, values: list[Float32]) -> cute.Tensor:
    """A fragment of a 16-bit type, with two values in a word."""
    wide = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        wide[index] = value
    narrow = cute.make_rmem_tensor(len(values), DTYPES[subtile.dtype])
    narrow.store(wide.load().to(narrow.element_type))
    return cute.recast_tensor(narrow, Int32)


def write_rounded(subtile: Subtile, words: cute.Tensor, buffer: Int32) -> None:
    """Writes what `rounded` gave to a buffer, 16 x 16 elements at a time."""
    lane = Uint32(cute.arch.lane_idx())
    for square in range(cute.size(words) // 4):
        offset = _swizzled(subtile, lane % 16, square * 16 + lane // 16 * 8)
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.vector(1, 4)};"
        ptx.emit(code, buffer + offset, *(words[4 * square + i] for i in range(4)))


def _write(subtile: Subtile, values: list[Float32], buffer: Int32) -> None:
    """Rounds a lane's values, and writes them to a buffer."""
    lane = Uint32(cute.arch.lane_idx())
    if subtile.dtype == "float32":
        for pair in range(len(values) // 2):
            address = buffer + _pair_offset(subtile, lane, pair)
            code = "st.shared.v2.f32 [$0], {$1, $2};"
            ptx.emit(code, address, values[2 * pair], values[2 * pair + 1])
    elif subtile.dtype in FLOAT8_MAX:
        for pair, packed in enumerate(float8_pairs(values, subtile.dtype)):
            address = buffer + _pair_offset(subtile, lane, pair)
            ptx.emit("st.shared.b16 [$0], $1;", address, packed)
    else:
        write_rounded(subtile, rounded(subtile, values), buffer)


def _transposed(subtile: Subtile) -> Subtile:
    """The form of a transposed buffer, which has a line for each of the subtile's columns."""
    return Subtile(subtile.dtype, WARP_ROWS * subtile.item_bytes)


def _write_transposed(subtile: Subtile, values: list[Float32], buffer: Int32) -> None:
    """`_write`, into a transposed buffer."""
    lane, form = Uint32(cute.arch.lane_idx()), _transposed(subtile)
    if subtile.dtype == "float32":
        for index, value in enumerate(values):
            row, col = value_coord(index)
            offset = _swizzled(form, lane % 4 * 2 + col, lane // 4 + row)
            ptx.emit("st.shared.f32 [$0], $1;", buffer + offset, value)
        return
    words = rounded(subtile, values)
    # Each eight lanes give the addresses of one 8 x 8 matrix's columns.
    first = buffer + _swizzled(form, lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8)
    for square in range(cute.size(words) // 4):
        code = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {ptx.vector(1, 4)};"
        ptx.emit(code, first + square * form.bytes, *(words[4 * square + i] for i in range(4)))


def _pair_offset(subtile: Subtile, lane: Uint32, pair: int) -> Int32:
    """The offset in a buffer of a lane's values `2 * pair` and `2 * pair + 1`."""
    row, col = value_coord(2 * pair)
    return _swizzled(subtile, lane // 4 + row, col + lane % 4 * 2)


def _swizzled(subtile: Subtile, row: Uint32, col: Uint32) -> Int32:
    """An element's offset in a buffer, as TMA lays it out: free of bank conflicts."""
    span = subtile.span
    pattern = row * span // 128 % (span // 16) * 16
    return Int32(row * span + ((col * subtile.item_bytes) ^ pattern))


class _Target(NamedTuple):
    """Where a buffer goes: from (`top`, `left`) of a matrix, as far as it lies in `window`."""

    matrix: Strided
    batch: Batch
    top: Uint32
    left: Uint32
    window: Window

    def transposed(self) -> "_Target":
        matrix = Strided(self.matrix.address, self.matrix.layout.transposed())
        return _Target(matrix, self.batch, self.left, self.top, self.window.transposed())


def _copy_vectors(form: Subtile, lines: int, buffer: Int32, target: _Target) -> None:
    """Stores a buffer of so many lines as rows of a matrix. Lanes run along them."""
    (matrix, batch, top, left, window), items = target, TMA_ALIGNMENT // form.item_bytes
    lane, line_lanes = Uint32(cute.arch.lane_idx()), form.cols // items
    row, col = lane // line_lanes, lane % line_lanes * items
    first = matrix.at(batch, top + row, left + col, form.item_bytes)
    downs = range(0, lines, WARP // line_lanes)
    vectors = [ptx.load_shared_vector(buffer + _swizzled(form, row + x, col)) for x in downs]
    for down, words in zip(downs, vectors, strict=True):
        address = first + down * matrix.layout.row_stride * form.item_bytes
        ptx.store_vector_if(window.holds(top + row + down, left + col), address, words)


@cute.jit
def _copy_items(
    subtile: Constexpr[Subtile], adds: Constexpr[bool], buffer: Int32, target: _Target
) -> None:
    """Stores a buffer an element at a time. Lanes run along the matrix's smaller stride."""
    matrix, batch, top, left, window = target
    layout, cols = matrix.layout, subtile.cols
    dtype, item_bytes = DTYPES[subtile.dtype], subtile.item_bytes
    first = matrix.at(batch, top, left, item_bytes)
    lane = Uint32(cute.arch.lane_idx())
    downwards = layout.row_stride < layout.col_stride
    for sweep in cutlass.range(Uint32(WARP_ROWS * cols // WARP), unroll=4):
        index = sweep * WARP + lane
        row = select(downwards, index % WARP_ROWS, index // cols)
        col = select(downwards, index // WARP_ROWS, index % cols)
        source = cute.make_ptr(dtype, buffer + _swizzled(subtile, row, col), AddressSpace.smem)
        value = cute.make_tensor(source, 1)[0]
        address = first + (row * layout.row_stride + col * layout.col_stride) * item_bytes
        item = cute.make_ptr(dtype, address, AddressSpace.gmem)
        if window.holds(top + row, left + col):
            if cutlass.const_expr(adds):
                ptx.emit("red.global.add.f32 [$0], $1;", address, value)
            else:
                cute.make_tensor(item, 1)[0] = value
