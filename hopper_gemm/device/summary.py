"""What a softmax needs to know about a row, and how the threads of a cluster add that up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import OPERATIONS, across_lanes
from hopper_gemm.plan.softmax import MAX_CTAS, MAX_WARPS
from hopper_gemm.plan.spec import WARP

_LOWEST = -3.4028234e38  # a maximum of -inf would make NaN of its own exponential
_SLOT_BYTES = 16
_SEND = """{
    .reg .b32 slot, barrier;
    mapa.shared::cluster.u32 slot, $0, $2;
    mapa.shared::cluster.u32 barrier, $1, $2;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32
        [slot], {$3, $4, $5, $6}, [barrier];
}"""

exp, larger = OPERATIONS["exp"], OPERATIONS["max"]


class Summary(NamedTuple):
    """Of some of a row's logits. The first two leave the target's out."""

    maximum: Float32
    sum: Float32  # of exp(logit - maximum)
    total: Float32  # of the logits, weighted
    target: Float32  # its logit, or -inf

    @staticmethod
    def empty() -> "Summary":
        return Summary(*map(Float32, (_LOWEST, 0, 0, -math.inf)))

    def reaching(self, maximum: Float32) -> "Summary":
        """The same, under a maximum that is at least this one."""
        maximum = larger(self.maximum, maximum)
        return self._replace(maximum=maximum, sum=self.sum * exp(self.maximum - maximum))

    def merged(self, other: "Summary") -> "Summary":
        own = self.reaching(other.maximum)
        return Summary(
            own.maximum,
            own.sum + other.reaching(own.maximum).sum,
            own.total + other.total,
            larger(own.target, other.target),
        )

    def of_warp(self) -> "Summary":
        own = self.reaching(across_lanes(larger, self.maximum))
        powers, total = (across_lanes(OPERATIONS["add"], value) for value in (own.sum, own.total))
        return Summary(own.maximum, powers, total, across_lanes(larger, own.target))


@dataclass(frozen=True)
class Board:
    """Each warp of a cluster posts its summary in every CTA, and then reads them all, in order."""

    is_clustered: Constexpr[bool]
    ctas: Uint32
    warps: Uint32  # in all
    slots: cute.Tensor
    barrier: cute.Pointer

    @staticmethod
    def allocate(is_clustered: bool, ctas: Uint32, warps: Uint32) -> "Board":
        smem = cutlass.memory.SmemAllocator()
        layout = cute.make_layout((len(Summary._fields), MAX_CTAS * MAX_WARPS))
        slots = smem.allocate_tensor(Float32, layout, _SLOT_BYTES)
        board = Board(is_clustered, ctas, ctas * warps, slots, smem.allocate_array(Int64, 1))
        if is_clustered:
            board._start()
        return board

    @cute.jit
    def agree(self, own: Summary, warp: Uint32) -> Summary:
        own, lane = own.of_warp(), Uint32(cute.arch.lane_idx())
        slot = Int32(self.slots.iterator.toint()) + Int32(warp) * _SLOT_BYTES
        if cutlass.const_expr(self.is_clustered):
            cute.arch.cluster_wait()
            if lane < self.ctas:
                ptx.emit(_SEND, slot, Int32(self.barrier.toint()), lane, *own)
            cute.arch.mbarrier_wait(self.barrier, 0)
        else:
            if lane == 0:
                ptx.emit(f"st.shared.v4.f32 [$0], {ptx.vector(1, 4)};", slot, *own)
            cute.arch.sync_threads()
        whole = Summary.empty()
        for index in cutlass.range(Int32(lane), Int32(self.warps), WARP, unroll=1):
            whole = whole.merged(self._read(index))
        return whole.of_warp()

    def _read(self, index: Int32) -> Summary:
        return Summary(*(self.slots[field, index] for field in range(len(Summary._fields))))

    @cute.jit
    def _start(self) -> None:
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(self.barrier, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, _SLOT_BYTES * self.warps)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
