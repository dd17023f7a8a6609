"""An epilogue as data: what its Python code did to symbolic values.

The kernel is compiled from this record, never from the code. So the compile cache sees any edit
that changes the arithmetic, wherever it was made, and an epilogue needs no DSL to be defined.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

FULL = "full"
SCALES = "scales"  # of the blocks of a quantised result
REDUCTIONS = ("row_sum", "row_max", "column_sum", "column_max")
ROW_ARGMAX = "row_argmax"  # its partial results mean something only beside those of "row_max"
LEAVES = ("product", "input", "scalar", "constant", "row", "column", "leads")
WHOLE_ROW = 0  # as a group's width. Only the row kernel holds a whole row.
_MAX_MULTIPLIED_POWER = 8

# How the result reaches `out`.
STORE = "store"
PAD = "pad"  # stored; the rest of each row's last 16 bytes is scratch, so TMA can take any width
ADD = "add"  # to what an fp32 `out` holds. L2 adds, so the SM need not wait for a load
DISCARD = "discard"  # only the reductions are wanted

# An operation, then the indices of earlier nodes. Then a leaf has its own argument, "partner" a
# distance, and "group_mean" a width.
Node = tuple[Any, ...]


class Program(NamedTuple):
    """A graph of operations on one element, and which of its nodes are written out."""

    name: str
    nodes: tuple[Node, ...]
    results: tuple[tuple[int, str], ...]  # a node and a kind of output; the first is the result
    scalars: int
    is_gated: bool  # it reads two products, ("product", 0) and ("product", 1)
    block: tuple[int, int] | None = None  # of the result's elements that share a scale
    delivery: str = STORE
    is_conditional: bool = False  # the kernel does nothing if its last input, one number, is zero
    dtypes: tuple[str, ...] = ()  # of each matrix, if any has its own; "" is the result's

    @staticmethod
    def of(
        name: str, results: Sequence[tuple["Value", str]], scalars: int, is_gated: bool
    ) -> "Program":
        """Records what leads to these results. Equal subexpressions become one node."""
        nodes: dict[Node, int] = {}
        seen: dict[int, int] = {}

        def index(value: Value) -> int:
            if id(value) not in seen:
                arguments = (index(x) if isinstance(x, Value) else x for x in value.arguments)
                node = (value.operation, *arguments)
                seen[id(value)] = nodes.setdefault(node, len(nodes))
            return seen[id(value)]

        indexed = tuple((index(value), kind) for value, kind in results)
        return Program(name, tuple(nodes), indexed, scalars, is_gated)

    def quantized(self, block: tuple[int, int]) -> "Program":
        """The same, but its result is FP8, with a scale for each such block."""
        name = f"{self.name}_quantize{block[0]}x{block[1]}".lstrip("_")
        results = (*self.results, (self.results[0][0], SCALES))
        return self._replace(name=name, results=results, block=block)

    def delivered(self, delivery: str) -> "Program":
        """The same, but its result reaches `out` in this way."""
        if delivery == self.delivery:
            return self
        return self._replace(name=f"{self.name}_{delivery}".lstrip("_"), delivery=delivery)

    @property
    def reads_rows(self) -> bool:
        return ("row", 0) in self.nodes

    @property
    def reads_columns(self) -> bool:
        return ("column", 0) in self.nodes

    @property
    def distances(self) -> set[int]:
        """How far from an element its partners lie."""
        return {node[-1] for node in self.nodes if node[0] in ("partner", "leads")}

    @property
    def widths(self) -> set[int]:
        """The widths of the groups that it takes means over."""
        return {node[-1] for node in self.nodes if node[0] == "group_mean"}

    @property
    def run(self) -> int:
        """The columns that must lie in one tile, since their elements read one another."""
        return math.lcm(*(2 * distance for distance in self.distances), *self.widths)

    def matrix_dtypes(self, out_dtype: str) -> list[str]:
        """The dtype of each matrix, where the result's is `out_dtype`."""
        return [own or out_dtype for own in self.dtypes] or [out_dtype] * len(self.matrices)

    @property
    def matrices(self) -> list[int]:
        """The nodes that are stored whole."""
        return [node for node, kind in self.results if kind == FULL]

    @property
    def reductions(self) -> list[tuple[int, str]]:
        """The nodes of the other outputs, each with its kind."""
        return [(node, kind) for node, kind in self.results if kind != FULL]


def _binary(operation: str, reflected: bool = False) -> Any:
    """The method of a binary operator; `reflected` for one such as `__radd__`."""

    def method(self: "Value", other: "Value | float") -> "Value":
        if reflected:
            return Value(operation, Value.of(other), self)
        return Value(operation, self, Value.of(other))

    return method


def _unary(operation: str) -> Any:
    return lambda self: Value(operation, self)


class Value:
    """One fp32 element. Its methods mean what `torch.Tensor`'s do; a comparison gives 0 or 1."""

    def __init__(self, operation: str, *arguments: Any) -> None:
        self.operation, self.arguments = operation, arguments

    @staticmethod
    def of(value: Any) -> "Value":
        """A value as it is, or a number as a constant."""
        if isinstance(value, Value):
            return value
        if not isinstance(value, int | float):
            raise TypeError(
                f"an epilogue's apply used a {type(value).__name__}. It can use numbers, its "
                "arguments and its fields: declare a tensor as a field."
            )
        return Value("constant", repr(float(value)))  # as text, NaN equals itself

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __and__, __or__ = _binary("mul"), _binary("max")
    __neg__ = _unary("neg")
    __abs__ = abs = _unary("abs")
    exp, log, sqrt, rsqrt = map(_unary, ("exp", "log", "sqrt", "rsqrt"))
    erf, tanh, sigmoid = map(_unary, ("erf", "tanh", "sigmoid"))
    sin, cos = map(_unary, ("sin", "cos"))
    __rpow__ = _binary("pow", True)

    def __pow__(self, exponent: Any) -> "Value":
        if isinstance(exponent, Value) or exponent not in range(1, _MAX_MULTIPLIED_POWER + 1):
            return Value("pow", self, Value.of(exponent))
        return math.prod([self] * (int(exponent) - 1), start=self)

    pow = __pow__

    def partner(self, distance: int) -> "Value":
        """This value in another column. The two halves of each run of `2 * distance` trade."""
        return Value("partner", self, _count("partner's distance", distance, least=1))

    def group_mean(self, width: int) -> "Value":
        """The mean of this value over the run of `width` columns that the element lies in."""
        return Value("group_mean", self, _count("group_mean's width", width, least=WHOLE_ROW))

    def __invert__(self) -> "Value":
        return Value("eq", self, Value.of(0))

    def clamp(self, min: Any = None, max: Any = None) -> "Value":
        value = self if min is None else Value("max", self, Value.of(min))
        return value if max is None else Value("min", value, Value.of(max))

    def where(self, condition: "Value", other: Any) -> "Value":
        return Value("where", self, Value.of(condition), Value.of(other))

    def float(self) -> "Value":
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("an epilogue's apply cannot branch on a value. Use x.where(condition, y).")


def _count(name: str, count: Any, least: int) -> int:
    if type(count) is not int or count < least:
        raise TypeError(f"{name} is {count!r}. Pass a positive integer, or a field annotated int.")
    return count


def leads(distance: int) -> Value:
    """1 in a column whose partner at this distance lies to its right, and 0 in the others."""
    return Value("leads", distance)


# The element's indices in its matrix, which are exact up to 2^24.
ROW, COLUMN = Value("row", 0), Value("column", 0)
PLAIN = Program.of("", [(Value("product", 0), FULL)], scalars=0, is_gated=False)
