"""`Epilogue`: the class that the shipped pieces, and a user's own, derive from."""

import contextlib
import dataclasses
import hashlib
import inspect
import operator
from typing import Any, ClassVar, dataclass_transform

import torch

from hopper_gemm.epilogues.interpret import interpret
from hopper_gemm.plan.program import FULL, REDUCTIONS, Program, Value

PIECES: dict[str, type["Epilogue"]] = {}  # by key: an operator's schema cannot carry a class
KEY_SEPARATOR, CONSTANT_SEPARATOR = ">>", "="
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _new_key(cls: type) -> str:
    """A name for an epilogue class that no other has, and that changes with its source."""
    # torch.compile caches graphs by their operators' arguments, so new `outputs` must show here.
    source = ""
    with contextlib.suppress(OSError, TypeError):
        source = inspect.getsource(cls)
    key = f"{cls.__module__}.{cls.__name__}:{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    while key in PIECES:  # defined again, as in a notebook
        key += "'"
    return key


@dataclass_transform(eq_default=False)
class Epilogue:
    """What a GEMM does to each fp32 sum before rounding it. `first >> second` composes two.

    A subclass annotates its inputs as fields, and defines `apply`. A field is a `float`, a
    `torch.Tensor` that broadcasts to the product's shape, or an `int`, which is compiled in.
    docs/epilogues.md has an example.
    """

    # The kind of each further value that `apply` returns. A dtype means "full", in that dtype.
    outputs: ClassVar[tuple[str | torch.dtype, ...]] = ()
    repeating: ClassVar[tuple[str, ...]] = ()  # the tensors that repeat along the columns
    differentiable: ClassVar[bool] = False  # whether autograd may differentiate `reference`

    _kinds: ClassVar[tuple[str, ...]] = (FULL, *REDUCTIONS)
    _key: ClassVar[str]
    _tensor_fields: ClassVar[tuple[str, ...]]
    _scalar_fields: ClassVar[tuple[str, ...]]
    _constant_fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, eq=False))  # type: ignore[arg-type]
        cls._scalar_fields = tuple(x.name for x in fields if x.type in (float, "float"))
        cls._constant_fields = tuple(x.name for x in fields if x.type in (int, "int"))
        numbers = cls._scalar_fields + cls._constant_fields
        cls._tensor_fields = tuple(x.name for x in fields if x.name not in numbers)
        kinds = (*cls._kinds, *_OUTPUT_DTYPES)
        if isinstance(cls.outputs, str | torch.dtype) or set(cls.outputs) - set(kinds):
            raise ValueError(
                f"{cls.__name__}.outputs is {cls.outputs!r}. Use a tuple of kinds from: "
                + ", ".join(map(str, kinds))
            )
        if set(cls.repeating) - set(cls._tensor_fields):
            raise ValueError(
                f"{cls.__name__}.repeating is {cls.repeating!r}. Use a tuple of its tensors' names."
            )
        cls._key = _new_key(cls)
        PIECES[cls._key] = cls

    def apply(self, x: Any, /) -> Any:
        """The new value of one element, then one more for each of `outputs`.

        It runs once, on symbols, with `self`'s fields as symbols too, and becomes kernel code.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def reference(self, x: torch.Tensor, /) -> Any:
        """The same on PyTorch tensors, for the CPU and for autograd. By default it is `apply`."""
        return self._interpreted(x)

    def _interpreted(self, *products: torch.Tensor) -> Any:
        """`apply`, traced on symbols and then evaluated on these tensors."""
        names = self._tensor_fields + self._scalar_fields
        symbolic = object.__new__(type(self))
        vars(symbolic).update({name: Value("input", index) for index, name in enumerate(names)})
        vars(symbolic).update({name: getattr(self, name) for name in self._constant_fields})
        traced = symbolic.apply(*(Value("product", index) for index in range(len(products))))
        has_outputs = isinstance(traced, tuple | list)
        values = traced if has_outputs else [traced]
        program = Program.of("", [(Value.of(value), FULL) for value in values], 0, False)
        leaves = {"product": products, "input": [getattr(self, name) for name in names]}
        results = interpret(program, leaves)
        return tuple(results) if has_outputs else results[0]

    def __rshift__(self, other: "Epilogue | Chain") -> "Chain":
        return Chain((self,)) >> other


class Gated(Epilogue):
    """An epilogue that makes one element out of a gate and its partner, halving the columns."""

    def apply(self, gate: Any, up: Any, /) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def reference(self, gate: torch.Tensor, up: torch.Tensor, /) -> Any:  # type: ignore[override]
        return self._interpreted(gate, up)


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """Epilogues that run one after another."""

    pieces: tuple[Epilogue, ...]

    def __rshift__(self, other: "Epilogue | Chain") -> "Chain":
        return Chain(self.pieces + pieces_of(other))


def pieces_of(epilogue: Epilogue | Chain) -> tuple[Epilogue, ...]:
    """The pieces of a chain, or a single epilogue as one piece."""
    if isinstance(epilogue, Chain):
        return epilogue.pieces
    if not isinstance(epilogue, Epilogue):
        raise TypeError(
            f"epilogue is {epilogue!r}. Pass an instance of hopper_gemm.epilogues.Epilogue, such "
            "as Gelu()."
        )
    return (epilogue,)


def key_of(*pieces: type[Epilogue]) -> str:
    """The key of a chain of these classes, which have no `int` fields."""
    return KEY_SEPARATOR.join([piece._key for piece in pieces])


def flatten(epilogue: Epilogue | Chain) -> tuple[str, list[torch.Tensor], list[float]]:
    """An epilogue as an operator can take it: its key, its tensors and its scalars."""
    pieces = pieces_of(epilogue)
    keys, tensors, scalars = [], [], []
    for piece in pieces:
        key = piece._key
        for name in piece._constant_fields:
            constant = operator.index(_field(piece, name, (int, torch.SymInt), "an integer"))
            key += f"{CONSTANT_SEPARATOR}{constant}"
        keys.append(key)
        for name in piece._tensor_fields:
            tensors.append(
                _field(piece, name, torch.Tensor, "a torch.Tensor, or annotate a number as float")
            )
        for name in piece._scalar_fields:
            scalars.append(float(_field(piece, name, _NUMBERS, "a Python number")))
    return KEY_SEPARATOR.join(keys), tensors, scalars


def _field(piece: Epilogue, name: str, kind: Any, cure: str) -> Any:
    """A piece's field, which must be of this kind."""
    value = getattr(piece, name)
    if not isinstance(value, kind):
        raise TypeError(f"{type(piece).__name__}.{name} is a {type(value).__name__}. Pass {cure}.")
    return value
