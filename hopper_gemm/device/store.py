"""From a warp's accumulators, through the epilogue and shared memory, to the output.

Each warp stages and stores its own 16 rows, so warps never wait for one another here.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx, tma
from hopper_gemm.plan.schedule import Tile, select
from hopper_gemm.plan.spec import ITEM_BYTES, WARP, WARP_ROWS, WGMMA_ROWS, GemmSpec, Layout


class Epilogue(Protocol):
    def apply(self, values: cute.TensorSSA, arguments: Any, dtype: Any) -> cute.TensorSSA:
        """Turns a thread's fp32 sums into output values of type `dtype`."""


@dataclass(frozen=True)
class Output:
    """One warp's way out."""

    spec: Constexpr[GemmSpec]
    epilogue: Constexpr[Epilogue]
    epilogue_arguments: Any
    address: Int64
    layout: Layout
    buffers: Int32  # this warp's, in shared memory
    first_row: Int32  # this warp's, within a tile

    def corner(self, tile: Tile) -> tuple[Uint32, Uint32]:
        return tile.row * self.spec.tile_m + self.first_row, tile.col * self.spec.tile_n

    def touches(self, tile: Tile) -> Boolean:
        row, col = self.corner(tile)
        return (row < self.layout.rows) & (col < self.layout.cols)

    @cute.jit
    def store(self, tensor_map: tma.TensorMap, tile: Tile, acc: cute.Tensor) -> None:
        spec = self.spec
        row, col = self.corner(tile)
        per_slab = spec.tile_n // spec.chunk_cols
        chunks = cute.make_tensor(acc.iterator, (spec.chunk_cols // 2, per_slab * spec.slabs))
        for chunk in cutlass.range_constexpr(per_slab * spec.slabs):
            values = self.epilogue.apply(
                chunks[None, chunk].load(), self.epilogue_arguments, tma.DTYPES[spec.out_dtype]
            )
            buffer = self.buffers + chunk % spec.chunk_buffers * spec.chunk_bytes
            self._wait_for_buffer(chunk)
            self._stage(values, buffer)
            chunk_row = row + chunk // per_slab * WGMMA_ROWS
            chunk_col = col + chunk % per_slab * spec.chunk_cols
            if cutlass.const_expr(spec.tma_store):
                cute.arch.fence_proxy("async.shared", space="cta")
                cute.arch.sync_warp()
                with cute.arch.elect_one():
                    corner = (chunk_col, chunk_row, tile.inner_batch, tile.outer_batch)
                    tma.store(tensor_map, corner, buffer)
                cute.arch.cp_async_bulk_commit_group()
            else:
                cute.arch.sync_warp()
                self._store_by_thread(buffer, tile, chunk_row, chunk_col)

    def finish(self) -> None:
        """Keeps shared memory alive until TMA has read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _wait_for_buffer(self, chunk: int) -> None:
        buffers = self.spec.chunk_buffers
        if chunk == 0 or chunk >= buffers:
            cute.arch.cp_async_bulk_wait_group(buffers - 1 if chunk else 0, read=True)
            cute.arch.sync_warp()

    def _stage(self, values: cute.TensorSSA, buffer: Int32) -> None:
        registers = cute.make_rmem_tensor(values.shape, values.dtype)
        registers.store(values)
        lane = Uint32(cute.arch.lane_idx())
        if values.dtype is Float32:
            for pair in range(cute.size(registers) // 2):
                offset = self._swizzled(lane // 4 + pair % 2 * 8, pair // 2 * 8 + lane % 4 * 2)
                code = "st.shared.v2.f32 [$0], {$1, $2};"
                ptx.emit(code, buffer + offset, registers[2 * pair], registers[2 * pair + 1])
        else:
            words = cute.recast_tensor(registers, Int32)
            for square in range(cute.size(words) // 4):
                offset = self._swizzled(lane % 16, square * 16 + lane // 16 * 8)
                code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.vector(1, 4)};"
                ptx.emit(code, buffer + offset, *(words[4 * square + i] for i in range(4)))

    def _swizzled(self, row: Uint32, col: Uint32) -> Int32:
        """An element's offset in a chunk, as TMA lays it out: free of bank conflicts."""
        span = self.spec.chunk_span
        pattern = row * span // 128 % (span // 16) * 16
        return Int32(row * span + (col * ITEM_BYTES[self.spec.out_dtype] ^ pattern))

    @cute.jit
    def _store_by_thread(self, buffer: Int32, tile: Tile, top: Uint32, left: Uint32) -> None:
        """For outputs that TMA cannot address. Lanes run along the smaller stride."""
        layout, cols = self.layout, self.spec.chunk_cols
        dtype, item_bytes = tma.DTYPES[self.spec.out_dtype], ITEM_BYTES[self.spec.out_dtype]
        first = tile.inner_batch * layout.batch_strides[0] + top * layout.row_stride
        first += tile.outer_batch * layout.batch_strides[1] + left * layout.col_stride
        lane = Uint32(cute.arch.lane_idx())
        downwards = layout.row_stride < layout.col_stride
        for sweep in cutlass.range(Uint32(WARP_ROWS * cols // WARP), unroll=4):
            index = sweep * WARP + lane
            row = select(downwards, index % WARP_ROWS, index // cols)
            col = select(downwards, index // WARP_ROWS, index % cols)
            source = cute.make_ptr(dtype, buffer + self._swizzled(row, col), cute.AddressSpace.smem)
            value = cute.make_tensor(source, 1)[0]
            offset = first + row * layout.row_stride + col * layout.col_stride
            target = cute.make_ptr(
                dtype, self.address + offset * item_bytes, cute.AddressSpace.gmem
            )
            if (top + row < layout.rows) & (left + col < layout.cols):
                cute.make_tensor(target, 1)[0] = value
