"""MXFP4, as gpt-oss stores it: two codes in each byte along K, the low one first."""

import torch
from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed import checks
from hopper_gemm.ops.packed.checkpoints import parts

_GROUP_SIZE = 32
_GROUP_BYTES = 16


def read(blocks: Tensor, scales: Tensor, names: tuple[str, str] = ("blocks", "scales")) -> Packed:
    blocks_name, scales_name = names
    checks.check_stored(blocks_name, blocks, (torch.uint8, torch.float4_e2m1fn_x2))
    checks.check_stored(scales_name, scales, (torch.uint8, torch.float8_e8m0fnu), blocks.device)
    checks.check_rank(scales_name, scales, (2, 3), "(out, in / 32), or (experts, out, in / 32)")
    blocks, scales = blocks.view(torch.uint8), scales.view(torch.uint8)
    *rows, groups = scales.shape
    is_flat = blocks.dim() <= scales.dim()
    shape = (*rows, groups * _GROUP_BYTES) if is_flat else (*rows, groups, _GROUP_BYTES)
    reason = f"{scales_name} of {tuple(scales.shape)}, one for each {_GROUP_SIZE} weights"
    checks.check_shape(blocks_name, blocks, shape, reason)
    checks.check_scale_values(scales_name, scales)
    packing = checks.packing_for("mxfp4", _GROUP_SIZE, groups * _GROUP_SIZE)
    return parts.repack(
        lambda index: parts.fields(blocks[index].flatten(len(rows)), 4), scales, packing
    )
