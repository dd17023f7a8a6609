"""A finished tile that waits in registers, rounded, while the next one is multiplied.

Storing it at once would idle the tensor cores until TMA had read half of it. Instead each of the
next K steps sends one chunk on its way. Registers cannot be indexed at run time, so the chunks form
a queue that moves up.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from hopper_gemm.device import tile_store as buffer
from hopper_gemm.kernels.gemm.fragment import Chunk
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP


@dataclass(frozen=True)
class Backlog:
    """One warp's chunks, side by side in one slab. Tensors can change within traced loops."""

    spec: Constexpr[GemmSpec]
    tensor_map: Int64
    buffers: Int32
    words: cute.Tensor  # a column for each chunk
    corner: cute.Tensor  # of the chunk at the head
    count: cute.Tensor  # of the chunks that still wait

    @staticmethod
    def allocate(spec: GemmSpec, tensor_map: Int64, buffers: Int32) -> "Backlog":
        words = cute.make_rmem_tensor((spec.chunk_bytes // WARP // 4, spec.chunks), Int32)
        corner, count = cute.make_rmem_tensor(4, Int32), cute.make_rmem_tensor(1, Int32)
        backlog = Backlog(spec, tensor_map, buffers, words, corner, count)
        backlog.clear()
        return backlog

    def clear(self) -> None:
        """Overwriting the words tells the compiler that their registers were free until now."""
        for registers in (self.words, self.corner, self.count):
            registers.fill(0)

    def put(self, index: int, chunk: Chunk, values: list[Float32]) -> None:
        """Takes a tile's chunks in order, once the last tile's have all been sent."""
        self.words[None, index].store(buffer.rounded(self.spec, values).load())
        self.count[0] = index + 1
        if index == 0:
            for axis, place in enumerate(chunk.corner):
                self.corner[axis] = Int32(place)

    @cute.jit
    def advance(self) -> None:
        if self.count[0] > 0:
            self._send_head()

    @cute.jit
    def flush(self) -> None:
        while self.count[0] > 0:
            self._send_head()

    def _send_head(self) -> None:
        spec = self.spec
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        buffer.write_words(spec, self.words[None, 0], self.buffers)
        buffer.store_by_tma(
            spec, [self.tensor_map], [self.corner[i] for i in range(4)], [self.buffers]
        )
        for index in range(1, spec.chunks):
            self.words[None, index - 1].store(self.words[None, index].load())
        self.corner[0] += spec.chunk_cols
        self.count[0] -= 1
