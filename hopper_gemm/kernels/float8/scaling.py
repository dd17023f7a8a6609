"""A block's absmax, and the scale that makes it fit FP8. The GEMM's epilogue uses these too.

An absmax skips NaN, which so spoils only its own element.
"""

import functools
from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import across_lanes, larger, smaller
from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.float8.blocks import LARGEST_ABSMAX, SMALLEST_SCALE


def absmax(values: Iterable[Float32]) -> Float32:
    """The largest magnitude, or zero."""
    largest = Float32(0)
    for value in values:
        largest = larger(largest, cute.math.absf(value), skip_nan=True)
    return largest


def absmax_of_lanes(own: Float32, distances: Iterable[int]) -> Float32:
    """The largest absmax of the lanes that differ in these bits."""
    return across_lanes(functools.partial(larger, skip_nan=True), own, distances)


def scale_for(largest: Float32, dtype: str) -> tuple[Float32, Float32]:
    """A block's scale, and its reciprocal."""
    finite = smaller(largest, Float32(LARGEST_ABSMAX), skip_nan=True)
    scale = larger(finite * (1 / FLOAT8_MAX[dtype]), Float32(SMALLEST_SCALE), skip_nan=True)
    return scale, ptx.compute("rcp.rn", scale)
