"""The operations of an epilogue's program, on fp32 values."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from hopper_gemm.device import ptx
from hopper_gemm.plan.program import LEAVES, Node


def either(condition: cutlass.Boolean, chosen: Any, other: Any) -> Any:
    """A select, which `plan.schedule.select` cannot be for Inf and NaN. Numbers become fp32."""
    chosen, other = (Float32(x) if isinstance(x, int | float) else x for x in (chosen, other))
    return type(chosen)(cutlass.select_(condition, chosen, other))


def across_lanes(
    combine: Callable[..., Float32], value: Float32, distances: Iterable[int] = (1, 2, 4, 8, 16)
) -> Float32:
    """Combines the values of lanes that differ in these bits: by default, the whole warp's."""
    for distance in distances:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def _instruction(name: str) -> Callable[..., Float32]:
    return lambda *values: ptx.compute(name, *values)


def _comparison(compare: Callable[[Float32, Float32], cutlass.Boolean]) -> Callable[..., Float32]:
    return lambda left, right: either(compare(left, right), 1, 0)


def _exp(value: Float32) -> Float32:
    return ptx.compute("ex2.approx.ftz", value * math.log2(math.e))


OPERATIONS: dict[str, Callable[..., Float32]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _instruction("div.full"),
    "neg": operator.neg,
    "abs": cute.math.absf,
    "max": _instruction("max.NaN"),
    "min": _instruction("min.NaN"),
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "eq": _comparison(operator.eq),
    "ne": lambda left, right: 1 - OPERATIONS["eq"](left, right),
    "where": lambda value, condition, other: either(condition == 0, other, value),
    "exp": _exp,
    "log": cute.math.log,
    "sqrt": _instruction("sqrt.approx"),
    "rsqrt": _instruction("rsqrt.approx"),
    "erf": cute.math.erf,
    "tanh": cute.math.tanh,
    "sigmoid": lambda value: ptx.compute("rcp.approx.ftz", 1 + _exp(-value)),
}


def evaluate(nodes: Sequence[Node], leaves: Mapping[str, Sequence[Float32]]) -> list[Float32]:
    """Every node's value, for one element."""
    values: list[Float32] = []
    for operation, *arguments in nodes:
        if operation == "constant":
            values.append(Float32(float(arguments[0])))
        elif operation in LEAVES:
            values.append(leaves[operation][arguments[0]])
        else:
            values.append(Float32(OPERATIONS[operation](*(values[index] for index in arguments))))
    return values
