"""From a tensor to a packed weight, by rounding to nearest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hopper_gemm.formats import FORMATS
from hopper_gemm.formats.base import Format, Rounded
from hopper_gemm.gemm.checks import check_values
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed.checks import check_rank, is_finite, packing_for
from hopper_gemm.ops.packed.chunks import Rows, pack_in_chunks


def round_weight(
    weight: Tensor, format: str, group_size: int | None, zero_points: bool | None
) -> Packed:
    check_values("weight", weight)
    check_rank("weight", weight, (2, 3), "(out, in), or (experts, out, in)")
    form, weight, depth = _format_named(format), weight.detach(), weight.shape[-1]
    usual_size = form.group_size or -1
    packing = packing_for(format, usual_size if group_size is None else group_size, depth)
    has_zeros = _has_zeros(form, zero_points)
    if not is_finite(weight):
        raise ValueError(
            "weight holds a NaN or an infinity, which no format has a code for. Replace them "
            "first: weight.nan_to_num()."
        )

    def read(rows: Rows) -> Rounded:
        # Zeros that fill a short last group change no scale.
        filled = pad(weight[rows].float(), (0, -depth % packing.group_size))
        groups = torch.unflatten(filled, -1, (packing.groups, packing.group_size))
        codes, scales, zeros = form.round(groups, weight.dtype, has_zeros)
        zeros = None if zeros is None else zeros.squeeze(-1)
        return Rounded(codes.flatten(-2)[..., :depth], scales.squeeze(-1), zeros)

    return pack_in_chunks(weight.shape, packing, weight.dtype, read)


def _format_named(format: str) -> Format:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}. Use one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[format]


def _has_zeros(form: Format, zero_points: bool | None) -> bool:
    if zero_points is None:
        return form.zero_points
    if not isinstance(zero_points, bool):
        raise TypeError(f"zero_points is {zero_points!r}. Pass True, False or None.")
    if zero_points and form.zero is None:
        raise ValueError(f"zero_points is True, and {form.name} has none. Leave it out.")
    return zero_points
