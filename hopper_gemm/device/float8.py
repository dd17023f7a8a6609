"""From fp32 to FP8, and the scale that makes a block fit."""

import functools
from collections.abc import Iterable, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int16

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import across_lanes
from hopper_gemm.plan.dtypes import FLOAT8_MAX, SHORT_NAMES
from hopper_gemm.plan.float8.blocks import LARGEST_ABSMAX, SMALLEST_SCALE


def larger(first: Float32, second: Float32) -> Float32:
    """It passes over NaN, which so spoils only its own element."""
    return ptx.compute("max", first, second)


def absmax(values: Iterable[Float32]) -> Float32:
    return functools.reduce(larger, map(cute.math.absf, values), Float32(0))


def largest_of_lanes(value: Float32, distances: Iterable[int]) -> Float32:
    return across_lanes(larger, value, distances)


def scale_for(largest: Float32, dtype: str) -> tuple[Float32, Float32]:
    """A block's scale, and its reciprocal."""
    finite = ptx.compute("min", largest, Float32(LARGEST_ABSMAX))
    scale = larger(finite * (1 / FLOAT8_MAX[dtype]), Float32(SMALLEST_SCALE))
    return scale, ptx.compute("rcp.rn", scale)


def pairs(values: Sequence[Float32], dtype: str) -> list[Int16]:
    """Rounds and saturates. NaN stays NaN."""
    instruction = f"cvt.rn.satfinite.{SHORT_NAMES[dtype]}x2"
    return [
        ptx.compute(instruction, high, low, result=Int16)
        for low, high in zip(values[::2], values[1::2], strict=True)
    ]
