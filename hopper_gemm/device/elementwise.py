"""Arithmetic on single values, mostly fp32.

What is raw PTX here names one instruction exactly, with its rounding and its way with NaN, so that
neither speed nor bits depend on the compiler's choice.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from hopper_gemm.device import ptx

_TAU_IN_FP32 = 6.2831854820251465


def either(condition: cutlass.Boolean, chosen: Any, other: Any) -> Any:
    """A select, which `plan.integers.select` cannot be for Inf and NaN. Numbers become fp32."""
    chosen, other = (Float32(x) if isinstance(x, int | float) else x for x in (chosen, other))
    return type(chosen)(cutlass.select_(condition, chosen, other))


def larger(first: Float32, second: Float32, *, skip_nan: bool = False) -> Float32:
    """The maximum. It is NaN if either is, as in PyTorch; with `skip_nan`, only if both are."""
    return ptx.compute("max" if skip_nan else "max.NaN", first, second)


def smaller(first: Float32, second: Float32, *, skip_nan: bool = False) -> Float32:
    """The minimum, with NaN as in `larger`."""
    return ptx.compute("min" if skip_nan else "min.NaN", first, second)


def exp(value: Float32) -> Float32:
    """The fast exponential, which flushes subnormal results to zero."""
    return ptx.compute("ex2.approx.ftz", value * math.log2(math.e))


def sin(value: Float32) -> Float32:
    """The fast sine: within 2e-6, for angles up to 1e7."""
    return ptx.compute("sin.approx", _within_a_turn(value))


def cos(value: Float32) -> Float32:
    """The fast cosine, as accurate as `sin`."""
    return ptx.compute("cos.approx", _within_a_turn(value))


def _within_a_turn(angle: Float32) -> Float32:
    """The angle, less its whole turns. A turn is subtracted in two parts, to keep 48 bits."""
    turns = ptx.compute("cvt.rni.f32", angle * (1 / math.tau))
    for part in (_TAU_IN_FP32, math.tau - _TAU_IN_FP32):
        angle = ptx.compute("fma.rn", turns, Float32(-part), angle)
    return angle


def divide(numerator: Float32, denominator: Float32) -> Float32:
    """The fast quotient: within two units in the last place, over the whole range."""
    return ptx.compute("div.full", numerator, denominator)


def across_lanes(
    combine: Callable[..., Float32], value: Float32, distances: Iterable[int] = (1, 2, 4, 8, 16)
) -> Float32:
    """Combines the values of lanes that differ in these bits: by default, the whole warp's."""
    for distance in distances:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def sum_of_warp(count: Uint32) -> Uint32:
    """The sum of an integer over all lanes."""
    return Uint32(cute.arch.warp_redux_sync(Int32(count), "add"))


def sum_up_to_lane(count: Uint32) -> Uint32:
    """The sum of an integer over this lane and those before it."""
    lane = Uint32(cute.arch.lane_idx())
    for distance in (1, 2, 4, 8, 16):
        count += Uint32(cute.arch.shuffle_sync(count, lane - distance)) * (lane >= distance)
    return count
