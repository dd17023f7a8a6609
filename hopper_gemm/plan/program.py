"""An epilogue as data: what its Python code did to symbolic values.

The kernel is compiled from this record, never from the code. So the compile cache sees any edit
that changes the arithmetic, wherever it was made, and an epilogue needs no DSL to be defined.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

FULL = "full"
SCALES = "scales"  # of the blocks of a quantised result
REDUCTIONS = ("row_sum", "row_max", "column_sum", "column_max")
ROW_ARGMAX = "row_argmax"  # its partial results mean something only beside those of "row_max"
LEAVES = ("product", "input", "scalar", "constant", "column")

# How the result reaches `out`.
STORE = "store"
PAD = "pad"  # stored; the rest of each row's last 16 bytes is scratch, so TMA can take any width
ADD = "add"  # to what an fp32 `out` holds. L2 adds, so the SM need not wait for a load
DISCARD = "discard"  # only the reductions are wanted

Node = tuple[Any, ...]  # an operation, then a leaf's own argument or the indices of earlier nodes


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

    @staticmethod
    def of(
        name: str, results: Sequence[tuple["Value", str]], scalars: int, is_gated: bool
    ) -> "Program":
        """Records what leads to these results. Equal subexpressions become one node."""
        nodes: dict[Node, int] = {}
        seen: dict[int, int] = {}

        def index(value: Value) -> int:
            if id(value) not in seen:
                is_leaf = value.operation in LEAVES
                node = (
                    value.operation,
                    *(value.arguments if is_leaf else map(index, value.arguments)),
                )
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
    def reads_columns(self) -> bool:
        return ("column", 0) in self.nodes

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


COLUMN = Value("column", 0)  # the element's index in its row, which is exact up to 2^24
PLAIN = Program.of("", [(Value("product", 0), FULL)], scalars=0, is_gated=False)
