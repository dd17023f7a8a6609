"""A chain of epilogue classes, run on symbols for the kernel or on tensors for the reference."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hopper_gemm.epilogues import quantize
from hopper_gemm.epilogues.base import CONSTANT_SEPARATOR, KEY_SEPARATOR, PIECES, Epilogue, Gated
from hopper_gemm.epilogues.condition import OnlyIf
from hopper_gemm.plan.program import FULL, ROW_ARGMAX, SCALES, Program, Value

_MAX_NAME = 80


class Slot(NamedTuple):
    """A tensor that a piece reads or writes. Before a gate it is wide: it has both halves."""

    name: str  # of an input; or the kind of an output
    is_wide: bool
    repeats: bool = False  # an input, along the columns
    dtype: torch.dtype | None = None  # of an output that has its own


class Recipe:
    """The chain that a key names: its pieces, its tensors' slots, and its traced program."""

    def __init__(self, key: str) -> None:
        self.key, names = key, list(filter(None, key.split(KEY_SEPARATOR)))
        quantizes = [name.startswith(quantize.KEY_PREFIX) for name in names]
        if any(quantizes[:-1]):
            raise ValueError("epilogue has a piece after Quantize. Put Quantize last.")
        self.quantization = quantize.parse_key(names.pop()) if any(quantizes) else None
        self._names, parts = names, [name.split(CONSTANT_SEPARATOR) for name in names]
        self._constants = [list(map(int, constants)) for _, *constants in parts]
        try:
            self.pieces = [PIECES[name] for name, *_ in parts]
        except KeyError as error:
            raise RuntimeError(f"the epilogue {error} is not defined. Import it first.") from None
        gates = [index for index, piece in enumerate(self.pieces) if issubclass(piece, Gated)]
        if len(gates) > 1:
            raise ValueError("epilogue has two gated pieces. Use at most one.")
        self.is_gated = bool(gates)
        wide = [bool(gates) and index < gates[0] for index in range(len(self.pieces))]
        self.inputs = [
            Slot(f"{piece.__name__}.{name}", is_wide, repeats=name in piece.repeating)
            for piece, is_wide in zip(self.pieces, wide, strict=True)
            for name in piece._tensor_fields
        ]
        self.outputs = [Slot(FULL, False)] + [
            Slot(kind, is_wide) if isinstance(kind, str) else Slot(FULL, is_wide, dtype=kind)
            for piece, is_wide in zip(self.pieces, wide, strict=True)
            for kind in piece.outputs
        ]
        self.program = self._trace()._replace(is_conditional=self.pieces[-1:] == [OnlyIf])
        if self.quantization:
            self.outputs.append(Slot(SCALES, False))
            self.program = self.program.quantized(self.quantization.block)

    def unquantized(self) -> "Recipe":
        return recipe_of(KEY_SEPARATOR.join(self._names))

    def reference(
        self, product: torch.Tensor, tensors: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> list[torch.Tensor]:
        """Every output, in the product's dtype. The recipe must not quantise."""
        products = product.tensor_split(2, -1) if self.is_gated else (product,)
        inputs = (
            _spread(part.to(product.dtype), products[0], slot.repeats)
            for slot, tensor in zip(self.inputs, tensors, strict=True)
            for part in input_parts(slot, tensor)
        )
        groups = self._run(products, inputs, iter(scalars), lambda piece: piece.reference)
        return [
            reduce(slot.name, join([x.to(product.dtype).expand_as(products[0]) for x in parts]))
            for slot, parts in zip(self.outputs, groups, strict=True)
        ]

    def _trace(self) -> Program:
        """Runs the pieces on symbols."""
        inputs = sum(1 + slot.is_wide for slot in self.inputs)
        scalars = sum(len(piece._scalar_fields) for piece in self.pieces)
        groups = self._run(
            [Value("product", part) for part in range(1 + self.is_gated)],
            (Value("input", index) for index in range(inputs)),
            (Value("scalar", index) for index in range(scalars)),
            lambda piece: piece.apply,
        )
        results = [
            (Value.of(part), slot.name)
            for slot, parts in zip(self.outputs, groups, strict=True)
            for part in parts
        ]
        name = "_".join(re.sub("[^a-z0-9]", "", piece.__name__.lower()) for piece in self.pieces)
        program = Program.of(name[:_MAX_NAME], results, scalars, self.is_gated)
        dtypes = tuple(
            str(slot.dtype or "").removeprefix("torch.")
            for slot, parts in zip(self.outputs, groups, strict=True)
            for _ in parts
            if slot.name == FULL
        )
        return program._replace(dtypes=dtypes) if any(dtypes) else program

    def _run(
        self,
        values: Sequence[Any],
        inputs: Iterator[Any],
        scalars: Iterator[Any],
        method: Callable[[Epilogue], Callable[..., Any]],
    ) -> list[Sequence[Any]]:
        """The parts of each output. A piece before the gate runs on each half."""
        extras: list[Sequence[Any]] = []
        for piece, constants in zip(self.pieces, self._constants, strict=True):
            calls = [values] if issubclass(piece, Gated) else [[value] for value in values]
            instances = [object.__new__(piece) for _ in calls]
            for instance in instances:
                vars(instance).update(zip(piece._constant_fields, constants, strict=True))
            for name in piece._tensor_fields:
                for instance in instances:
                    setattr(instance, name, next(inputs))
            for name, scalar in zip(piece._scalar_fields, scalars, strict=False):
                for instance in instances:
                    setattr(instance, name, scalar)
            results = [
                _as_tuple(piece, method(instance)(*arguments))
                for instance, arguments in zip(instances, calls, strict=True)
            ]
            values, *more = zip(*results, strict=True)
            extras += more
        return [values, *extras]


recipe_of = functools.cache(Recipe)


def halves(tensor: torch.Tensor, is_wide: bool) -> Sequence[torch.Tensor]:
    """The gates' columns and their partners'. A tensor that broadcasts along them serves both."""
    if not is_wide:
        return [tensor]
    return tensor.tensor_split(2, -1) if tensor.dim() and tensor.shape[-1] != 1 else [tensor] * 2


def input_parts(slot: Slot, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """An input's `halves`. One that repeats serves both."""
    return [tensor] * 2 if slot.is_wide and slot.repeats else halves(tensor, slot.is_wide)


def _spread(tensor: torch.Tensor, like: torch.Tensor, repeats: bool) -> torch.Tensor:
    """An input's value for each element of `like`."""
    if repeats:
        tensor = tensor.tile(like.shape[-1] // tensor.shape[-1])
    return tensor.expand_as(like)


def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(parts), -1) if len(parts) > 1 else parts[0]


def reduce(kind: str, values: torch.Tensor) -> torch.Tensor:
    """An output of this kind, from all of its values."""
    if kind == FULL:
        return values
    if kind == ROW_ARGMAX:
        return values.argmax(-1).float()
    lines = values.movedim(-1, 0) if kind.startswith("row") else values.flatten(0, -2)
    return combine(kind, lines)


def combine(kind: str, lines: torch.Tensor) -> torch.Tensor:
    """Reduces along the first axis."""
    if kind.endswith("sum"):
        return lines.sum(0)
    return lines.amax(0) if lines.shape[0] else lines.new_full(lines.shape[1:], -torch.inf)


def _as_tuple(piece: type[Epilogue], result: Any) -> tuple[Any, ...]:
    """What a piece returned, checked against its `outputs`."""
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(results) != 1 + len(piece.outputs):
        raise TypeError(
            f"{piece.__name__} returned {len(results)} values. Return the new value, then one for "
            f"each of its outputs, {piece.outputs}."
        )
    return results
