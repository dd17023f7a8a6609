"""What happens to queries and keys between their projection and attention: a norm, then RoPE."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.norm import HeadNorms, RmsNorm
from hopper_gemm.epilogues.rope import Rope, RopeGrad
from hopper_gemm.ops.block.opening import norm_gradient
from hopper_gemm.ops.block.parts import Heads, Norm
from hopper_gemm.ops.rows.map_rows import map_rows
from hopper_gemm.ops.rows.rms_norm import plain_norm
from hopper_gemm.ops.rows.rope import plain_rope, whole_heads
from hopper_gemm.plan.gemm.planner import runs_in_a_tile

QUERY, KEY, VALUE = range(3)
_HEAD_SIZES, _PARTNER_RUNS = (runs_in_a_tile(False, of_partners) for of_partners in (False, True))


class HeadSteps(NamedTuple):
    """`Heads`, for a matrix of tokens. Its methods take `QUERY`, `KEY` or `VALUE` as `which`."""

    size: int
    counts: tuple[int, ...]
    norms: tuple[Norm, Norm] | None
    tables: tuple[Tensor, Tensor] | None  # cos and sin, as (tokens, size)
    distance: int  # between two partners

    @staticmethod
    def of(heads: Heads, tokens: Sequence[int]) -> "HeadSteps":
        """`tokens` is the shape of the input's leading axes."""
        size, counts, tables, distance = int(heads.size), tuple(map(int, heads.counts)), None, 1
        if heads.rotation is not None:
            cos, sin, interleaved = heads.rotation
            distance = 1 if interleaved else int(cos.shape[-1]) // 2
            cos, sin = (
                x.expand(*tokens, size).reshape(-1, size) for x in whole_heads(cos, sin, size)
            )
            tables = cos, sin
        return HeadSteps(size, counts, heads.norms, tables, distance)

    @property
    def fit_a_tile(self) -> bool:
        """Whether the GEMM's epilogue can take these steps."""
        run = 2 * self.distance
        return self.size in _HEAD_SIZES and run in _PARTNER_RUNS and self.size % run == 0

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """The queries, keys and values in a matrix, each as (tokens, heads, size)."""
        by_head = packed.view(packed.shape[0], sum(self.counts), self.size)
        return by_head.split_with_sizes(self.counts, 1)

    def in_the_gemm(self) -> list[Epilogue]:
        """The steps, as pieces for the queries, keys and values side by side."""
        queries_end = self.counts[QUERY] * self.size
        keys_end = queries_end + self.counts[KEY] * self.size
        pieces: list[Epilogue] = []
        if self.norms is not None:
            (of_query, eps, offset), (of_key, *_) = self.norms
            pieces.append(
                HeadNorms(of_query, of_key, eps, offset, queries_end, keys_end, self.size)
            )
        if self.tables is not None:
            pieces.append(Rope(*self.tables, keys_end, self.distance))
        return pieces

    def in_passes(self, packed: Tensor) -> Sequence[Tensor]:
        """`split`, with each part taken through its steps by the row kernel."""
        return [
            map_rows(part, pieces, part.dtype)[0] if (pieces := self.forward(which)) else part
            for which, part in enumerate(self.split(packed))
        ]

    def in_fewest_passes(self, packed: Tensor) -> Sequence[Tensor]:
        """The same. Without norms, queries and keys take the same step, and so share a pass."""
        if self.norms is not None or self.tables is None:
            return self.in_passes(packed)
        by_head = packed.view(packed.shape[0], sum(self.counts), self.size)
        turning, values = by_head.split_with_sizes(
            (sum(self.counts[:VALUE]), self.counts[VALUE]), 1
        )
        [turned] = map_rows(turning, self.forward(QUERY), packed.dtype)
        return *turned.split_with_sizes(self.counts[:VALUE], 1), values

    def norm(self, which: int) -> Norm | None:
        return None if self.norms is None or which == VALUE else self.norms[which]

    def forward(self, which: int) -> list[Epilogue]:
        """The steps, as pieces for the row kernel, whose rows are heads."""
        norm = self.norm(which)
        return [*([] if norm is None else [RmsNorm(*norm)]), *self._rotation(Rope, which)]

    def backward(self, which: int, pre: Tensor | None) -> list[Epilogue]:
        """The pieces for their gradient. A norm needs `pre`, the heads before it."""
        pieces, norm = self._rotation(RopeGrad, which), self.norm(which)
        return pieces if norm is None or pre is None else [*pieces, norm_gradient(norm, pre)]

    def plain(self, which: int, x: Tensor) -> Tensor:
        if (norm := self.norm(which)) is not None:
            x = plain_norm(x, *norm, x.dtype)
        if self.tables is None or which == VALUE:
            return x
        cos, sin = self.tables
        return plain_rope(x, cos[:, None], sin[:, None], self.distance)

    def _rotation(self, piece: type[Rope], which: int) -> list[Epilogue]:
        if self.tables is None or which == VALUE:
            return []
        cos, sin = self.tables
        return [piece(cos[:, None], sin[:, None], distance=self.distance)]
