"""compressed-tensors: signed integers, bare or in words along K; FP8; and MXFP4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed import checks
from hopper_gemm.ops.packed.checkpoints import mxfp4, parts
from hopper_gemm.ops.packed.checks import FLOAT_SCALES, check_shape, check_stored, is_within
from hopper_gemm.ops.packed.chunks import Rows
from hopper_gemm.plan.integers import ceil_div

_BLOCK = 128
_FP8 = torch.float8_e4m3fn


def read(
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    g_idx: Tensor | None,
    weight_shape: Tensor | Sequence[int] | None,
    num_bits: int | None,
    group_size: int | None,
) -> Packed:
    check_stored("weight", weight, (torch.int32, torch.int8, _FP8, torch.uint8))
    checks.check_rank("weight", weight, [2], "a matrix, and join experts with PackedWeight.stack")
    bits, depth = _bits_and_depth(weight, _as_sizes(weight_shape), num_bits)
    if g_idx is not None:
        parts.check_group_indices("weight_g_idx", g_idx, "weight", depth, weight.device)
        if not g_idx.is_meta and is_within(g_idx, -1, -1):  # as a layer is initialised
            g_idx = None
    if weight.dtype in (_FP8, torch.uint8) and zero_point is not None:
        _check_symmetric(zero_point)
        zero_point = None
    if weight.dtype is torch.uint8:
        return _read_mxfp4(weight, scale, g_idx, group_size)

    check_stored("weight_scale", scale, FLOAT_SCALES, weight.device)
    checks.check_scale_values("weight_scale", scale)
    scales, is_by_block = _by_row(scale, len(weight), depth)
    group_size = _BLOCK if is_by_block and group_size is None else group_size
    format = "fp8" if weight.dtype is _FP8 else f"int{bits}"
    packing = parts.grouping(format, depth, scales.shape[1], group_size, "weight_scale", g_idx)
    order = parts.order_of("weight_g_idx", g_idx, "weight_scale", packing)
    zeros = None if zero_point is None else _zeros(zero_point, scale, len(weight), depth, bits)
    if weight.dtype is _FP8:
        checks.check_fp8_values("weight", weight.detach())
    elif weight.dtype is torch.int8:
        _check_signed("weight", weight, bits)

    def codes_of(rows: Rows) -> Tensor:
        chunk = weight.detach()[rows]
        return _unsigned(chunk, bits) if chunk.dtype is torch.int8 else parts.fields(chunk, bits)

    return parts.repack(codes_of, scales, packing, zeros, order)


def _as_sizes(weight_shape: Tensor | Sequence[int] | None) -> tuple[int, int] | None:
    if weight_shape is None:
        return None
    if isinstance(weight_shape, Tensor) and not weight_shape.is_meta:
        weight_shape = weight_shape.tolist()
    match weight_shape:
        case [int(count), int(depth)] if count >= 0 and depth >= 0:
            return count, depth
    raise ValueError(f"weight_shape is {weight_shape!r}. Pass two integers: (out, in).")


def _bits_and_depth(
    weight: Tensor, sizes: tuple[int, int] | None, num_bits: int | None
) -> tuple[int, int]:
    """Only the weight's K tells whether int32s hold codes of 4 or 8 bits."""
    if num_bits is not None:
        parts.check_bits("num_bits", num_bits)
    possible = {_FP8: [8], torch.uint8: [4]}.get(weight.dtype, [4, 8])
    if num_bits is not None and num_bits not in possible:
        raise ValueError(f"num_bits is {num_bits}, and weight is {weight.dtype}. Leave it out.")
    if num_bits is not None or weight.dtype is torch.int8:
        possible = [num_bits or 8]

    def codes_in_element(bits: int) -> int:
        return 1 if weight.dtype is torch.int8 else 8 * weight.itemsize // bits

    if sizes is not None:
        count, depth = sizes
        possible = [
            x for x in possible if weight.shape == (count, ceil_div(depth, codes_in_element(x)))
        ]
    if not possible:
        raise ValueError(
            f"weight is {tuple(weight.shape)} of {weight.dtype}, which does not hold a "
            f"weight_shape of {sizes} in {num_bits or '4 or 8'} bits. Pass the tensors of one "
            "layer, from a checkpoint of 4 or 8 bits."
        )
    if len(possible) > 1:
        raise ValueError(
            "weight is packed in int32s, which may hold codes of 4 or 8 bits. Pass weight_shape, "
            "or the num_bits of the checkpoint's config."
        )
    return possible[0], sizes[1] if sizes else weight.shape[1] * codes_in_element(possible[0])


def _check_symmetric(zero_point: Tensor) -> None:
    check_stored("weight_zero_point", zero_point, (_FP8, torch.int8, torch.uint8, *FLOAT_SCALES))
    if not is_within(zero_point.float(), 0, 0):
        raise ValueError(
            "weight_zero_point is not all zeros, and FP8 and MXFP4 have no zero points. Use a "
            "symmetric checkpoint."
        )


def _read_mxfp4(
    weight: Tensor, scale: Tensor, g_idx: Tensor | None, group_size: int | None
) -> Packed:
    if isinstance(scale, Tensor) and scale.dtype is _FP8:
        raise ValueError(f"weight_scale is {_FP8}, so this is NVFP4. Use a checkpoint in MXFP4.")
    if g_idx is not None:
        raise ValueError("weight_g_idx is given for MXFP4. Use a checkpoint without one.")
    if group_size is not None:
        checks.packing_for("mxfp4", group_size, 2 * weight.shape[1])
    return mxfp4.read(weight, scale, ("weight", "weight_scale"))


def _by_row(scale: Tensor, count: int, depth: int) -> tuple[Tensor, bool]:
    """Scales, or zero points of their shape, as N x groups; and whether they were by block."""
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(count, 1), False
    if scale.dim() in (1, 2) and len(scale) == count:
        return scale if scale.dim() == 2 else scale[:, None], False
    blocks = ceil_div(count, _BLOCK), ceil_div(depth, _BLOCK)
    if scale.shape == blocks:
        return scale.repeat_interleave(_BLOCK, 0)[:count], True
    raise ValueError(
        f"weight_scale is {tuple(scale.shape)}, for a weight of {count, depth}. Pass one scale, "
        f"({count}, groups) of them, or {blocks} for blocks of {_BLOCK} x {_BLOCK}."
    )


def _zeros(zero_point: Tensor, scale: Tensor, count: int, depth: int, bits: int) -> Tensor:
    """As N x groups. They are stored in words along N, or as int8s like the scales."""
    name, reason = "weight_zero_point", f"a weight_scale of {tuple(scale.shape)}"
    check_stored(name, zero_point, (torch.int32, torch.int8), scale.device)
    if zero_point.dtype is torch.int32:
        groups = _by_row(scale, count, depth)[0].shape[1]
        shape = parts.words_for(count, bits), groups
        check_shape(name, zero_point, shape, f"{reason} and {bits} bits")
        return parts.fields(zero_point.T, bits)[:, :count].T
    if zero_point.numel() != 1 or scale.numel() != 1:
        check_shape(name, zero_point, scale.shape, reason)
    _check_signed(name, zero_point, bits)
    return _by_row(_unsigned(zero_point, bits), count, depth)[0]


def _check_signed(name: str, signed: Tensor, bits: int) -> None:
    half = 2 ** (bits - 1)
    if not is_within(signed, -half, half - 1):
        raise ValueError(
            f"{name} holds values outside {-half} to {half - 1}. Pass the num_bits of the "
            "checkpoint's config."
        )


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    """With the offset that the library adds when it packs words. The sum wraps."""
    codes: Tensor = signed.view(torch.uint8) + 2 ** (bits - 1)
    return codes
