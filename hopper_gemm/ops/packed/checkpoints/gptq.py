"""GPTQ, as AutoGPTQ and GPTQModel store it: codes in words along K, and zero points along N."""

import torch
from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed.checkpoints import parts
from hopper_gemm.ops.packed.checks import (
    FLOAT_SCALES,
    check_rank,
    check_scale_values,
    check_shape,
    check_stored,
)

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bits: int,
    group_size: int | None,
    checkpoint_format: str,
) -> Packed:
    parts.check_bits("bits", bits)
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"checkpoint_format is {checkpoint_format!r}. Use a checkpoint in 'gptq' or 'gptq_v2'."
        )
    check_stored("qweight", qweight, [torch.int32])
    check_stored("qzeros", qzeros, [torch.int32], qweight.device)
    check_stored("scales", scales, FLOAT_SCALES, qweight.device)
    check_rank("qweight", qweight, [2], f"(in / {32 // bits}, out)")
    check_rank("scales", scales, [2], "(groups, out)")
    depth, count, groups = len(qweight) * 32 // bits, qweight.shape[1], len(scales)
    reason = f"a qweight of {tuple(qweight.shape)} with bits={bits}"
    check_shape("scales", scales, (groups, count), reason)
    reason += f", and scales of {tuple(scales.shape)}"
    check_shape("qzeros", qzeros, (groups, parts.words_for(count, bits)), reason)
    check_scale_values("scales", scales)
    if g_idx is not None:
        parts.check_group_indices("g_idx", g_idx, "qweight", depth, qweight.device)
    packing = parts.grouping(f"int{bits}", depth, groups, group_size, "scales", g_idx)
    order = parts.order_of("g_idx", g_idx, "scales", packing)
    if checkpoint_format == "gptq":
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        qzeros = qzeros + _ONE_IN_EACH_FIELD[bits]
    zeros = parts.fields(qzeros, bits)[:, :count].T
    by_row = qweight.T
    return parts.repack(
        lambda rows: parts.fields(by_row[rows], bits), scales.T, packing, zeros, order
    )
