"""The barriers of a ring of shared-memory stages, between a producer and its consumers.

A stage has two. `full` completes when all its bytes have landed, whichever CTA sent them. `empty`
completes when every CTA that this one multicasts to has finished reading the stage.

A role counts the stages that it has been through, so skipping ahead is an addition. `at` divides
that count into a `State`. Within a loop, `after` is quicker, and the tensor cores may be waiting.
The DSL's own pipelines fix the cluster's shape when they are compiled; here it is an argument.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.cluster import Peers
from hopper_gemm.device.elementwise import either
from hopper_gemm.plan.hardware import BARRIER_BYTES, WARP, WARPGROUP
from hopper_gemm.plan.integers import Divisor


class State(NamedTuple):
    """A role's pipeline state."""

    stage: Int32
    phase: Int32  # the parity of its lap


class Reader(NamedTuple):
    """One thread of a warp or a warpgroup that releases a stage as one."""

    peers_empty: Int32  # the first `empty` of the peer that this thread tells, or 0

    def barrier(self, stage: Int32) -> Int32:
        return self.peers_empty + stage * BARRIER_BYTES

    def release(self, stage: Int32, condition: Boolean) -> None:
        """Frees the stage in every peer, if `condition`. A branch would take longer."""
        code = """{
            .reg .pred tells;
            setp.ne.b32 tells, $0, 0;
            setp.ne.and.b32 tells, $1, 0, tells;
            @tells mbarrier.arrive.shared::cluster.b64 _, [$2];
        }"""
        ptx.emit(code, self.peers_empty, Int32(condition), self.barrier(stage))


@dataclass(frozen=True)
class Ring:
    """Says when a stage may be filled and when it may be read. A `Loader` holds the data."""

    stages: Constexpr[int]
    reader_threads: Constexpr[int]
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
    def init(
        self,
        consumers: Constexpr[int],
        copiers: Constexpr[int] = 0,
        further_readers: Constexpr[int] = 0,
    ) -> None:
        """Sets the barriers up, for so many warpgroups of each CTA to read each stage.

        `copiers` are threads that fill it beside TMA. `cluster.publish_barriers` must follow.
        """
        peers = Peers.union(self.groups)
        readers = consumers * WARPGROUP // self.reader_threads + further_readers
        if cute.arch.thread_idx()[0] == 0:
            for stage in cutlass.range_constexpr(self.stages):
                cute.arch.mbarrier_init(self._full(stage), 1 + copiers)
                cute.arch.mbarrier_init(self._empty(stage), peers.size * readers)

    def at(self, count: Uint32) -> State:
        """The state of a role that has been through so many stages."""
        if self.in_use is None:
            lap, stage = count // self.stages, count % self.stages
        else:
            lap, stage = self.in_use.divmod(Uint32(count))
        return State(Int32(stage), Int32(lap % 2))

    def after(self, state: State) -> State:
        """The next state."""
        wraps = state.stage + 1 == Int32(self._length)
        return State(either(wraps, Int32(0), state.stage + 1), state.phase ^ Int32(wraps))

    def wait_empty(self, state: State) -> None:
        """Producer: waits until the stage may be filled."""
        # A new barrier counts as having completed phase 1, so the first lap does not wait.
        cute.arch.mbarrier_wait(self._empty(state.stage), state.phase ^ 1)

    def full_barrier(self, state: State) -> cute.Pointer:
        """Producer: the barrier that the stage's loads complete. One thread tells it their size."""
        return self._full(state.stage)

    @cute.jit
    def drain(self, state: State) -> None:
        """Producer: keeps the CTA alive until no peer will signal its barriers again."""
        for _ in cutlass.range(self._length, unroll=1):
            self.wait_empty(state)
            state = self.after(state)

    def wait_full(self, state: State, condition: Boolean | None = None) -> None:
        """Consumer: waits until the stage has landed, unless `condition` is false."""
        if condition is None:
            cute.arch.mbarrier_wait(self._full(state.stage), state.phase)
        else:
            ptx.wait_if(condition, Int32(self._full(state.stage).toint()), state.phase)

    def reader(self) -> Reader:
        """Consumer: this thread's way to release stages. It takes a register while it is kept."""
        thread = ptx.opaque(Uint32(cute.arch.thread_idx()[0]))
        rank = thread % self.reader_threads  # a reader's thread r tells rank r
        is_peer = ((Peers.union(self.groups).mask >> cutlass.min(rank, WARP - 1)) & 1) == 1
        first_empty = Int32(self._empty(Uint32(0)).toint())
        mapped = ptx.compute("mapa.shared::cluster", first_empty, rank, result=Uint32, kind="u32")
        return Reader(Int32(ptx.opaque(mapped * Uint32(is_peer))))

    def wait_or_release(
        self, state: State, reader: Reader, previous: Int32, holds: Boolean
    ) -> Boolean:
        """`wait_full`. If that must wait, it first ends the WGMMAs and frees the stage they read.

        `holds` says whether there is such a `previous` stage. Returns whether there still is.
        """
        code = """{
            .reg .pred landed, tells;
            mbarrier.test_wait.parity.shared::cta.b64 landed, [$1], $2;
            @landed bra.uni done;
            wgmma.wait_group.sync.aligned 0;
            setp.ne.b32 tells, $3, 0;
            setp.ne.and.b32 tells, $0, 0, tells;
            @tells mbarrier.arrive.shared::cluster.b64 _, [$4];
            mov.b32 $0, 0;
        again:
            mbarrier.try_wait.parity.shared::cta.b64 landed, [$1], $2;
            @!landed bra.uni again;
        done:
        }"""
        full = Int32(self._full(state.stage).toint())
        inputs = full, state.phase, reader.peers_empty, reader.barrier(previous)
        [still_holds] = ptx.emit(code, *inputs, updates=[Int32(holds).bitcast(Float32)])
        return still_holds.bitcast(Int32) != 0

    @property
    def _length(self) -> Uint32:
        return self.stages if self.in_use is None else self.in_use.value

    def _full(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(stage)

    def _empty(self, stage: Uint32) -> cute.Pointer:
        return self.barriers + Int32(self.stages + stage)
