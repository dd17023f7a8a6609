"""`PackedWeight` and `quantize_weight`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed.product import dequantized
from hopper_gemm.plan.packed.packing import Packing


class PackedWeight:
    """A weight in 4 or 8 bits, for `linear` and `moe`."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return dequantized(self._packed, dtype or self._packed.dtype)


def quantize_weight(
    weight: Tensor, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> PackedWeight:
    """Rounds a weight to the nearest values of a format."""
    form, depth = FORMATS[format], weight.shape[-1]
    packing = Packing(format, min(group_size or form.group_size or depth, depth), depth)
    groups = pad(weight.detach().float(), (0, -depth % packing.group_size))
    rounded = form.round(groups.unflatten(-1, (packing.groups, -1)), weight.dtype, zero_points)
    zeros = None if rounded.zeros is None else rounded.zeros.squeeze(-1)
    codes = rounded.codes.flatten(-2)[..., :depth]
    return PackedWeight(Packed.of(codes, rounded.scales.squeeze(-1), zeros, packing, weight.dtype))
