"""How the two CTAs that finish a 256x256 block agree on its absmax.

Each of their 16 consumer warps sends its own to both CTAs, and waits for all 16. Two exchanges
alternate. A warp can send for the block after next only once every warp has sent for the next, and
so has read this one's.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64, Uint32

from hopper_gemm.device.exchange import Exchange
from hopper_gemm.plan.gemm.spec import BLOCK_WARPS, EXCHANGE_BYTES
from hopper_gemm.plan.hardware import BARRIER_BYTES, WARP, WARPGROUP


@dataclass(frozen=True)
class BlockAbsmax:
    """The two exchanges in shared memory. Each is a barrier, and then a slot for each warp."""

    address: Int32

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator) -> "BlockAbsmax":
        """Sets them up. `cluster.publish_barriers` must follow."""
        absmax = BlockAbsmax(Int32(smem.allocate(EXCHANGE_BYTES, BARRIER_BYTES).toint()))
        absmax._init()
        return absmax

    @cute.jit
    def reduce(self, own: Float32, work_index: Uint32) -> Float32:
        """The largest of every lane's `own`, for this CTA's work tile of that index."""
        own = _largest_of_warp(own)
        thread = Uint32(cute.arch.thread_idx()[0]) - WARPGROUP
        lane, rank = thread % WARP, Uint32(cute.arch.block_idx_in_cluster())
        exchange = self._exchange(work_index % 2)
        if thread == 0:
            exchange.expect(BLOCK_WARPS)
        if lane < 2:  # ranks run down a cluster's columns, so the two differ in their lowest bit
            slot = Int32(rank % 2 * (BLOCK_WARPS // 2) + thread // WARP)
            exchange.send(exchange.address(slot), [own], rank ^ lane)
        exchange.wait(phase=work_index // 2 % 2)
        return _largest_of_warp(exchange.received(BLOCK_WARPS)[Int32(lane % BLOCK_WARPS)])

    @cute.jit
    def _init(self) -> None:
        """Has one thread set both barriers up."""
        if cute.arch.thread_idx()[0] == 0:
            for parity in cutlass.range_constexpr(2):
                self._exchange(parity).init()

    def _exchange(self, parity: Uint32) -> Exchange:
        """The exchange of the even work tiles, or of the odd ones."""
        address = self.address + Int32(parity * (EXCHANGE_BYTES // 2))
        barrier = cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=BARRIER_BYTES)
        first_slot = Int32(barrier.toint()) + BARRIER_BYTES
        return Exchange(is_clustered=True, keeps_max=False, first_slot=first_slot, barrier=barrier)


def _largest_of_warp(value: Float32) -> Float32:
    """The warp's largest absmax. None is negative, so their bits compare as integers do."""
    return Int32(cute.arch.warp_redux_sync(value.bitcast(Int32), "max")).bitcast(Float32)
