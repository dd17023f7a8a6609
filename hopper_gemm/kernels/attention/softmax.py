"""The online softmax of a thread's two rows.

Each row's scores are taken less a *shift*, which need only be near their maximum. So it moves only
when that has grown by much, and most steps leave the row's sums as they are.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import across_lanes, either, exp, larger
from hopper_gemm.kernels.attention.scores import LOG2_E, Scoring

_SLACK = 8 * math.log(2)  # by which a score may pass its shift: fp16 holds 256 with room to spare
_QUAD = (1, 2)  # the lanes that share a row
_CHAINS = 2  # of a reduction, so that its instructions need not wait for one another


@dataclass(frozen=True)
class Softmax:
    """Each tensor has a number for each of the two rows."""

    scoring: Scoring
    shifts: cute.Tensor
    totals: cute.Tensor  # of this lane's weights
    factors: cute.Tensor  # by which the last step has changed the worth of earlier weights

    @staticmethod
    def allocate(scoring: Scoring) -> "Softmax":
        softmax = Softmax(scoring, *(cute.make_rmem_tensor(2, Float32) for _ in range(3)))
        softmax.restart()
        return softmax

    def restart(self) -> None:
        self.shifts.fill(-math.inf)
        self.totals.fill(0.0)

    def take_over(self, other: "Softmax") -> None:
        self.shifts.store(other.shifts.load())
        self.totals.store(other.totals.load())

    def weigh(self, scores: cute.Tensor) -> None:
        """Turns a step's scores into its weights."""
        unit, maximum = self.scoring.unit, functools.partial(larger, skip_nan=True)
        for row in range(2):
            own = _of_row(scores, row)
            top = across_lanes(maximum, _reduced(maximum, [scores[index] for index in own]), _QUAD)
            before = self.shifts[row]
            moves = (top - before) * unit > _SLACK
            self.shifts[row] = shift = either(moves, top, before)
            self.factors[row] = either(moves, exp((before - top) * unit), 1)
            shift = either(shift == -math.inf, 0, shift)
            for index in own:
                scores[index] = weight_of(self.scoring, scores[index], shift, unit * LOG2_E)
            total = _reduced(operator.add, [scores[index] for index in own])
            self.totals[row] = self.totals[row] * self.factors[row] + total

    @cute.jit
    def rescale(self, sums: cute.Tensor) -> None:
        """Brings the sums of earlier steps to the last step's shifts."""
        if Boolean(cute.arch.vote_any_sync((self.factors[0] != 1) | (self.factors[1] != 1))):
            self._rescale(sums)

    def finish(self, row: int, sink: Float32 | None) -> tuple[Float32, Float32]:
        """The factor from a row's sums to its result, and its log-sum-exp."""
        total = across_lanes(operator.add, self.totals[row], _QUAD)
        shift, factor = self.shifts[row] * self.scoring.unit, Float32(1)
        if sink is not None:
            top = larger(shift, sink)
            top = either(top == -math.inf, 0, top)
            factor = exp(shift - top)
            shift, total = top, total * factor + exp(sink - top)
        factor = either(total == 0, 0, factor * ptx.compute("rcp.approx.ftz", total))
        return factor, shift + ptx.compute("lg2.approx.ftz", total) * math.log(2)

    def _rescale(self, sums: cute.Tensor) -> None:
        for row in range(2):
            for index in _of_row(sums, row):
                sums[index] *= self.factors[row]


def weight_of(scoring: Scoring, score: Float32, shift: Float32, factor: Float32) -> Float32:
    """`2 ** ((score - shift) * factor)`. A mask may add so much that a product would overflow."""
    if scoring.kind.are_scaled:
        return ptx.compute("ex2.approx.ftz", (score - shift) * factor)
    return ptx.compute("ex2.approx.ftz", ptx.compute("fma.rn", score, factor, -(shift * factor)))


def _of_row(values: cute.Tensor, row: int) -> list[int]:
    return [index for index in range(cute.size(values)) if index // 2 % 2 == row]


def _reduced(combine: Callable[..., Float32], values: list[Float32]) -> Float32:
    chains = (functools.reduce(combine, values[first::_CHAINS]) for first in range(_CHAINS))
    return functools.reduce(combine, chains)
