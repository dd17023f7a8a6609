"""The instructions that formats decode with, as `formats/base.py` lists them.

They are raw PTX: the compiler would take two instructions for `masked`, and fuse a subtraction with
the multiplication after it, which rounds differently.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int16, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.words import PACKED_KINDS, floats_in, words_of
from hopper_gemm.formats import FORMATS
from hopper_gemm.formats.base import Scale
from hopper_gemm.plan.packed.decoding import Decoding

_AND_THEN_OR = 0xEA  # the truth table of `a & b | c`
_LEAST_POWER = 0x00400000  # 2^-127, which is subnormal


@dataclass(frozen=True)
class Instructions:
    dtype: str

    def masked(self, word: Uint32, mask: int, bits: int) -> Uint32:
        return ptx.compute(
            "lop3", *_words(word, mask, bits), result=Uint32, kind="b32", last=_AND_THEN_OR
        )

    def permuted(self, low: Uint32, high: Uint32 | int, selector: int) -> Uint32:
        return ptx.compute("prmt", *_words(low, high, selector), result=Uint32, kind="b32")

    def subtract(self, first: Uint32, second: Uint32) -> Uint32:
        return self._on_pairs("sub.rn", first, second)

    def multiply(self, first: Uint32, second: Uint32 | int) -> Uint32:
        return self._on_pairs("mul.rn", first, second)

    def scaled(self, values: Uint32, scale: Scale) -> Uint32:
        if scale.low is None:
            return self.multiply(values, scale.high)
        return self._on_pairs("fma.rn", values, scale.high, self.multiply(values, scale.low))

    def as_wide(self, word: Uint32 | int) -> Float32:
        return Uint32(word).bitcast(Float32)

    def from_e4m3(self, word: Uint32) -> list[Float32]:
        pairs = [
            ptx.compute("cvt.rn.f16x2", Int16(word >> shift), result=Uint32, kind="e4m3x2")
            for shift in (0, 16)
        ]
        return [value for pair in pairs for value in floats_in(pair, "float16")]

    def rounded(self, low: Float32, high: Float32) -> Uint32:
        return words_of([low, high], self.dtype)[0]

    def scale(self, stored: Uint32, dtype: str) -> Scale:
        """From a scale's bits. The compiler drops the forms that a format does not use."""
        if dtype == "uint8":
            wide = self.as_wide(cutlass.max(stored << 23, Uint32(_LEAST_POWER)))
            return Scale(wide, self.rounded(wide, wide), None)
        wide = floats_in(stored, dtype)[0]
        if dtype == self.dtype:
            return Scale(wide, self.permuted(stored, 0, 0x1010), None)
        high = self.rounded(wide, wide)
        lost = wide - floats_in(high, self.dtype)[0]
        return Scale(wide, high, self.rounded(lost, lost))

    def _on_pairs(self, instruction: str, *pairs: Any) -> Uint32:
        kind = PACKED_KINDS[self.dtype]
        return ptx.compute(instruction, *_words(*pairs), result=Uint32, kind=kind)


def decode(decoding: Decoding, dtype: str, word: Uint32, factors: list[Uint32]) -> list[Uint32]:
    """A word's pairs of weights, given the bits of their group's factors."""
    form, unit, (scale, *zeros) = FORMATS[decoding.format], Instructions(dtype), factors
    zero = zeros[0] if zeros else form.zero or 0
    return form.decode(unit, word, unit.scale(scale, decoding.scale_dtype), zero)


def _words(*values: Any) -> list[Uint32]:
    return [Uint32(value) for value in values]
