"""fp32 as a sum of three bf16 terms, so that bf16 tensor cores can multiply it.

With `x = high + middle + low`, six of the nine products matter to fp32. Each operand is written six
times along K, one term at a time, and a single GEMM then adds up those products, smallest first.
Terms are truncated, not rounded: all then have the sign of `x`, so a product that overflows is Inf.
"""

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Uint16, Uint32

# `lead` is `high`, but keeps Inf and NaN. They are zero in the other terms, so that they enter one
# product only: Inf times a zero `low` would be NaN.
_ORDER = {
    "a": ("low", "high", "middle", "middle", "high", "lead"),
    "b": ("high", "low", "middle", "high", "middle", "lead"),
}
_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_DROPPED_BITS = 16


def split_terms(values: cute.Tensor, operand: str) -> list[cute.Tensor]:
    """The six runs of terms for operand "a" or "b"."""
    terms = {name: cute.make_rmem_tensor(values.shape, BFloat16) for name in _ORDER[operand]}
    for index in range(cute.size(values)):
        bits = values[index].bitcast(Uint32)
        magnitude = bits & _MAGNITUDE
        is_finite = magnitude < _INFINITY
        # Dropping bits must turn neither a NaN into Inf, nor a subnormal into zero (Inf * 0).
        is_sticky = (magnitude > _INFINITY) | ((magnitude > 0) & (magnitude >> _DROPPED_BITS == 0))
        terms["lead"][index] = _upper_half(bits | (Uint32(is_sticky) << _DROPPED_BITS))
        rest = (bits * is_finite).bitcast(Float32)  # zero for Inf and NaN
        for name in ("high", "middle", "low"):
            terms[name][index] = _upper_half(rest.bitcast(Uint32))
            rest -= terms[name][index].to(Float32)
    return [terms[name] for name in _ORDER[operand]]


def _upper_half(bits: Uint32) -> BFloat16:
    return Uint16(bits >> _DROPPED_BITS).bitcast(BFloat16)
