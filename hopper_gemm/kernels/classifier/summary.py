"""What a softmax needs to know about a row, and how the threads of a cluster add that up."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from hopper_gemm.device.elementwise import across_lanes, either, exp, larger
from hopper_gemm.device.exchange import Exchange
from hopper_gemm.plan.classifier.softmax import MAX_CTAS, MAX_WARPS
from hopper_gemm.plan.hardware import WARP

_LOWEST = -3.4028234e38  # a maximum of -inf would make NaN of its own exponential
_VECTOR = 4  # floats in one store


class Total(NamedTuple):
    """A weighted sum of some logits, for label smoothing."""

    below: Float32  # the sum of weight * (logit - maximum), which a common offset cannot spoil
    weight: Float32

    def lowered(self, drop: Float32) -> "Total":
        """The same, under a maximum that is higher by `-drop`, which may be infinite."""
        return Total(self.below + either(self.weight == 0, 0, self.weight * drop), self.weight)

    def plus(self, other: "Total") -> "Total":
        return Total(self.below + other.below, self.weight + other.weight)


class Summary(NamedTuple):
    """The online softmax's state for some of a row's logits. Only `target` has the target's."""

    maximum: Float32
    sum: Float32  # of exp(logit - maximum)
    target: Float32  # its logit, or -inf
    total: Total | None

    @staticmethod
    def empty(has_total: bool) -> "Summary":
        """The summary of no logits."""
        total = Total(Float32(0), Float32(0)) if has_total else None
        return Summary(Float32(_LOWEST), Float32(0), Float32(-math.inf), total)

    def reaching(self, maximum: Float32) -> "Summary":
        """The same, under a maximum that is at least this one."""
        maximum = larger(self.maximum, maximum)
        drop = self.maximum - maximum
        total = None if self.total is None else self.total.lowered(drop)
        return Summary(maximum, self.sum * exp(drop), self.target, total)

    def merged(self, other: "Summary") -> "Summary":
        """The summary of the logits of both."""
        own = self.reaching(other.maximum)
        other = other.reaching(own.maximum)
        total = None if own.total is None or other.total is None else own.total.plus(other.total)
        return Summary(own.maximum, own.sum + other.sum, larger(own.target, other.target), total)

    def of_warp(self) -> "Summary":
        """The summary of all lanes' logits."""
        own = self.reaching(across_lanes(larger, self.maximum))
        total = None if own.total is None else Total._make(map(_sum_of_warp, own.total))
        return Summary(own.maximum, _sum_of_warp(own.sum), across_lanes(larger, own.target), total)

    def vectors(self) -> list[list[Float32]]:
        """Its fields, in stores of four floats."""
        zero = Float32(0)
        first = [self.maximum, self.sum, self.target, zero]
        return [first] if self.total is None else [first, [*self.total, zero, zero]]


def loss_of(odds: Float32) -> Float32:
    """The softplus of the log-odds against a target, so that a small loss does not cancel."""
    return larger(odds, Float32(0)) + cute.math.log1p(cute.math.exp(-cute.math.absf(odds)))


def _sum_of_warp(value: Float32) -> Float32:
    return across_lanes(operator.add, value)


@dataclass(frozen=True)
class RowReduction:
    """Each warp of a cluster sends its summary to every CTA, and then merges them all, in order."""

    has_total: Constexpr[bool]
    ctas: Uint32
    warps: Uint32  # in all
    exchange: Exchange

    @staticmethod
    def start(is_clustered: bool, has_total: bool, ctas: Uint32, warps: Uint32) -> "RowReduction":
        """A new one, for a row of `ctas` CTAs with `warps` warps each."""
        smem, width = cutlass.memory.SmemAllocator(), _slots_of_warp(has_total)
        exchange = Exchange.allocate(smem, width * MAX_CTAS * MAX_WARPS, is_clustered)
        reduction = RowReduction(has_total, ctas, ctas * warps, exchange)
        exchange.start(width * reduction.warps)
        return reduction

    @cute.jit
    def reduce(self, own: Summary, warp: Uint32) -> Summary:
        """The whole row's summary, from each thread's own. `warp` counts over the cluster."""
        own, lane = own.of_warp(), Uint32(cute.arch.lane_idx())
        address = self.exchange.address(Int32(warp) * _slots_of_warp(self.has_total))
        self.exchange.wait_for_start()
        if lane < (self.ctas if self.exchange.is_clustered else 1):
            self._send(own, address, lane)
        self.exchange.wait()
        whole = Summary.empty(self.has_total)
        for index in cutlass.range(Int32(lane), Int32(self.warps), WARP, unroll=1):
            whole = whole.merged(self._received(index))
        return whole.of_warp()

    def _send(self, own: Summary, address: Int32, rank: Uint32) -> None:
        for index, vector in enumerate(own.vectors()):
            self.exchange.send(address + index * _VECTOR * 4, vector, rank)

    def _received(self, warp: Int32) -> Summary:
        """One warp's summary: the inverse of `Summary.vectors`."""
        shape = _slots_of_warp(self.has_total), MAX_CTAS * MAX_WARPS
        slots = self.exchange.received(shape, 16)[None, warp]
        total = Total(slots[4], slots[5]) if self.has_total else None
        return Summary(slots[0], slots[1], slots[2], total)


def _slots_of_warp(has_total: bool) -> int:
    return 2 * _VECTOR if has_total else _VECTOR
