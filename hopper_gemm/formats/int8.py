"""Integers of eight bits."""

from hopper_gemm.formats.base import Arithmetic, Pair, Scale, Word
from hopper_gemm.formats.integers import Integers

_BASE = 0x4B000000  # 2^23, whose last bit is worth one


class Int8(Integers):
    name, bits, zero = "int8", 8, 128

    def decode(self, unit: Arithmetic, word: Word, scale: Scale, zero: Word | int) -> list[Pair]:
        """In fp32, since bf16 has too few bits to take a code as it is."""
        codes = [unit.as_wide(unit.permuted(word, _BASE, 0x7650 + byte)) for byte in range(4)]
        weights = [(code - unit.as_wide(zero | _BASE)) * scale.wide for code in codes]
        return [unit.rounded(*weights[first::2]) for first in (0, 1)]
