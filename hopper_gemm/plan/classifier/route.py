"""How a linear layer and its loss fit their gradients into a workspace."""

from typing import NamedTuple

from hopper_gemm.plan.dtypes import SPLIT_PRODUCTS
from hopper_gemm.plan.hardware import LINE_BYTES
from hopper_gemm.plan.integers import ceil_div, round_up

KEEP = "keep"  # every token's exponentials stay for backward: three GEMMs
AHEAD = "ahead"  # forward takes some tokens at a time, and their gradients too: three GEMMs
RECOMPUTE = "recompute"  # backward computes the logits again, some classes at a time: four GEMMs

# By default the gradient's fp32 sum fits, and chunks that are long enough to hide adding to it.
_WEIGHT_PERCENT = 210
_LEAST_DEFAULT = 480 << 20
_FEWEST_TOKENS = 1024  # in a chunk; with fewer, adding to that sum costs more than a fourth GEMM
_STEP = 256  # chunks are whole tiles
_TILE_COLS = 128  # the narrowest tile that a large product gets; each has its partial results


class Sizes(NamedTuple):
    """A classifier's sizes, and its budget of memory."""

    tokens: int
    vocab: int
    width: int
    item_bytes: int
    budget: int  # in bytes, beyond the gradients

    @staticmethod
    def of(tokens: int, vocab: int, width: int, item_bytes: int, budget: int | None) -> "Sizes":
        """These sizes, with the default budget where there is none."""
        if budget is None:
            weight_bytes = vocab * width * item_bytes
            budget = max(_LEAST_DEFAULT, weight_bytes * _WEIGHT_PERCENT // 100)
        return Sizes(tokens, vocab, width, item_bytes, budget)

    def route(self, is_scalar: bool, trains_weight: bool) -> str:
        """KEEP, AHEAD or RECOMPUTE. `is_scalar` says that only the reduced loss has a gradient."""
        if self.tokens * self._token_bytes <= self.budget:
            return KEEP
        fewest = _FEWEST_TOKENS if trains_weight else _STEP
        fits = self._room(trains_weight) >= fewest * self._token_bytes
        return AHEAD if is_scalar and fits else RECOMPUTE

    def tokens_ahead(self, trains_weight: bool) -> list[slice]:
        """The chunks of tokens of the route AHEAD."""
        return _chunks(self.tokens, self._room(trains_weight) // self._token_bytes)

    def tokens_to_measure(self, reductions: int) -> list[slice]:
        """The chunks of tokens of a forward pass that keeps only so many reductions."""
        return _chunks(self.tokens, self.budget // self._partial_bytes(reductions))

    def classes_to_recompute(self, trains_bias: bool) -> list[slice]:
        """The chunks of classes of the route RECOMPUTE."""
        column_sums = ceil_div(self.tokens, 4) if trains_bias else 0  # fp32, for each 16 tokens
        return _chunks(self.vocab, self.budget // (self.tokens * self._logit_bytes + column_sums))

    def _room(self, trains_weight: bool) -> int:
        """The budget for chunks. The weight's fp32 sum stands in for its gradient till backward."""
        excess = self.vocab * self.width * (4 - self.item_bytes)
        return self.budget - excess if trains_weight else self.budget

    @property
    def _logit_bytes(self) -> int:
        """The bytes of a stored logit, with the copy into which a GEMM splits fp32."""
        return 2 if self.item_bytes == 2 else 4 + 2 * SPLIT_PRODUCTS

    @property
    def _token_bytes(self) -> int:
        """The bytes of a token's exponentials, and of their partial results or its scaled copy."""
        beside = max(self._partial_bytes(2), self.width * self._logit_bytes)
        return pitch_of(self.vocab, self.item_bytes) * self._logit_bytes + beside

    def _partial_bytes(self, reductions: int) -> int:
        return 4 * reductions * ceil_div(self.vocab, _TILE_COLS)


def pitch_of(cols: int, item_bytes: int) -> int:
    """The row stride of a scratch matrix, whose rows start on cache lines."""
    return round_up(cols, LINE_BYTES // item_bytes)


def _chunks(size: int, most: int) -> list[slice]:
    """Slices of at most `most`, as few and even as can be. One may always be a tile long."""
    step = _STEP if most < 16 * _STEP else 2 * _STEP  # a long one is whole clusters of tiles
    count = ceil_div(size, max(step, most // step * step))
    length = ceil_div(size, count * step) * step
    return [slice(start, min(size, start + length)) for start in range(0, size, length)]
