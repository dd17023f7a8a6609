"""One step of the backward kernel: five products, and the softmax's gradient between them.

Rows are keys and columns are queries. So the weights, and the gradient of the scores, are already
the operands that the values' and the keys' gradients need, and only the queries' reads a copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from hopper_gemm.device import ptx, wgmma
from hopper_gemm.device.words import words_of
from hopper_gemm.kernels.attention.operands import squares_of
from hopper_gemm.kernels.attention.scores import LOG2_E, Scoring
from hopper_gemm.plan.attention.spec import BackwardSpec
from hopper_gemm.plan.hardware import WARP_ROWS, WARPGROUP_WARPS, WGMMA_ROWS
from hopper_gemm.plan.tiles import OperandTile


class Stage(NamedTuple):
    """Where a step's operands lie in shared memory."""

    key: Int32
    value: Int32
    query: Int32
    grad: Int32
    statistics: Int32
    copies: Int32  # of the scores' gradient; and, with wide heads, then of the weights


class Products(NamedTuple):
    """A step's first two."""

    of_keys: cute.Tensor  # with the queries: the scores
    of_values: cute.Tensor  # with the result's gradient: that of the weights


@dataclass(frozen=True)
class Gradients:
    """A consumer warp's sums for a tile of keys."""

    spec: Constexpr[BackwardSpec]
    scoring: Scoring
    warp: Int32
    of_key: cute.Tensor
    of_value: cute.Tensor

    @staticmethod
    def allocate(spec: BackwardSpec, scoring: Scoring, warp: Int32) -> "Gradients":
        sums = (wgmma.accumulator(1, x // spec.sharers) for x in (spec.key_size, spec.value_size))
        return Gradients(spec, scoring, warp, *sums)

    @property
    def first_key(self) -> Int32:
        """This warp's, within the tile."""
        return self.warp * WARP_ROWS % self.spec.tile_keys

    def share_of(self, size: int) -> Int32:
        """Where this consumer's share begins, of a step's queries or of a head."""
        return self._consumer % self.spec.sharers * (size // self.spec.sharers)

    def start_scores(self, stage: Stage) -> Products:
        """Starts a step's first two products, and waits for all but the second."""
        spec = self.spec
        products = self._start_product(spec.key, spec.query, stage.key, stage.query)
        of_weights = self._start_product(spec.value, spec.grad, stage.value, stage.grad)
        wgmma.wait(products, in_flight=1)
        return Products(products, of_weights)

    def differentiate(
        self, stage: Stage, started: Products, mask: Callable[[cute.Tensor], None]
    ) -> list[Uint32]:
        """Copies the scores' gradient to shared memory, and returns it. All must then meet."""
        spec, (products, of_weights) = self.spec, started
        weights, slopes = self._weigh(products, stage, mask)
        if spec.starts_values_early:
            self._pass_weights(stage, words_of(weights, spec.dtype))
        wgmma.wait(of_weights, in_flight=int(spec.starts_values_early))
        deltas = self._of_columns(stage.statistics + 4 * spec.step_queries)
        of_scores = [x * (of_weights[index] - deltas[index]) for index, x in enumerate(slopes)]
        words = words_of(of_scores, spec.dtype)
        self._copy(words, stage.copies)
        if not spec.starts_values_early:
            self._pass_weights(stage, words_of(weights, spec.dtype))
        cute.arch.fence_proxy("async.shared", space="cta")
        return words

    def finish(self, stage: Stage, words: Sequence[Uint32]) -> cute.Tensor:
        """Returns a part of the queries' gradient. The other two are still running."""
        spec, of_query = self.spec, wgmma.accumulator(1, self.spec.query_tiles.own_cols)
        row, col = spec.query_tiles.corner(self._consumer)
        mma = wgmma.Mma(spec.weights.transposed, spec.key.transposed)
        mma.start(of_query, stage.copies, wgmma.from_row(mma.b, stage.key, col), row, 0, False)
        if spec.is_wide:
            self._add_copy(self.of_value, stage.copies + spec.weights.bytes, spec.grad, stage.grad)
            self._add_copy(self.of_key, stage.copies, spec.query, stage.query)
        else:
            wgmma.add_from_registers(spec.query.transposed, self.of_key, words, stage.query, 0)
        wgmma.wait(of_query, in_flight=1 + spec.is_wide)
        return of_query

    def wait(self) -> None:
        wgmma.wait(self.of_key, is_pinned=True)
        wgmma.hold(self.of_value)

    @property
    def _consumer(self) -> Int32:
        return self.warp // WARPGROUP_WARPS

    def _start_product(
        self, a: OperandTile, b: OperandTile, keys: Int32, tile: Int32
    ) -> cute.Tensor:
        acc = wgmma.accumulator(1, b.extent // self.spec.sharers)
        own = wgmma.from_row(b, tile, self.share_of(b.extent))
        wgmma.Mma(a, b).start(acc, keys, own, self._consumer * WGMMA_ROWS % a.extent, 0, False)
        return acc

    def _weigh(
        self, products: cute.Tensor, stage: Stage, mask: Callable[[cute.Tensor], None]
    ) -> tuple[list[Float32], list[Float32]]:
        """The weights; and the same times the slope of any cap."""
        scoring, indices = self.scoring, range(cute.size(products))
        scoring.apply_scale(products)
        squashed = [products[index] for index in indices]
        scoring.apply_cap(products)
        mask(products)
        weights = []
        for index, lse in enumerate(self._of_columns(stage.statistics)):
            if scoring.kind.are_scaled:
                power = (products[index] - lse) * LOG2_E
            else:  # the log-sum-exp is then to base 2
                power = ptx.compute("fma.rn", products[index], scoring.unit * LOG2_E, -lse)
            weights.append(ptx.compute("ex2.approx.ftz", power))
        if not scoring.kind.is_capped:
            return weights, weights
        return weights, [x * (1 - tanh * tanh) for x, tanh in zip(weights, squashed, strict=True)]

    def _of_columns(self, statistic: Int32) -> list[Float32]:
        """A statistic for each of a thread's scores. See `QueryTiles.place_of`."""
        count, values = self.spec.step_queries, []
        own = statistic + 4 * self.share_of(count) + Int32(cute.arch.lane_idx()) % 4 * 16
        for first in range(0, count // self.spec.sharers, 16):
            quad = [word.bitcast(Float32) for word in ptx.load_shared(own + 4 * first, 4)]
            values += quad[:2] * 2 + quad[2:] * 2
        return values

    def _pass_weights(self, stage: Stage, words: Sequence[Uint32]) -> None:
        """To the values' gradient: at once, or through a copy where the consumers share keys."""
        if self.spec.is_wide:
            self._copy(words, stage.copies + self.spec.weights.bytes)
        else:
            wgmma.add_from_registers(self.spec.grad.transposed, self.of_value, words, stage.grad, 0)

    def _copy(self, words: Sequence[Uint32], target: Int32) -> None:
        tile = self.spec.weights
        squares = squares_of(tile, target, self.first_key, self.share_of(tile.depth))
        for first, address in zip(range(0, len(words), 4), squares, strict=False):
            ptx.store_matrices(address, words[first : first + 4])

    def _add_copy(self, sums: cute.Tensor, copy: Int32, b: OperandTile, tile: Int32) -> None:
        mma = wgmma.Mma(self.spec.weights, b.transposed)
        mma.start(sums, copy, wgmma.from_row(mma.b, tile, self.share_of(b.depth)), 0, 0, True)
