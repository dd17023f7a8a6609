"""fp32 as a sum of three bf16 terms, so that bf16 tensor cores can multiply it.

With `x = high + middle + low`, six of the nine products matter to fp32. Terms are truncated, not
rounded: all then have the sign of `x`, so a product that overflows is Inf.

An Inf must meet no term that is zero unless its whole value is. So only `low` keeps it, since that
is multiplied by `high` alone, and the other two saturate.
"""

from collections.abc import Sequence

from cutlass import Float32, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.words import floats_in

HIGH, MIDDLE, LOW = range(3)
# A term of A and one of B, smallest product first: the tensor cores truncate as they add.
PRODUCTS = (
    (LOW, HIGH),
    (HIGH, LOW),
    (MIDDLE, MIDDLE),
    (MIDDLE, HIGH),
    (HIGH, MIDDLE),
    (HIGH, HIGH),
)

_LEAST_BF16, _LEAST_FP32 = 2.0**-133, 2.0**-149


def split_terms(values: Sequence[Float32]) -> list[list[Uint32]]:
    """The values' high terms, then their middle and their low ones, two to a word."""
    rests, terms = list(map(_kept_from_zero, values)), []
    for rounding in ("rz.satfinite", "rz.satfinite", "rz"):
        words = [
            ptx.compute(f"cvt.{rounding}.bf16x2", second, first, result=Uint32)
            for first, second in zip(rests[::2], rests[1::2], strict=True)
        ]
        taken = [value for word in words for value in floats_in(word, "bfloat16")]
        rests = [rest - value for rest, value in zip(rests, taken, strict=True)]
        terms.append(words)
    return terms


def _kept_from_zero(value: Float32) -> Float32:
    """The value, or the least bf16 where it is smaller but not zero: Inf times it is Inf."""
    raised = ptx.compute("abs", value) * (_LEAST_BF16 / _LEAST_FP32)
    least = ptx.compute("min", raised, Float32(_LEAST_BF16))  # zero for zero alone
    result: Float32 = ptx.compute("max.NaN.xorsign.abs", value, least)
    return result
