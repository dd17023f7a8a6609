"""Floats as they lie in 32-bit registers: one fp32, or two of 16 bits."""

from collections.abc import Sequence

from cutlass import Float16, Float32, Uint16, Uint32

from hopper_gemm.device import ptx

PACKED_KINDS = {"bfloat16": "bf16x2", "float16": "f16x2", "float32": "f32"}


def floats_in(word: Uint32, dtype: str) -> list[Float32]:
    if dtype == "float32":
        return [word.bitcast(Float32)]
    if dtype == "bfloat16":
        return [(word >> shift << 16).bitcast(Float32) for shift in (0, 16)]
    return [Uint16(word >> shift).bitcast(Float16).to(Float32) for shift in (0, 16)]


def words_of(values: Sequence[Float32], dtype: str) -> list[Uint32]:
    if dtype == "float32":
        return [value.bitcast(Uint32) for value in values]
    return [
        ptx.compute(f"cvt.rn.{PACKED_KINDS[dtype]}", high, low, result=Uint32)
        for low, high in zip(values[::2], values[1::2], strict=True)
    ]
