"""The barriers of a ring of shared-memory stages, between a producer and its consumers.

A stage has two. `full` completes when all its bytes have landed, whichever CTA sent them. `empty`
completes when every CTA that this one multicasts to has finished reading the stage.

A role's pipeline `state` is one integer, the number of stages that it has been through. Its stage
is `state % stages`, and its phase is the parity of the quotient, so skipping ahead is an addition.
The DSL's own pipelines fix the cluster's shape when they are compiled; here it is an argument.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.cluster import Peers
from hopper_gemm.plan.hardware import WARP, WARPGROUP
from hopper_gemm.plan.integers import Divisor


@dataclass(frozen=True)
class Ring:
    """Says when a stage may be filled and when it may be read. A `Loader` holds the data."""

    stages: Constexpr[int]
    reader_threads: Constexpr[int]  # a *reader*, a warp or a warpgroup, releases a stage as one
    barriers: cute.Pointer  # each stage's `full`, then each stage's `empty`
    groups: Sequence[Peers]  # of each loader: who fills this CTA's stages, and whose it fills
    in_use: Divisor | None = None  # of the stages, where only the launch knows how many

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        stages: int,
        groups: Sequence[Peers],
        by_warp: bool = False,
        in_use: Divisor | None = None,
    ) -> "Ring":
        """A new ring. `by_warp` is for warps that still read a stage after its WGMMAs."""
        barriers = smem.allocate_array(Int64, 2 * stages)
        return Ring(stages, WARP if by_warp else WARPGROUP, barriers, groups, in_use)

    @cute.jit
    def init(self, consumers: Constexpr[int]) -> None:
        """Sets the barriers up, for so many warpgroups of each CTA to read each stage.

        `cluster.publish_barriers` must follow.
        """
        peers = Peers.union(self.groups)
        readers = consumers * WARPGROUP // self.reader_threads
        if cute.arch.thread_idx()[0] == 0:
            for stage in cutlass.range_constexpr(self.stages):
                cute.arch.mbarrier_init(self._full(stage), 1)
                cute.arch.mbarrier_init(self._empty(stage), peers.size * readers)

    def stage(self, state: Uint32) -> Int32:
        """The index of this state's stage."""
        return Int32(self._lap_and_stage(state)[1])

    def wait_empty(self, state: Uint32) -> None:
        """Producer: waits until the stage may be filled."""
        # A new barrier counts as having completed phase 1, so the first lap does not wait.
        cute.arch.mbarrier_wait(self._empty(self.stage(state)), self._phase(state) ^ 1)

    def full_barrier(self, state: Uint32) -> cute.Pointer:
        """Producer: the barrier that the stage's loads complete. One thread tells it their size."""
        return self._full(self.stage(state))

    @cute.jit
    def drain(self, state: Uint32) -> None:
        """Producer: keeps the CTA alive until no peer will signal its barriers again."""
        for stage in cutlass.range(self._length, unroll=1):
            self.wait_empty(state + stage)

    def wait_full(self, state: Uint32, condition: Boolean | None = None) -> None:
        """Consumer: waits until the stage has landed, unless `condition` is false."""
        full, phase = self.full_barrier(state), self._phase(state)
        if condition is None:
            cute.arch.mbarrier_wait(full, phase)
        else:
            ptx.wait_if(condition, Int32(full.toint()), phase)

    @cute.jit
    def release(self, state: Uint32, condition: Boolean) -> None:
        """Consumer: frees the stage, if `condition`. A reader's thread r tells cluster rank r."""
        rank = Uint32(cute.arch.thread_idx()[0]) % self.reader_threads
        is_peer = ((Peers.union(self.groups).mask >> min(rank, WARP - 1)) & 1) == 1
        if condition & is_peer:
            cute.arch.mbarrier_arrive(self._empty(self.stage(state)), rank)

    def _phase(self, state: Uint32) -> Uint32:
        return self._lap_and_stage(state)[0] % 2

    def _lap_and_stage(self, state: Uint32) -> tuple[Uint32, Uint32]:
        if self.in_use is None:
            return state // self.stages, state % self.stages
        return self.in_use.divmod(Uint32(state))

    @property
    def _length(self) -> Uint32:
        return self.stages if self.in_use is None else self.in_use.value

    def _full(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(stage)

    def _empty(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(self.stages + stage)
