"""`scaled_mm`."""

from typing import Any

import torch

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.gemm.checks import check_type, check_types, split_pair
from hopper_gemm.gemm.request import Operand
from hopper_gemm.ops.matmul.matmul import with_epilogue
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
    scale_up = None
    if up is not None and scale_b is not None:
        scale_b, scale_up = split_pair("scale_b", scale_b)
        if scale_up is None:
            raise TypeError("b is a pair, and scale_b is not. Pass the scales of each weight.")
    is_scaled = scale_a is not None or scale_b is not None
    left, right = _operand("a", a, scale_a, is_scaled), _operand("b", b, scale_b, is_scaled)
    if up is not None:
        right.partner = _operand("b", up, scale_up, is_scaled)
    if bias is not None:
        check_type("bias", bias)
        epilogue = Bias(bias) if epilogue is None else Bias(bias) >> epilogue
    flattened = ("", [], []) if epilogue is None else flatten(epilogue)
    return with_epilogue(left, right, flattened, out, out_dtype, config, bool(use_fast_accum))


def _operand(name: str, data: Tensor, scales: Any, is_scaled: bool) -> Operand:
    """The kernel scales both operands or neither, so where the other has scales, None becomes 1."""
    if scales is None:
        return Operand(data, data.new_ones((), dtype=torch.float32) if is_scaled else None)
    if not isinstance(scales, Tensor):
        check_type(f"scale_{name}", scales)
    return Operand(data, scales)
