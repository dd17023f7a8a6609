"""Integers of four bits, as in GPTQ, AWQ and compressed-tensors."""

from hopper_gemm.formats.base import Arithmetic, Pair, Scale, Word
from hopper_gemm.formats.integers import Integers

# 128 and 1024, in both halves: the numbers whose last bit is worth one.
_BASES = {"bfloat16": 0x43004300, "float16": 0x64006400}


class Int4(Integers):
    name, bits, group_size, zero = "int4", 4, 128, 8
    zero_points = True

    def decode(self, unit: Arithmetic, word: Word, scale: Scale, zero: Word | int) -> list[Pair]:
        base = _BASES[unit.dtype]
        codes = [unit.masked(word >> shift, 0x000F000F, base) for shift in (0, 4, 8, 12)]
        return [unit.scaled(unit.subtract(x, zero * 0x00010001 + base), scale) for x in codes]
