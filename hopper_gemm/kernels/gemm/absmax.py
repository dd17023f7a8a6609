"""How the two CTAs that finish a 256x256 block agree on its absmax.

Each of their 16 consumer warps sends its own to both CTAs' shared memory, and waits for all 16.
Two sets of slots take turns. A warp can send for the block after next only once every warp has sent
for the next, and so has read this one's.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.gemm.spec import BLOCK_WARPS, EXCHANGE_BYTES
from hopper_gemm.plan.hardware import BARRIER_BYTES, WARP, WARPGROUP

_SET_BYTES = EXCHANGE_BYTES // 2  # a barrier, then a slot for each warp
_SEND = """{
    .reg .b32 slot, barrier;
    mapa.shared::cluster.u32 slot, $0, $2;
    mapa.shared::cluster.u32 barrier, $1, $2;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], $3, [barrier];
}"""


@dataclass(frozen=True)
class Exchange:
    address: Int32

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator) -> "Exchange":
        """Call this before the pipeline starts, which publishes the barriers."""
        exchange = Exchange(Int32(smem.allocate(EXCHANGE_BYTES, BARRIER_BYTES).toint()))
        exchange._start()
        return exchange

    @cute.jit
    def agree(self, own: Float32, item: Uint32) -> Float32:
        """The largest of every lane's `own`. `item` counts this CTA's tiles."""
        own = _largest_of_warp(own)
        thread = Uint32(cute.arch.thread_idx()[0]) - WARPGROUP
        lane, rank = thread % WARP, Uint32(cute.arch.block_idx_in_cluster())
        barrier = self._barrier(item % 2)
        slots = Int32(barrier.toint()) + BARRIER_BYTES
        if thread == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * BLOCK_WARPS)
        if lane < 2:  # ranks run down a cluster's columns, so the two differ in their lowest bit
            slot = slots + Int32(rank % 2 * (BLOCK_WARPS // 2) + thread // WARP) * 4
            ptx.emit(_SEND, slot, Int32(barrier.toint()), rank ^ lane, own)
        cute.arch.mbarrier_wait(barrier, item // 2 % 2)
        pointer = cute.make_ptr(Float32, slots, AddressSpace.smem)
        received = cute.make_tensor(pointer, BLOCK_WARPS)[Int32(lane % BLOCK_WARPS)]
        return _largest_of_warp(received)

    @cute.jit
    def _start(self) -> None:
        if cute.arch.thread_idx()[0] == 0:
            for turn in cutlass.range_constexpr(2):
                cute.arch.mbarrier_init(self._barrier(turn), 1)

    def _barrier(self, turn: Uint32) -> cute.Pointer:
        address = self.address + Int32(turn * _SET_BYTES)
        return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=BARRIER_BYTES)


def _largest_of_warp(value: Float32) -> Float32:
    """An absmax is never negative, so its bits compare as integers do."""
    return Int32(cute.arch.warp_redux_sync(value.bitcast(Int32), "max")).bitcast(Float32)
