"""MXFP4: a sign, two bits of exponent and one of mantissa, with a power of two for 32 of them."""

import torch
from torch import Tensor

from hopper_gemm.formats.base import Arithmetic, Format, Pair, Rounded, Scale, Word, scale_values

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127
# Where a code's last bit goes in a number; and 2^126 or 2^14, which makes up for that one's bias.
_PLACES = {"bfloat16": (6, 0x7E807E80), "float16": (9, 0x74007400)}


class Mxfp4(Format):
    name, bits, group_size = "mxfp4", 4, 32
    has_one_group_size = True
    scale_dtypes = (torch.uint8,)

    def values(self, codes: Tensor) -> Tensor:
        exponents, mantissas = (codes >> 1 & 3).float(), (codes & 1).float()
        sizes = torch.where(exponents > 0, (2 + mantissas) * exponents.exp2() / 4, mantissas / 2)
        return torch.where(codes < 8, sizes, -sizes)

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        """The scale is the least that clips nothing. Ties go to an even code."""
        fractions, exponents = torch.frexp(groups.abs().amax(-1, True) / _MAGNITUDES[-1])
        exponents = exponents - (fractions == 0.5).int() + _EXPONENT_BIAS
        scales = exponents.clamp(0, 2 * _EXPONENT_BIAS).to(torch.uint8)
        sizes, codes = (groups / scale_values(scales)).abs_(), groups.signbit().to(torch.uint8) * 8
        for code in range(1, len(_MAGNITUDES)):
            middle = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
            codes += sizes > middle if code % 2 else sizes >= middle
        return Rounded(codes, scales)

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
            tiny = both & (0x80008000 | 0x00070007 << place)
            pairs.append(unit.multiply(unit.multiply(tiny, bias), scale.high))
        return pairs
