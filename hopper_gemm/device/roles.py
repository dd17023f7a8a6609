"""Warp specialisation. Warpgroup 0 is the producer, and the others are consumers."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Uint32

from hopper_gemm.plan.hardware import WARP, WARPGROUP, WARPGROUP_WARPS

# Registers of a producer thread and of a consumer thread; None leaves them equal.
RegisterSplit = tuple[int, int] | None

_FIRST_NAMED_BARRIER = 1  # barrier 0 belongs to `sync_threads`


def warp_index() -> Int32:
    """This warp's index in the CTA, in a form that the compiler knows to be uniform."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def is_producer(warp: Int32) -> Boolean:
    return warp < WARPGROUP_WARPS


def become_producer(registers: RegisterSplit) -> None:
    """Gives registers up. Every warp of the warpgroup must call this, though only one loads."""
    if registers is not None:
        cute.arch.setmaxregister_decrease(registers[0])


def become_consumer(registers: RegisterSplit, warp: Int32) -> Int32:
    """Takes the producer's registers, and returns this warp's index among the consumers'."""
    if registers is not None:
        cute.arch.setmaxregister_increase(registers[1])
    return warp - WARPGROUP_WARPS


def sync_consumers(consumers: int) -> None:
    """Waits for all consumer warpgroups. Not beside an `OrderBarrier`, whose barrier it uses."""
    cute.arch.barrier(barrier_id=_FIRST_NAMED_BARRIER, number_of_threads=consumers * WARPGROUP)


@dataclass(frozen=True)
class Signal:
    """From a consumer warpgroup to a warp that serves it, or back. Not beside an `OrderBarrier`.

    One must be received before the next of that number is sent.
    """

    number: Int32

    def send(self) -> None:
        cute.arch.barrier_arrive(barrier_id=self._barrier, number_of_threads=WARPGROUP + WARP)

    def receive(self) -> None:
        cute.arch.barrier(barrier_id=self._barrier, number_of_threads=WARPGROUP + WARP)

    @property
    def _barrier(self) -> Int32:
        return _FIRST_NAMED_BARRIER + 1 + self.number


@dataclass(frozen=True)
class OrderBarrier:
    """Ping-pong: consumer warpgroups take the tensor cores one at a time, round-robin.

    There are `count` sections of work, and this one, `index`, is that of consumer
    `index % consumers`. With one consumer there is nothing to order, and no code.
    """

    consumers: Constexpr[int]
    index: Uint32
    count: Uint32

    @cute.jit
    def wait(self) -> None:
        """Waits until the section before this one has arrived."""
        if self.consumers > 1 and self.index > 0:
            barrier = _FIRST_NAMED_BARRIER + self.index % self.consumers
            cute.arch.barrier(barrier_id=barrier, number_of_threads=2 * WARPGROUP)

    @cute.jit
    def arrive(self) -> None:
        """Lets the next section start."""
        if self.consumers > 1 and self.index + 1 < self.count:
            barrier = _FIRST_NAMED_BARRIER + (self.index + 1) % self.consumers
            cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=2 * WARPGROUP)
