"""What a format of packed weights says: what its codes mean, how to choose them, how to decode."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, ClassVar, NamedTuple, Protocol

with contextlib.suppress(ImportError):  # a background compiler has no torch, and only decodes
    import torch
    from torch import Tensor


Word = Any  # 32 bits in a register. It takes `>>`, `&`, `|` and `*`, with Python's integers too.
Pair = Any  # a word with two numbers in the activations' dtype
Wide = Any  # an fp32 number, which takes `-` and `*`


class Rounded(NamedTuple):
    """Groups of weights, as a format stores them."""

    codes: Tensor  # uint8, one for each weight
    scales: Tensor  # one for each group, with a last size of 1
    zeros: Tensor | None = None  # uint8, like the scales


class Scale(NamedTuple):
    """A group's scale in a kernel's registers."""

    wide: Wide
    high: Pair  # rounded, in both halves
    low: Pair | None  # what that rounding has lost, if it can lose anything


class Arithmetic(Protocol):
    """The instructions that a format decodes with. A kernel traces them, and tests emulate them."""

    @property
    def dtype(self) -> str:
        """Of a pair's numbers."""

    def masked(self, word: Word, mask: int, bits: int) -> Word:
        """`word & mask | bits`, as one instruction."""

    def permuted(self, low: Word, high: Word | int, selector: int) -> Word:
        """The bytes of two words that the selector's four nibbles name."""

    def subtract(self, first: Pair, second: Pair) -> Pair: ...

    def multiply(self, first: Pair, second: Pair | int) -> Pair: ...

    def scaled(self, values: Pair, scale: Scale) -> Pair:
        """Values of a few bits times the scale, rounded once."""

    def as_wide(self, word: Word) -> Wide:
        """The same bits."""

    def from_e4m3(self, word: Word) -> list[Wide]:
        """Each byte's value."""

    def rounded(self, low: Wide, high: Wide) -> Pair: ...


class Format(abc.ABC):
    """A weight is `(value(code) - zero point) * scale`, rounded once to the activations' dtype."""

    name: ClassVar[str]
    bits: ClassVar[int]
    group_size: ClassVar[int | None] = None  # the usual one. None is a whole row.
    has_one_group_size: ClassVar[bool] = False
    zero_points: ClassVar[bool] = False  # whether it usually has them
    zero: ClassVar[int | None] = None  # where a weight has no zero points. None if it never has.

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return torch.bfloat16, torch.float16, torch.float32

    def values(self, codes: Tensor) -> Tensor:
        """What each code stands for, in fp32."""
        return codes.float()

    @abc.abstractmethod
    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        """The nearest codes for fp32 weights, whose last axis is a group.

        The weights are finite in `scale_dtype`, and so must be what their codes stand for.
        """

    @abc.abstractmethod
    def decode(self, unit: Arithmetic, word: Word, scale: Scale, zero: Word | int) -> list[Pair]:
        """A word's weights: see `plan/packed/packing.py` for their order."""


def scale_values(scales: Tensor) -> Tensor:
    """Scales in fp32. Those in uint8 are bare exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()


def scales_covering(spans: Tensor, steps: float, dtype: torch.dtype) -> Tensor:
    """The least scales in `dtype` of which so many `steps` reach each span. None is zero."""
    nearest = (spans.double() / steps).to(dtype)
    is_short = (nearest.double() * steps < spans) | (nearest == 0)
    return torch.where(is_short, neighbours(nearest, 1), nearest)


def neighbours(scales: Tensor, direction: int) -> Tensor:
    """The next number above or below each positive one, which has the next pattern of bits."""
    bits = scales.abs().view(torch.int32 if scales.itemsize == 4 else torch.int16)
    return (bits + direction).view(scales.dtype)
