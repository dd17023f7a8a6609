"""What the integer formats share: codes are unsigned, and count from a zero point."""

from typing import ClassVar

import torch
from torch import Tensor

from hopper_gemm.formats.base import Format, Rounded, scales_covering


class Integers(Format):
    zero: ClassVar[int]

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        last, zeros = 2**self.bits - 1, None
        if zero_points:  # zero itself is always among the values
            least, most = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
            scales = scales_covering(most / 2 - least / 2, last / 2, scale_dtype)
            zeros = (-least / scales).round().to(torch.uint8)
        else:
            scales = scales_covering(groups.abs().amax(-1, True), last - self.zero, scale_dtype)
        codes = (groups / scales).round_().add_(self.zero if zeros is None else zeros)
        return Rounded(codes.clamp_(0, last).to(torch.uint8), scales, zeros)
