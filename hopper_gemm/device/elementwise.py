"""The operations of an epilogue's program, on fp32 values."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from hopper_gemm.device import ptx
from hopper_gemm.plan.program import LEAVES, Node


def _instruction(name: str) -> Callable[..., Float32]:
    return lambda *values: ptx.compute(name, *values)


def _comparison(compare: Callable[[Float32, Float32], cutlass.Boolean]) -> Callable[..., Float32]:
    return lambda left, right: Float32(
        cutlass.select_(compare(left, right), Float32(1), Float32(0))
    )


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
    "where": lambda value, condition, other: Float32(cutlass.select_(condition == 0, other, value)),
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
