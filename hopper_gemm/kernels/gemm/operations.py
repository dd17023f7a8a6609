"""The operations of an epilogue's program, as kernel code."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import divide, either, exp, larger, smaller
from hopper_gemm.plan.program import LEAVES, Node


def _comparison(compare: Callable[[Float32, Float32], Boolean]) -> Callable[..., Float32]:
    return lambda left, right: either(compare(left, right), 1, 0)


_OPERATIONS: dict[str, Callable[..., Float32]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": divide,
    "neg": operator.neg,
    "abs": cute.math.absf,
    "max": larger,
    "min": smaller,
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "eq": _comparison(operator.eq),
    "ne": lambda left, right: 1 - _OPERATIONS["eq"](left, right),
    "where": lambda value, condition, other: either(condition == 0, other, value),
    "exp": exp,
    "log": cute.math.log,
    "sqrt": functools.partial(ptx.compute, "sqrt.approx"),
    "rsqrt": functools.partial(ptx.compute, "rsqrt.approx"),
    "erf": cute.math.erf,
    "tanh": cute.math.tanh,
    "sigmoid": lambda value: ptx.compute("rcp.approx.ftz", 1 + exp(-value)),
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
            values.append(Float32(_OPERATIONS[operation](*(values[index] for index in arguments))))
    return values
