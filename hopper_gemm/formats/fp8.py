"""FP8, with four bits of exponent and three of mantissa."""

from __future__ import annotations

import contextlib

from hopper_gemm.formats.base import (
    Arithmetic,
    Format,
    Pair,
    Rounded,
    Scale,
    Word,
    neighbours,
    scales_covering,
)
from hopper_gemm.plan.dtypes import FLOAT8_MAX

with contextlib.suppress(ImportError):  # a background compiler has no torch, and only decodes
    import torch
    from torch import Tensor

_LARGEST = FLOAT8_MAX["float8_e4m3fn"]


class Fp8(Format):
    name, bits = "fp8", 8

    def values(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        scales = scales_covering(groups.abs().amax(-1, True), _LARGEST, scale_dtype)
        overflows = scales.double() * _LARGEST > torch.finfo(scale_dtype).max
        scales = torch.where(overflows, neighbours(scales, -1), scales)
        codes = (groups / scales).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
        return Rounded(codes.view(torch.uint8), scales)

    def decode(self, unit: Arithmetic, word: Word, scale: Scale, zero: Word | int) -> list[Pair]:
        weights = [value * scale.wide for value in unit.from_e4m3(word)]
        return [unit.rounded(*weights[first::2]) for first in (0, 1)]
