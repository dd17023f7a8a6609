"""What the integer formats share: codes are unsigned, and count from a zero point."""

from __future__ import annotations

import contextlib
from typing import ClassVar

from hopper_gemm.formats.base import Format, Rounded, scales_covering

with contextlib.suppress(ImportError):  # a background compiler has no torch, and only decodes
    import torch
    from torch import Tensor


class Integers(Format):
    zero: ClassVar[int]

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_points: bool) -> Rounded:
        """Zero is always among a group's values, and no weight is over half a step from one."""
        last, zeros = 2**self.bits - 1, None
        below = groups.amin(-1, True).clamp(max=0).abs().double()
        above = groups.amax(-1, True).clamp(min=0).double()
        if zero_points:
            scales = scales_covering(below + above, last, scale_dtype)
            zeros = (below / scales).round().to(torch.uint8)
        else:
            # There is one more negative step, so the scale's sign gives it to the longer side.
            longer = scales_covering(torch.maximum(below, above), self.zero, scale_dtype)
            shorter = scales_covering(torch.minimum(below, above), self.zero - 1, scale_dtype)
            sizes = torch.maximum(longer, shorter)
            scales = torch.where(above > below, -sizes, sizes)
        finite_steps = (torch.finfo(scale_dtype).max / scales.double().abs()).floor().float()
        steps = (groups / scales).round_().clamp_(-finite_steps, finite_steps)
        codes = steps.add_(self.zero if zeros is None else zeros).clamp_(0, last)
        return Rounded(codes.to(torch.uint8), scales, zeros)
