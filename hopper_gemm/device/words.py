"""Floats in registers: a word has one fp32 or two of 16 bits, and half a word two FP8."""

from collections.abc import Sequence

from cutlass import Float16, Float32, Int16, Uint16, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.plan.dtypes import SHORT_NAMES

PACKED_KINDS = {"bfloat16": "bf16x2", "float16": "f16x2", "float32": "f32"}


def floats_in(word: Uint32, dtype: str) -> list[Float32]:
    """The values in a word, lowest first, as fp32."""
    if dtype == "float32":
        return [word.bitcast(Float32)]
    if dtype == "bfloat16":
        return [((word >> shift) << 16).bitcast(Float32) for shift in (0, 16)]
    return [Uint16(word >> shift).bitcast(Float16).to(Float32) for shift in (0, 16)]


def words_of(values: Sequence[Float32], dtype: str) -> list[Uint32]:
    """Rounds values to `dtype`, and packs them into words."""
    if dtype == "float32":
        return [value.bitcast(Uint32) for value in values]
    return [
        ptx.compute(f"cvt.rn.{PACKED_KINDS[dtype]}", high, low, result=Uint32)
        for low, high in zip(values[::2], values[1::2], strict=True)
    ]


def float8_pairs(values: Sequence[Float32], dtype: str) -> list[Int16]:
    """Rounds and saturates to FP8, two values to 16 bits. NaN stays NaN."""
    instruction = f"cvt.rn.satfinite.{SHORT_NAMES[dtype]}x2"
    return [
        ptx.compute(instruction, high, low, result=Int16)
        for low, high in zip(values[::2], values[1::2], strict=True)
    ]
