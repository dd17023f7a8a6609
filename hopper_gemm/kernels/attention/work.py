"""How work reaches a CTA's warps: the producer draws a ticket, and passes its tile on in a record.

A record travels with the first stage of its work tile, so that stage's barrier publishes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.cluster import Multicast
from hopper_gemm.device.ring import Ring
from hopper_gemm.plan.attention.mask import Sequence
from hopper_gemm.plan.attention.schedule import END
from hopper_gemm.plan.attention.spec import RECORD_BYTES
from hopper_gemm.plan.hardware import TMA_ALIGNMENT

_MAILBOXES = 2


@dataclass(frozen=True)
class Records:
    """One for each stage of a ring."""

    kind: Constexpr[Any]  # the named tuple, whose first field is its steps and last its sequence
    ring: Ring
    address: Int32

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, kind: Any, ring: Ring) -> "Records":
        memory = smem.allocate(ring.stages * RECORD_BYTES, TMA_ALIGNMENT)
        return Records(kind, ring, Int32(memory.toint()))

    def write(self, count: Uint32, tile: Any) -> None:
        """The producer's warp: waits for the stage that follows so many. It must then fill it."""
        self.ring.wait_empty(self.ring.at(count))
        write_words(self._at(count), (*tile[:-1], *tile[-1]))

    @cute.jit
    def end(self, count: Uint32) -> None:
        """The same, with the last record, whose stage has nothing else."""
        self.write(count, (Int32(END), ()))
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.ring.full_barrier(self.ring.at(count)))

    def wait(self, count: Uint32) -> Any:
        """Any other warp: waits for that stage, and reads its record."""
        self.ring.wait_full(self.ring.at(count))
        return self.read(count)

    def read(self, count: Uint32) -> Any:
        quads = (ptx.load_shared(self._at(count) + x, 4) for x in range(0, RECORD_BYTES, 16))
        words, own = [Int32(word) for quad in quads for word in quad], len(self.kind._fields) - 1
        return self.kind(*words[:own], Sequence(*words[own:][: len(Sequence._fields)]))

    def _at(self, count: Uint32) -> Int32:
        return self.address + self.ring.at(count).stage * RECORD_BYTES


def write_words(address: Int32, words: Iterable[Int32]) -> None:
    """A warp: to shared memory, for any of its lanes to publish."""
    for index, word in enumerate(words):
        ptx.emit("st.shared.b32 [$0], $1;", address + 4 * index, Int32(word))
    cute.arch.sync_warp()


def draw(counter: Int64, draws: Int32, condition: Boolean) -> Int32:
    """A warp: the counter's next number, if `condition`. The last of all `draws` resets it."""
    code = """{
        .reg .pred draws;
        setp.ne.b32 draws, $2, 0;
        mov.b32 $0, 0;
        @draws atom.relaxed.gpu.global.inc.u32 $0, [$1], $3;
    }"""
    is_drawer = Int32(condition & (cute.arch.lane_idx() == 0))
    [number] = ptx.load(code, "=&r,l,r,r", 1, counter, is_drawer, draws - 1)
    return Int32(cute.arch.shuffle_sync(number, 0))


@dataclass(frozen=True)
class Mailbox:
    """The way from the first CTA of a cluster, which draws its tickets, to all of them."""

    ring: Ring
    address: Int32
    cluster: Multicast

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, cluster: Multicast) -> "Mailbox":
        """`cluster.publish_barriers` must follow."""
        ring = Ring.allocate(smem, _MAILBOXES, [cluster.peers], by_warp=True)
        ring.init(consumers=0, further_readers=1)
        return Mailbox(ring, Int32(smem.allocate(4 * _MAILBOXES, 4).toint()), cluster)

    @cute.jit
    def share(self, count: Uint32, ticket: Int32) -> Int32:
        """Each producer's warp: the first CTA's ticket, after so many others."""
        if self.cluster.peers.size > 1:
            state, lane = self.ring.at(count), Uint32(cute.arch.lane_idx())
            full, box = self.ring.full_barrier(state), self.address + 4 * state.stage
            self.ring.wait_empty(state)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, 4)
            if (self.cluster.index == 0) & (lane < self.cluster.peers.size):
                _send(lane, box, Int32(full.toint()), ticket)
            self.ring.wait_full(state)
            # The shuffle makes every lane finish reading before any of them releases the box.
            ticket = Int32(cute.arch.shuffle_sync(ptx.load_shared(box, 1)[0], 0))
            self.ring.reader().release(state.stage, Boolean(True))
        return ticket

    @cute.jit
    def drain(self, count: Uint32) -> None:
        if self.cluster.peers.size > 1:
            self.ring.drain(self.ring.at(count))


def _send(rank: Uint32, box: Int32, barrier: Int32, word: Int32) -> None:
    box, barrier = (
        ptx.compute("mapa.shared::cluster", x, rank, result=Uint32, kind="u32")
        for x in (box, barrier)
    )
    code = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
    ptx.emit(code, box, word, barrier)
