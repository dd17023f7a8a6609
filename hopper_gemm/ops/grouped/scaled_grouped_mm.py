"""`scaled_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import Chain, Epilogue
from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.epilogues.scale import ColumnScale
from hopper_gemm.gemm.checks import check_tensor, check_types
from hopper_gemm.ops.grouped.grouped_mm import check_form, pieces_for, shaped_bias, with_pieces
from hopper_gemm.plan.config import Config


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
    epilogue: Epilogue | Chain | None = None,
    config: Config | None = None,
) -> Any:
    """`torch._scaled_grouped_mm`: `grouped_mm` of FP8 operands, each times its fp32 scales.

    Args:
        scale_a, scale_b: one number; or, as in PyTorch, one for each row of `a` and each column of
            `b`: (M,) and (N,) for a matrix, (G, M) and (G, N) for one of each group, and (G * M,)
            and (G * N,) for groups along K. With groups of rows they may also be of blocks, shaped
            as `scaled_mm`'s are, with a first axis of G for `b`. DeepSeek's are (M, K / 128) and
            (G, K / 128, N / 128).
        a, b, offs, bias, epilogue, config: as for `grouped_mm`.
        scale_result, out_dtype, use_fast_accum: as for `scaled_mm`.
    """
    check_types(a, b, None, out_dtype, config)
    check_form(a, b, offs)
    for name, operand, scales in (("a", a, scale_a), ("b", b, scale_b)):
        check_tensor(f"scale_{name}", scales)
        if operand.dtype not in FLOAT8_NAMES:
            raise RuntimeError(f"{name} is {operand.dtype}. Pass FP8, or use grouped_mm.")
        if scales.dtype != torch.float32 or scales.device != operand.device:
            raise RuntimeError(
                f"scale_{name} is {scales.dtype}, on {scales.device}. Pass a float32 tensor on "
                f"{operand.device}."
            )
    if scale_result is not None:
        raise NotImplementedError(
            "scale_result is not supported. To multiply the result, pass "
            "epilogue=ColumnScale(scale)."
        )
    pieces = pieces_for(None if bias is None else shaped_bias(bias, a, offs), epilogue)
    options = out_dtype, config, bool(use_fast_accum)
    if (a.dim(), b.dim()) == (2, 3):  # the engine tells the kinds of scale apart
        of_a = scale_a.unsqueeze(1) if scale_a.dim() == 1 else scale_a
        of_b = scale_b.unsqueeze(1) if scale_b.dim() == 2 else scale_b
        return with_pieces(a, b, offs, (of_a, of_b), pieces, *options)
    groups = a.shape[0] if offs is None else offs.shape[0]
    of_rows = _of_lines("scale_a", scale_a, groups, a.shape[-2], a.dim(), b.dim())
    of_cols = _of_lines("scale_b", scale_b, groups, b.shape[-1], b.dim(), a.dim())
    scaling = [ColumnScale(of_rows.mT), ColumnScale(of_cols)]
    return with_pieces(a, b, offs, (), [*scaling, *pieces], *options)


def _of_lines(
    name: str, scales: Tensor, groups: int, lines: int, rank: int, other_rank: int
) -> Tensor:
    """An operand's scales, as (groups or 1, 1, lines or 1)."""
    if scales.numel() == 1:
        return scales.reshape(1, 1, 1)
    is_cut = rank < other_rank
    wanted = (lines,) if is_cut else (groups, lines) if rank == 3 else (groups * lines,)
    if scales.shape != wanted:
        raise RuntimeError(
            f"{name} is {tuple(scales.shape)}. Pass {wanted}, or one number. Only groups of rows "
            "take scales of blocks."
        )
    return scales.reshape(1 if is_cut else groups, 1, lines)
