"""Runs a `forward` on symbols, to learn which of its parts feeds which."""

import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from hopper_gemm.nn.lazy.stand_in import Part
from hopper_gemm.nn.roles.converted import UnrecognisedError

# One of ("input", name), ("call", part, term), ("add", term, term), ("multiply", term, term),
# ("scale", term), ("half", index, term) and ("item", index, term).
Term = tuple[Any, ...]


class Symbol:
    """A value in a trace. It allows only what the blocks that we fuse do between their parts."""

    def __init__(self, trace: "Trace", *term: Any) -> None:
        if not torch.is_grad_enabled():
            raise UnrecognisedError("it runs a part without gradients")
        self.trace, self.term = trace, term
        trace.terms.append(term)

    def __add__(self, other: Any) -> "Symbol":
        if not isinstance(other, Symbol):
            raise UnrecognisedError("it adds a constant")
        return Symbol(self.trace, "add", self.term, other.term)

    def __mul__(self, other: Any) -> "Symbol":
        if isinstance(other, Symbol):
            return Symbol(self.trace, "multiply", self.term, other.term)
        if not isinstance(other, int | float):
            raise UnrecognisedError(f"it multiplies by a {type(other).__name__}")
        return Symbol(self.trace, "scale", self.term)

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, index: Any) -> "Symbol":
        return Symbol(self.trace, "item", index, self.term)

    def __iter__(self) -> Iterator["Symbol"]:
        """Attention gives its result and its weights."""
        return iter((self[0], self[1]))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", ...]:
        if (chunks, dim) != (2, -1):
            raise UnrecognisedError("it applies chunk")
        return tuple(Symbol(self.trace, "half", index, self.term) for index in range(2))

    def __bool__(self) -> NoReturn:
        raise UnrecognisedError("it branches on a value")

    def __getattr__(self, name: str) -> NoReturn:
        raise UnrecognisedError(f"it uses a tensor's {name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise UnrecognisedError(f"it applies {function.__name__}")


class Trace:
    """The terms that one run of a module's `forward` makes, in order."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.terms: list[Term] = []
        self.parts = {name: Part(module, name, self._call) for name, _ in module.named_children()}

    @torch.enable_grad()
    def run(self, stand_in: object) -> Any:
        """Gives a symbol to each argument that has no default."""
        forward = type(self.module).forward
        required = required_names(forward)
        return forward(stand_in, *[Symbol(self, "input", name) for name in required])

    def called(self) -> list[str]:
        return [term[1] for term in self.terms if term[0] == "call"]

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        symbols = [each for each in (*args, *kwargs.values()) if isinstance(each, Symbol)]
        return Symbol(self, "call", name, symbols[0].term if symbols else ())


def required_names(forward: Any) -> list[str]:
    """The positional parameters after `self` that have no default."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return [each.name for each in positional if each.default is each.empty]
