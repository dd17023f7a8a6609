"""MXFP4: a sign, two bits of exponent and one of mantissa, with a power of two for 32 of them."""

from __future__ import annotations

import contextlib
import math

from hopper_gemm.formats.base import Arithmetic, Format, Pair, Rounded, Scale, Word, scale_values

with contextlib.suppress(ImportError):  # a background compiler has no torch, and only decodes
    import torch
    from torch import Tensor

_LARGEST = 6.0  # after 0, 0.5, 1, 1.5, 2, 3 and 4
_EXPONENT_BIAS = 127
# Where a code's last bit goes in a number; and 2^126 or 2^14, which makes up for that one's bias.
_PLACES = {"bfloat16": (6, 0x7E807E80), "float16": (9, 0x74007400)}


class Mxfp4(Format):
    name, bits, group_size = "mxfp4", 4, 32
    has_one_group_size = True

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.uint8,)

    def values(self, codes: Tensor) -> Tensor:
        exponents, mantissas = (codes >> 1 & 3).float(), (codes & 1).float()
        sizes = torch.where(exponents > 0, (2 + mantissas) * exponents.exp2() / 4, mantissas / 2)
        return torch.where(codes < 8, sizes, -sizes)

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        """The scale is the MX spec's, which may clip, or twice that where it errs less."""
        sizes, limits = groups.abs(), torch.finfo(scale_dtype)
        # Each scale, and six times it, must be a number in the weight's dtype.
        least = max(math.log2(limits.tiny * limits.eps), -_EXPONENT_BIAS)
        most = math.floor(math.log2(limits.max / _LARGEST))
        exponents = torch.frexp(sizes.amax(-1, True)).exponent - 3  # the largest is 4 to 8
        fine, coarse = (
            (x.clamp(int(least), most) + _EXPONENT_BIAS).to(torch.uint8)
            for x in (exponents, exponents + 1)
        )
        in_fine, in_coarse = (sizes / scale_values(x) for x in (fine, coarse))
        is_better = 4 * _squared_error(in_coarse) < _squared_error(in_fine)
        nearest = _nearest(torch.where(is_better, in_coarse, in_fine))
        # Up to 2 the codes count halves; then ones, but that 6 follows 4.
        codes = torch.minimum(2 * nearest, nearest + 2).clamp_(max=7).to(torch.uint8)
        return Rounded(
            codes + groups.signbit().to(torch.uint8) * 8, torch.where(is_better, coarse, fine)
        )

    def decode(self, unit: Arithmetic, word: Word, scale: Scale, zero: Word | int) -> list[Pair]:
        """A code's bits, in the right places of a number, are its value times a tiny factor."""
        place, bias = _PLACES[unit.dtype]
        pairs = []
        for shift, offset in ((0, 0), (0, 4), (8, 0), (8, 4)):
            codes = (word >> shift) & (0x000F000F << offset)
            # One product makes two copies: for the magnitude, and for the sign. In fp16 they
            # would overlap by a bit.
            of_size, of_sign = 1 << place - offset, 1 << 12 - offset
            both = codes * (of_size + of_sign) if place < 9 else codes * of_size | codes * of_sign
            tiny = unit.masked(both, 0x80008000 | 0x00070007 << place, 0)
            pairs.append(unit.multiply(unit.multiply(tiny, bias), scale.high))
        return pairs


def _nearest(sizes: Tensor) -> Tensor:
    """The nearest magnitudes. Ties go to an even code."""
    spacing = torch.full_like(sizes, 0.5).masked_fill_(sizes >= 2, 1).masked_fill_(sizes >= 4, 2)
    return (sizes / spacing).round_().mul_(spacing).clamp_(max=_LARGEST)


def _squared_error(sizes: Tensor) -> Tensor:
    return _nearest(sizes).sub_(sizes).square_().sum(-1, True)
