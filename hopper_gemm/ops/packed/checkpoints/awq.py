"""AWQ's GEMM layout: codes and zero points of four bits, interleaved in words along N."""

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
from hopper_gemm.ops.packed.chunks import Rows


def read(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None) -> Packed:
    check_stored("qweight", qweight, [torch.int32])
    check_stored("qzeros", qzeros, [torch.int32], qweight.device)
    check_stored("scales", scales, FLOAT_SCALES, qweight.device)
    check_rank("qweight", qweight, [2], "(in, out / 8)")
    check_rank("scales", scales, [2], "(groups, out)")
    (depth, words), groups = qweight.shape, len(scales)
    reason = f"a qweight of {tuple(qweight.shape)} in AWQ's GEMM layout"
    check_shape("scales", scales, (groups, 8 * words), reason)
    check_shape("qzeros", qzeros, (groups, words), f"{reason}, and scales of {tuple(scales.shape)}")
    check_scale_values("scales", scales)
    packing = parts.grouping("int4", depth, groups, group_size, "scales", None)

    def codes_of(rows: Rows) -> Tensor:
        return _by_row(qweight[:, rows[0].start // 8 : rows[0].stop // 8])

    return parts.repack(codes_of, scales.T, packing, _by_row(qzeros))


def _by_row(words: Tensor) -> Tensor:
    """Of eight rows, a word has the even ones in its low half, and the odd ones above."""
    halves = torch.unflatten(parts.fields(words, 4), -1, (words.shape[-1], 2, 4))
    return halves.mT.flatten(-3).T
