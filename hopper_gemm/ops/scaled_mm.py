"""`scaled_mm`."""

from typing import Any

import torch

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue, pieces_of
from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.gemm.checks import check_type, check_types, split_pair
from hopper_gemm.ops.matmul import with_epilogue
from hopper_gemm.plan.config import Config

Tensor = torch.Tensor


def scaled_mm(
    a: Tensor,
    b: Tensor | tuple[Tensor, Tensor],
    scale_a: Tensor | None = None,
    scale_b: Tensor | tuple[Tensor, Tensor] | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
    scale_result: None = None,
    out: Tensor | None = None,
    epilogue: Epilogue | Chain | None = None,
    config: Config | None = None,
) -> Any:
    """`torch._scaled_mm`: `(a * scale_a) @ (b * scale_b) + bias`, for FP8 matrices of any layout.

    Args:
        a, b: (M, K) and (K, N), each e4m3 or e5m2. A gated epilogue also takes a pair as `b`.
        scale_a, scale_b: fp32, with any strides; for a pair, a pair. Each has a scale for the
            tensor, for each row of `a` or column of `b`, or for each block of 1x128 (in `b`,
            128x1), 128x128 or 256x256. Its shape says which. None stands for 1.
        out_dtype: bf16, fp16, fp32, or FP8, which saturates.
        use_fast_accum: leaves the sums in the tensor cores, which keep about 14 bits. Scales that
            change along K always promote them to fp32.
        scale_result: refused, since PyTorch's backends disagree on what it means.
        out, epilogue, config: as for `matmul`. The epilogue comes after the scales and the bias.
    """
    b, up = split_pair("b", b)
    b = check_types(a, b, out, out_dtype, config)
    for name, operand in (("a", a), ("b", b)):
        if operand.dtype not in FLOAT8_NAMES or operand.dim() != 2:
            raise RuntimeError(
                f"{name} is {operand.dtype}, {tuple(operand.shape)}. Pass an FP8 matrix, such as "
                "quantize makes, or use matmul."
            )
    if scale_result is not None:
        raise NotImplementedError(
            "scale_result is not supported. To multiply the result, pass "
            "epilogue=ColumnScale(scale); for FP8 with scales of its own, epilogue=Quantize()."
        )
    scales: list[Any] = []
    if scale_a is not None or scale_b is not None:
        first, second = (scale_b, None) if up is None else split_pair("scale_b", scale_b)
        if up is not None and first is not None and second is None:
            raise TypeError("b is a pair, and scale_b is not. Pass the scales of each weight.")
        named = [("scale_a", scale_a), ("scale_b", first), ("scale_b", second)]
        for name, scale in named[: 2 if up is None else 3]:
            scales.append(a.new_ones((), dtype=torch.float32) if scale is None else scale)
            check_type(name, scales[-1])
    pieces = () if epilogue is None else pieces_of(epilogue)
    if bias is not None:
        check_type("bias", bias)
        pieces = (Bias(bias), *pieces)
    fast_accum = bool(use_fast_accum)
    return with_epilogue(a, b, up, out, out_dtype, Chain(pieces), config, scales, fast_accum)
