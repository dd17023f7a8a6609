"""`rms_norm`."""

import torch
from torch import Tensor


def normalize(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * (offset + weight)` over the last axis, rounded to `dtype`."""
    wide = x.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide if weight is None else wide * (offset + weight.float())).to(dtype)
