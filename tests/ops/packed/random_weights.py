"""Packed weights whose codes, scales and zero points are drawn at random."""

from typing import NamedTuple

import torch

import hopper_gemm as hg
from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.plan.packed.packing import Packing
from tests.helpers import BF16, E4M3, FP16, FP32


class Kind(NamedTuple):
    format: str
    group_size: int | None  # None: a whole row
    has_zeros: bool = False
    scale_dtype: torch.dtype = BF16

    def __str__(self):
        scales = str(self.scale_dtype).removeprefix("torch.")
        return f"{self.format}-{self.group_size}-{'zeros-' * self.has_zeros}{scales}"


INT4, MXFP4 = Kind("int4", 128, True), Kind("mxfp4", 32, scale_dtype=torch.uint8)
KINDS = [
    INT4,
    Kind("int4", 32),
    Kind("int4", 64, True, FP16),
    Kind("int8", None),
    Kind("int8", 64, True, FP16),
    Kind("fp8", 128, scale_dtype=FP32),
    MXFP4,
]


def random_weight(kind, *shape, device="cuda", exact=False):
    """An `exact` one is small multiples of 1/4, so its products with integers sum exactly."""
    *rows, depth = shape
    form, packing = (
        FORMATS[kind.format],
        Packing(kind.format, min(kind.group_size or depth, depth), depth),
    )

    def draw(low, high, cols=packing.groups):
        return torch.randint(low, high, (*rows, cols), dtype=torch.uint8, device=device)

    low, high = (120, 136) if exact and form.bits == 8 else (0, 2**form.bits)
    codes, zeros = draw(low, high, depth), draw(low, high) if kind.has_zeros else None
    if kind.format == "fp8":
        values = codes - 128.0 if exact else codes.view(E4M3).float().nan_to_num()
        codes = values.to(E4M3).view(torch.uint8)
    if kind.scale_dtype is torch.uint8:
        scales = draw(126, 129) if exact else draw(116, 128)
    elif exact:
        scales = draw(0, 5) / 4 - 0.5
    else:
        scales = 0.01 * torch.randn(*rows, packing.groups, device=device)
    return hg.PackedWeight(Packed.of(codes, scales.to(kind.scale_dtype), zeros, packing, BF16))


def meant(weight):
    """In float64, by plain PyTorch."""
    return weight._packed.reference().double()
