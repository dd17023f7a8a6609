"""What a softmax needs to know about a row, and how the threads of a cluster add that up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import OPERATIONS, across_lanes, either
from hopper_gemm.plan.classifier.softmax import MAX_CTAS, MAX_WARPS
from hopper_gemm.plan.hardware import WARP

_LOWEST = -3.4028234e38  # a maximum of -inf would make NaN of its own exponential
_VECTOR_BYTES = 16
_SEND = """{
    .reg .b32 slot, barrier;
    mapa.shared::cluster.u32 slot, $0, $2;
    mapa.shared::cluster.u32 barrier, $1, $2;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32
        [slot], {$3, $4, $5, $6}, [barrier];
}"""

exp, larger = OPERATIONS["exp"], OPERATIONS["max"]


class Total(NamedTuple):
    """For label smoothing: a weighted sum of some logits."""

    below: Float32  # the sum of weight * (logit - maximum), which a common offset cannot spoil
    weight: Float32

    def lowered(self, drop: Float32) -> "Total":
        """The same, under a maximum that is higher by `-drop`, which may be infinite."""
        return Total(self.below + either(self.weight == 0, 0, self.weight * drop), self.weight)

    def plus(self, other: "Total") -> "Total":
        return Total(self.below + other.below, self.weight + other.weight)


class Summary(NamedTuple):
    """Of some of a row's logits. All but `target` leave the target's out."""

    maximum: Float32
    sum: Float32  # of exp(logit - maximum)
    target: Float32  # its logit, or -inf
    total: Total | None

    @staticmethod
    def empty(has_total: bool) -> "Summary":
        total = Total(Float32(0), Float32(0)) if has_total else None
        return Summary(Float32(_LOWEST), Float32(0), Float32(-math.inf), total)

    def reaching(self, maximum: Float32) -> "Summary":
        """The same, under a maximum that is at least this one."""
        maximum = larger(self.maximum, maximum)
        drop = self.maximum - maximum
        total = self.total and self.total.lowered(drop)
        return Summary(maximum, self.sum * exp(drop), self.target, total)

    def merged(self, other: "Summary") -> "Summary":
        own = self.reaching(other.maximum)
        other = other.reaching(own.maximum)
        total = own.total and other.total and own.total.plus(other.total)
        return Summary(own.maximum, own.sum + other.sum, larger(own.target, other.target), total)

    def of_warp(self) -> "Summary":
        own = self.reaching(across_lanes(larger, self.maximum))
        total = own.total and Total._make(map(_sum_of_warp, own.total))
        return Summary(own.maximum, _sum_of_warp(own.sum), across_lanes(larger, own.target), total)

    def vectors(self) -> list[list[Float32]]:
        """Its fields, in stores of four floats."""
        zero = Float32(0)
        first = [self.maximum, self.sum, self.target, zero]
        return [first, [*self.total, zero, zero]] if self.total else [first]


def _sum_of_warp(value: Float32) -> Float32:
    return across_lanes(OPERATIONS["add"], value)


@dataclass(frozen=True)
class Board:
    """Each warp of a cluster posts its summary in every CTA, and then reads them all, in order."""

    is_clustered: Constexpr[bool]
    has_total: Constexpr[bool]
    ctas: Uint32
    warps: Uint32  # in all
    slots: cute.Tensor
    barrier: cute.Pointer

    @staticmethod
    def allocate(is_clustered: bool, has_total: bool, ctas: Uint32, warps: Uint32) -> "Board":
        smem = cutlass.memory.SmemAllocator()
        layout = cute.make_layout((8 if has_total else 4, MAX_CTAS * MAX_WARPS))
        slots = smem.allocate_tensor(Float32, layout, _VECTOR_BYTES)
        barrier = smem.allocate_array(Int64, 1)
        board = Board(is_clustered, has_total, ctas, ctas * warps, slots, barrier)
        if is_clustered:
            board._start()
        return board

    @cute.jit
    def agree(self, own: Summary, warp: Uint32) -> Summary:
        own, lane = own.of_warp(), Uint32(cute.arch.lane_idx())
        slot = Int32(self.slots.iterator.toint()) + Int32(warp) * self._slot_bytes()
        if cutlass.const_expr(self.is_clustered):
            cute.arch.cluster_wait()
            if lane < self.ctas:
                self._post(own, slot, lane)
            cute.arch.mbarrier_wait(self.barrier, 0)
        else:
            if lane == 0:
                self._post(own, slot, lane)
            cute.arch.sync_threads()
        whole = Summary.empty(self.has_total)
        for index in cutlass.range(Int32(lane), Int32(self.warps), WARP, unroll=1):
            whole = whole.merged(self._read(index))
        return whole.of_warp()

    def _slot_bytes(self) -> int:
        return _VECTOR_BYTES * (2 if self.has_total else 1)

    def _post(self, own: Summary, slot: Int32, rank: Uint32) -> None:
        for index, vector in enumerate(own.vectors()):
            address = slot + index * _VECTOR_BYTES
            if self.is_clustered:
                ptx.emit(_SEND, address, Int32(self.barrier.toint()), rank, *vector)
            else:
                ptx.emit(f"st.shared.v4.f32 [$0], {ptx.vector(1, 4)};", address, *vector)

    def _read(self, index: Int32) -> Summary:
        slot = self.slots[None, index]
        total = Total(slot[4], slot[5]) if self.has_total else None
        return Summary(slot[0], slot[1], slot[2], total)

    @cute.jit
    def _start(self) -> None:
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(self.barrier, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, self._slot_bytes() * self.warps)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
