"""From a warp's accumulators, through the epilogue and shared memory, to the outputs.

Each warp stages and stores its own 16 rows, so warps never wait for one another here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from hopper_gemm.device import elementwise, ptx, tma
from hopper_gemm.device.chunk import Chunk, Strided, Words, unpack
from hopper_gemm.plan.schedule import Tile, select
from hopper_gemm.plan.spec import ITEM_BYTES, WARP, WARP_ROWS, WGMMA_ROWS, GemmSpec


class EpilogueArguments(NamedTuple):
    inputs: Sequence[Strided]
    scalars: Sequence[Float32]
    matrices: Sequence[Strided]  # the result, then any other outputs of its shape
    partials: Sequence[Strided]  # of each reduction


@dataclass(frozen=True)
class Output:
    """One warp's way out."""

    spec: Constexpr[GemmSpec]
    arguments: EpilogueArguments
    buffers: Int32  # this warp's, in shared memory
    first_row: Int32  # this warp's, within a tile

    def touches(self, tile: Tile) -> Boolean:
        first, bounds = self._chunk(tile, 0), self.arguments.matrices[0].layout
        return (first.top < bounds.rows) & (first.left < bounds.cols)

    def prefetch(self, tile: Tile, matrices: bool) -> None:
        """Asks for this warp's part of the inputs that are matrices, or of the others.

        A chunk waits for its loads, and with DRAM's latency those waits outlast a mainloop.
        """
        spec = self.spec
        for form, source in zip(spec.epilogue.inputs, self.arguments.inputs, strict=True):
            if (form.by_row and form.by_col) == matrices:
                for slab in range(spec.slabs):
                    first = self._chunk(tile, slab * spec.chunks // spec.slabs)
                    first.prefetch(form, source, spec.out_cols, "L2" if matrices else "L1")

    def store(self, maps: Sequence[tma.TensorMap], tile: Tile, acc: cute.Tensor) -> None:
        spec, program = self.spec, self.spec.epilogue.program
        self.prefetch(tile, matrices=True)
        chunks = [self._chunk(tile, index) for index in range(spec.chunks)]
        requested: dict[int, list[Words]] = {}
        for index, chunk in enumerate(chunks):
            # Loads run a chunk ahead, once the accumulators leave registers for them.
            has_room = spec.accumulator_registers - index * len(chunk.places) <= 144
            for ahead in range(len(requested), min(index + 1 + has_room, spec.chunks)):
                pairs = zip(spec.epilogue.inputs, self.arguments.inputs, strict=True)
                requested[ahead] = [chunks[ahead].request(*pair) for pair in pairs]
            values = self._evaluate(acc, index, chunk, requested[index])
            self._send(maps, index, chunk, [values[node] for node in program.matrices])
            for (node, kind), partials in zip(
                program.reductions, self.arguments.partials, strict=True
            ):
                by_row = kind.startswith("row") != spec.epilogue.is_transposed
                chunk.reduce(kind, values[node], by_row, partials)

    def finish(self) -> None:
        """Keeps shared memory alive until TMA has read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _chunk(self, tile: Tile, index: int) -> Chunk:
        spec = self.spec
        slab, across = divmod(index, spec.chunks // spec.slabs)
        top = tile.row * spec.tile_m + self.first_row + slab * WGMMA_ROWS
        left = tile.col * spec.out_cols + across * spec.chunk_cols
        return Chunk(tile, top, left, spec.chunk_cols, self.arguments.matrices[0].layout)

    def _evaluate(
        self, acc: cute.Tensor, index: int, chunk: Chunk, words: list[Words]
    ) -> list[list[Float32]]:
        """The values of each of the program's nodes."""
        spec, forms = self.spec, self.spec.epilogue.inputs
        slab, across = divmod(index, spec.chunks // spec.slabs)
        elements = []
        for value, place in enumerate(chunk.places, start=across * len(chunk.places)):
            leaves = {
                # A gated tile has its gates in its left half, so a lane holds both of each pair.
                "product": [
                    acc[value + part * spec.out_cols // 2, slab] for part in range(spec.b.parts)
                ],
                "input": [unpack(*pair, place) for pair in zip(forms, words, strict=True)],
                "scalar": self.arguments.scalars,
            }
            elements.append(elementwise.evaluate(spec.epilogue.program.nodes, leaves))
        return [list(values) for values in zip(*elements, strict=True)]

    def _send(
        self, maps: Sequence[tma.TensorMap], index: int, chunk: Chunk, matrices: list[list[Float32]]
    ) -> None:
        spec = self.spec
        if index == 0 or index >= spec.chunk_buffers:
            cute.arch.cp_async_bulk_wait_group(spec.chunk_buffers - 1 if index else 0, read=True)
            cute.arch.sync_warp()
        first = index % spec.chunk_buffers * len(matrices)
        buffers = [self.buffers + (first + n) * spec.chunk_bytes for n in range(len(matrices))]
        for values, buffer in zip(matrices, buffers, strict=True):
            _stage(spec, values, buffer)
        if spec.tma_store:
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            corner = (chunk.left, chunk.top, chunk.tile.inner_batch, chunk.tile.outer_batch)
            with cute.arch.elect_one():
                for tensor_map, buffer in zip(maps, buffers, strict=True):
                    tma.store(tensor_map, corner, buffer)
            cute.arch.cp_async_bulk_commit_group()
        else:
            cute.arch.sync_warp()
            for matrix, buffer in zip(self.arguments.matrices, buffers, strict=True):
                _store_by_thread(spec, buffer, matrix, chunk.tile, chunk.top, chunk.left)


def _stage(spec: GemmSpec, values: list[Float32], buffer: Int32) -> None:
    """Rounds a lane's values, and writes them to shared memory."""
    lane = Uint32(cute.arch.lane_idx())
    if spec.out_dtype == "float32":
        for pair in range(len(values) // 2):
            offset = _swizzled(spec, lane // 4 + pair % 2 * 8, pair // 2 * 8 + lane % 4 * 2)
            ptx.emit("st.shared.v2.f32 [$0], {$1, $2};", buffer + offset, *values[2 * pair :][:2])
        return
    wide = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        wide[index] = value
    narrow = cute.make_rmem_tensor(len(values), tma.DTYPES[spec.out_dtype])
    narrow.store(wide.load().to(narrow.element_type))
    words = cute.recast_tensor(narrow, Int32)
    for square in range(len(values) // 8):
        offset = _swizzled(spec, lane % 16, square * 16 + lane // 16 * 8)
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.vector(1, 4)};"
        ptx.emit(code, buffer + offset, *(words[4 * square + i] for i in range(4)))


def _swizzled(spec: GemmSpec, row: Uint32, col: Uint32) -> Int32:
    """An element's offset in a chunk, as TMA lays it out: free of bank conflicts."""
    span = spec.chunk_span
    pattern = row * span // 128 % (span // 16) * 16
    return Int32(row * span + (col * ITEM_BYTES[spec.out_dtype] ^ pattern))


@cute.jit
def _store_by_thread(
    spec: Constexpr[GemmSpec], buffer: Int32, matrix: Strided, tile: Tile, top: Uint32, left: Uint32
) -> None:
    """For outputs that TMA cannot address. Lanes run along the smaller stride."""
    layout, cols = matrix.layout, spec.chunk_cols
    dtype, item_bytes = tma.DTYPES[spec.out_dtype], ITEM_BYTES[spec.out_dtype]
    first = matrix.at(tile, top, left, item_bytes)
    lane = Uint32(cute.arch.lane_idx())
    downwards = layout.row_stride < layout.col_stride
    for sweep in cutlass.range(Uint32(WARP_ROWS * cols // WARP), unroll=4):
        index = sweep * WARP + lane
        row = select(downwards, index % WARP_ROWS, index // cols)
        col = select(downwards, index // WARP_ROWS, index % cols)
        source = cute.make_ptr(dtype, buffer + _swizzled(spec, row, col), cute.AddressSpace.smem)
        value = cute.make_tensor(source, 1)[0]
        address = first + (row * layout.row_stride + col * layout.col_stride) * item_bytes
        target = cute.make_ptr(dtype, address, cute.AddressSpace.gmem)
        if (top + row < layout.rows) & (left + col < layout.cols):
            cute.make_tensor(target, 1)[0] = value
