"""The operations of an epilogue's program, as kernel code."""

import abc
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import cutlass.cute as cute
from cutlass import Boolean, Float32

from hopper_gemm.device import ptx
from hopper_gemm.device.elementwise import cos, divide, either, exp, larger, sin, smaller
from hopper_gemm.plan.program import LEAVES, Program

Element = TypeVar("Element", bound=Hashable)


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
    "pow": cute.math.pow,
    "sin": sin,
    "cos": cos,
    "erf": cute.math.erf,
    "tanh": cute.math.tanh,
    "sigmoid": lambda value: ptx.compute("rcp.approx.ftz", 1 + exp(-value)),
}


class Evaluator(abc.ABC, Generic[Element]):
    """A program's values at the elements that a thread holds, each worked out when first asked for.

    A kernel says how its elements lie, by the abstract methods.
    """

    def __init__(self, program: Program, scalars: Sequence[Float32]) -> None:
        self._nodes, self._scalars = program.nodes, scalars
        self._values: dict[tuple[int, Element], Float32] = {}

    def value(self, node: int, element: Element) -> Float32:
        if (node, element) not in self._values:
            self._values[node, element] = self._computed(node, element)
        return self._values[node, element]

    @abc.abstractmethod
    def leaf(self, kind: str, argument: int, element: Element) -> Float32:
        """A leaf that differs from element to element."""

    @abc.abstractmethod
    def partner(self, element: Element, distance: int) -> Element:
        """The element that `Value.partner` reads."""

    @abc.abstractmethod
    def group_mean(self, node: int, width: int, element: Element) -> Float32:
        """A node's mean over the group that an element lies in."""

    def _computed(self, node: int, element: Element) -> Float32:
        operation, *arguments = self._nodes[node]
        if operation == "constant":
            return Float32(float(arguments[0]))
        if operation == "scalar":
            return self._scalars[arguments[0]]
        if operation in LEAVES:
            return self.leaf(operation, arguments[0], element)
        if operation == "partner":
            return self.value(arguments[0], self.partner(element, arguments[1]))
        if operation == "group_mean":
            return self.group_mean(arguments[0], arguments[1], element)
        return Float32(_OPERATIONS[operation](*[self.value(x, element) for x in arguments]))
