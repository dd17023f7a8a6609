"""From a warp's accumulator fragments, through shared memory, to a matrix in global memory.

Each warp buffers and stores its own 16 rows, a subtile at a time, so no warp waits for another.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from hopper_gemm.device import tma
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.subtile_buffer import transposed, write, write_transposed
from hopper_gemm.device.thread_store import Target, copy_items, copy_vectors
from hopper_gemm.plan.hardware import SWIZZLE_PERIOD, TMA_ALIGNMENT, WARP_ROWS
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.layout import Gap, Window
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
    transposes: Constexpr[bool]  # a buffer's lines are columns, which threads store as vectors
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
        put = write_transposed if self.transposes else write
        for subtile, values, buffer in zip(self.subtiles, fragments, buffers, strict=True):
            put(subtile, values, buffer)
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

    def store_by_threads(
        self,
        buffers: Sequence[Int32],
        matrices: Sequence[Strided],
        corner: Sequence[int],
        window: Window,
        as_vectors: bool,
        gaps: Sequence[Gap] = (),
    ) -> None:
        """The same, for what lies in `window`. `as_vectors` needs lines of whole 16 bytes."""
        left, top, inner, outer = corner
        cute.arch.sync_warp()
        for subtile, matrix, buffer in zip(self.subtiles, matrices, buffers, strict=True):
            target = Target(matrix, (inner, outer), top, left, window, gaps)
            if not as_vectors:
                copy_items(subtile, self.adds, buffer, target)
            elif self.transposes:
                copy_vectors(transposed(subtile), subtile.cols, buffer, target.transposed())
            else:
                copy_vectors(subtile, WARP_ROWS, buffer, target)
