"""The quantize kernel's absmax of each block, gathered in shared memory.

They are never negative, so their bits compare as integers do. In a cluster each is sent to every
CTA and counted by a barrier there: the cluster's own barrier would need a fence of the whole GPU.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.float8.quantize import THREADS

_SEND = """{
    .reg .b32 slot, barrier;
    mapa.shared::cluster.u32 slot, $0, $2;
    mapa.shared::cluster.u32 barrier, $1, $2;
    red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.u32
        [slot], $3, [barrier];
}"""


@dataclass(frozen=True)
class Maxima:
    is_clustered: Constexpr[bool]
    ctas: Uint32
    slots: cute.Tensor  # a column for each of at most two shapes of block
    barrier: cute.Pointer

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, is_clustered: bool, ctas: Uint32) -> "Maxima":
        slots = smem.allocate_tensor(Float32, cute.make_layout((THREADS, 2)))
        return Maxima(is_clustered, ctas, slots, smem.allocate_array(Int64, 1))

    @cute.jit
    def start(self, offers: Constexpr[int]) -> None:
        """`offers` is how many values each CTA will offer."""
        thread = cute.arch.thread_idx()[0]
        self.slots[thread, None].fill(0.0)
        if self.is_clustered and thread == 0:
            cute.arch.mbarrier_init(self.barrier, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, 4 * offers * self.ctas)
        if cutlass.const_expr(self.is_clustered):
            cute.arch.mbarrier_init_fence()
            ptx.emit("fence.release.sync_restrict::shared::cta.cluster;")
            cute.arch.cluster_arrive_relaxed()

    def wait_for_start(self) -> None:
        (cute.arch.cluster_wait if self.is_clustered else cute.arch.sync_threads)()

    @cute.jit
    def offer(self, column: Constexpr[int], slot: Int32, value: Float32, rank: Uint32) -> None:
        """Some lanes hold the same `value`, and the r-th of them tells the cluster's r-th CTA."""
        address = Int32((self.slots.iterator + column * THREADS + slot).toint())
        if rank < self.ctas:
            if cutlass.const_expr(self.is_clustered):
                ptx.emit(_SEND, address, Int32(self.barrier.toint()), rank, value.bitcast(Uint32))
            else:
                ptx.emit("red.shared.max.u32 [$0], $1;", address, value.bitcast(Uint32))

    def wait_for_offers(self) -> None:
        if self.is_clustered:
            cute.arch.mbarrier_wait(self.barrier, 0)
        else:
            cute.arch.sync_threads()
