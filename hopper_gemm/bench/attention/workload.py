"""Attention as the meter's workload: its sizes, its tensors and its check."""

import functools
import itertools
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hopper_gemm.bench.attention import reference
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import DTYPES, Tensors, WrongResultError
from hopper_gemm.plan.attention.spec import MAX_HEAD_SIZE
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import MAX_SIZE

_SEED = 0
_MOST_SEQUENCES = 1 << 16  # their results are checked one by one
_CHECKED_SCORES = 1 << 32  # past these, only some of the key heads get a reference
# One row's gradient may cancel to nothing, so errors are pooled over a few rows.
_BLOCK_ROWS = 64
_BLOCK_ERROR = 0.02  # bf16 gives about 0.004; a missed tile of 128 in 16,384 keys, 0.09
_NOISE = 1e-5  # in an element that should be zero


@dataclass(frozen=True)
class Attention:
    """The shape is that of a head's scores: `m` queries by `n` keys, over a head size of `k`.

    Tensors are (batch, length, heads, size), as a model's projections leave them; packed ones are
    (rows, heads, size). A causal sequence's last query is level with its last key.
    """

    shape: Shape
    heads: int = 32
    key_heads: int = 8
    is_causal: bool = False
    window: int | None = None  # how many keys a causal query sees
    shortest: int | None = None  # packs the sequences, with lengths from this to the shape's
    has_backward: bool = False
    dtype: str = "bf16"
    device: str = "cuda"

    def __post_init__(self) -> None:
        batch, queries, keys = self.shape.batch, self.shape.m, self.shape.n
        if self.dtype not in ("bf16", "fp16"):
            raise ValueError(f"--dtype is {self.dtype}. Attention takes bf16 or fp16.")
        if self.shape.k % 8 or self.shape.k > MAX_HEAD_SIZE:
            raise ValueError(
                f"the shape's head size is {self.shape.k}. End it with a multiple of 8, up to "
                f"{MAX_HEAD_SIZE}."
            )
        if self.heads % self.key_heads:
            raise ValueError(f"--key-heads is {self.key_heads}. Give a divisor of {self.heads}.")
        if batch > _MOST_SEQUENCES or batch * max(queries, keys) * self.heads > MAX_SIZE:
            raise ValueError(
                f"the shape {self.shape} is too large. Keep its batch within {_MOST_SEQUENCES:,}, "
                f"and its tokens times --heads within {MAX_SIZE:,}."
            )
        if self.window and not self.is_causal:
            raise ValueError("--window is for causal attention. Add --causal.")
        if self.is_causal and queries > keys:
            raise ValueError(f"--causal needs a key for each of {queries} queries. Give more keys.")
        if self.shortest and not self.shortest <= queries == keys:
            raise ValueError(
                f"--shortest is {self.shortest}. Give a shape with as many queries as keys, and no "
                "fewer than that."
            )

    @property
    def op(self) -> str:
        """All that the shape leaves unsaid, so that a results file needs no new key."""
        parts = [
            "attention",
            "causal" if self.is_causal else "full",
            f"window of {self.window}" if self.window else "",
            f"packed from {self.shortest}" if self.shortest else "",
            f"{self.heads} heads on {self.key_heads}",
            self.passes,
        ]
        return ", ".join(filter(None, parts))

    @property
    def passes(self) -> str:
        return "forward and backward" if self.has_backward else "forward"

    @functools.cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys. The first is the longest."""
        longest = self.shape.m, self.shape.n
        if not self.shortest:
            return [longest] * self.shape.batch
        draw, choices = random.Random(_SEED).random, self.shape.m - self.shortest + 1
        drawn = (self.shortest + int(draw() * choices) for _ in range(self.shape.batch - 1))
        return [longest, *((length, length) for length in drawn)]

    @functools.cached_property
    def ends(self) -> Tensor:
        """Where each packed sequence begins, and then the last one's end."""
        ends = itertools.accumulate((queries for queries, _ in self.lengths), initial=0)
        return torch.tensor(list(ends), dtype=torch.int32, device=self.device)

    @property
    def flops(self) -> int:
        """Of the scores that are not masked. Forward has two products, and backward five."""
        return 2 * (7 if self.has_backward else 2) * self._scores * self.heads * self.shape.k

    @property
    def bytes(self) -> int:
        queries, keys = map(sum, zip(*self.lengths, strict=True))
        elements = 2 * (queries * self.heads + keys * self.key_heads) * self.shape.k
        return elements * DTYPES[self.dtype].itemsize * (2 if self.has_backward else 1)

    def new_tensors(self) -> Tensors:
        """The query, the key, the value and, for backward, the result's gradient."""
        sizes = [(0, self.heads), (1, self.key_heads), (1, self.key_heads), (0, self.heads)]
        return tuple(self._random(*x) for x in sizes[: 4 if self.has_backward else 3])

    def expected(self, tensors: Tensors, dtype: torch.dtype = torch.float32) -> Tensors:
        """The `sample` of the result and, for backward, of each gradient."""
        samples = [self.sample(tensor).to(dtype) for tensor in tensors]
        return reference.attend(samples, self.lengths, self._reach)

    def sample(self, tensor: Tensor) -> Tensor:
        """The heads that have a reference, as (rows, key heads, heads of each, size)."""
        step = ceil_div(self._scores * self.heads, _CHECKED_SCORES)
        grouped = torch.unflatten(tensor, -2, (self.key_heads, -1))
        return grouped[..., (self.key_heads - 1) % step :: step, :, :].flatten(0, -4)

    def check(self, out: Tensor, expected: Tensor) -> None:
        if not out.isfinite().all():
            raise WrongResultError("some elements are not finite")
        errors, sizes = map(_block_norms, (self.sample(out) - expected, expected))
        limits = (
            _BLOCK_ERROR * sizes.clamp(min=sizes.mean() / 2)
            + _NOISE * (_BLOCK_ROWS * self.shape.k) ** 0.5
        )
        if wrong := int((errors > limits).sum()):
            raise WrongResultError(f"{wrong:,} of {errors.numel():,} blocks of rows are wrong")

    @property
    def _reach(self) -> int | None:
        """The most keys that a causal query sees."""
        return (self.window or self.shape.n) if self.is_causal else None

    @functools.cached_property
    def _scores(self) -> int:
        """Of one head, without those that are masked."""
        if (reach := self._reach) is None:
            return sum(queries * keys for queries, keys in self.lengths)

        def in_square(length: int) -> int:
            width = min(length, reach)
            return width * length - width * (width - 1) // 2

        return sum(in_square(keys) - in_square(keys - queries) for queries, keys in self.lengths)

    def _random(self, side: int, heads: int) -> Tensor:
        lengths = [pair[side] for pair in self.lengths]
        rows = (sum(lengths),) if self.shortest else (len(lengths), lengths[0])
        return torch.randn(*rows, heads, self.shape.k, dtype=DTYPES[self.dtype], device=self.device)


def _block_norms(sample: Tensor) -> Tensor:
    """Rows are taken head after head, so that blocks are full even if there is but one query."""
    squares = sample.square().sum(-1).flatten(1).T.flatten()
    padded = functional.pad(squares, (0, -len(squares) % _BLOCK_ROWS))
    return padded.view(-1, _BLOCK_ROWS).sum(1).sqrt()
