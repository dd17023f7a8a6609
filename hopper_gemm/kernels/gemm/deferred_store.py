"""The deferred store: a finished tile waits in registers, rounded, while the next is multiplied.

Storing it at once would idle the tensor cores until TMA had read half of it. Instead each of the
next K steps sends one subtile on its way. Registers cannot be indexed at run time, so the subtiles
form a queue that moves up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from hopper_gemm.device.subtile_buffer import rounded, write_rounded
from hopper_gemm.device.tile_store import TileStore
from hopper_gemm.plan.hardware import WARP


@dataclass(frozen=True)
class DeferredStore:
    """One warp's subtiles, side by side in one slab. Tensors can change within traced loops."""

    store: TileStore
    tensor_map: Int64
    words: cute.Tensor  # a column for each subtile
    corner: cute.Tensor  # of the subtile at the head
    count: cute.Tensor  # of the subtiles that still wait

    @staticmethod
    def allocate(store: TileStore, tensor_map: Int64, subtiles: int) -> "DeferredStore":
        """An empty queue, with room for so many subtiles of 16-bit values."""
        words = cute.make_rmem_tensor((store.subtile.bytes // WARP // 4, subtiles), Int32)
        corner, count = cute.make_rmem_tensor(4, Int32), cute.make_rmem_tensor(1, Int32)
        deferred = DeferredStore(store, tensor_map, words, corner, count)
        deferred.clear()
        return deferred

    def clear(self) -> None:
        """Empties the queue. Overwriting the words tells the compiler that they were free."""
        for registers in (self.words, self.corner, self.count):
            registers.fill(0)

    def put(self, index: int, corner: Sequence[int], values: list[Float32]) -> None:
        """Takes a tile's subtiles in order, once the last tile's have all been sent."""
        self.words[None, index].store(rounded(self.store.subtile, values).load())
        self.count[0] = index + 1
        if index == 0:
            for axis, place in enumerate(corner):
                self.corner[axis] = Int32(place)

    @cute.jit
    def advance(self) -> None:
        """Stores one subtile, if any waits."""
        if self.count[0] > 0:
            self._send_head()

    @cute.jit
    def flush(self) -> None:
        """Stores all that wait."""
        while self.count[0] > 0:
            self._send_head()

    def _send_head(self) -> None:
        """Stores the first subtile, and moves the others up."""
        store, buffer = self.store, self.store.address
        store.wait_for_buffers()
        write_rounded(store.subtile, self.words[None, 0], buffer)
        store.store_by_tma([buffer], [self.tensor_map], [self.corner[i] for i in range(4)])
        for index in range(1, self.words.shape[1]):
            self.words[None, index - 1].store(self.words[None, index].load())
        self.corner[0] += store.subtile.cols
        self.count[0] -= 1
