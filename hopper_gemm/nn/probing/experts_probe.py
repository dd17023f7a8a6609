"""Runs the code of a module of experts on small tensors, to learn whether `moe` computes it."""

import functools
import itertools
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hopper_gemm.nn.obstacles import activation_name
from hopper_gemm.nn.probing import numerics
from hopper_gemm.nn.roles.converted import UnrecognisedError
from hopper_gemm.ops.experts.gates import CLAMPED, GATES, Gate

# What cannot be derived: the names that `transformers` gives to things.
WEIGHTS, BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_FLAGS = {"has_gate", "has_bias", "is_transposed"}  # `use_experts_implementation` sets these

_SCALES = (1, 10, 1e3, 1e8)  # the larger show any clamp
_EXPERTS, _WIDTH, _DEPTH = 3, 8, 6


class Wiring(NamedTuple):
    """The gate, and what it depends on."""

    gate: Gate
    interleaved: bool
    settings: tuple[tuple[str, Any], ...]  # the attributes that it reads, and their values
    activations: tuple[tuple[str, str], ...]  # the parts that it calls, and what each computes


class Choice:
    """In the place of a config, it chooses one of the registry's functions."""

    def __init__(self, name: str) -> None:
        self._experts_implementation = name


def recognise(module: Any) -> Wiring | None:
    if not vars(module).keys() >= _FLAGS:
        return None
    if why := form_obstacle(module):
        raise UnrecognisedError(why)
    for name in (*WEIGHTS, *BIASES * module.has_bias):
        weight = getattr(module, name, None)
        if not isinstance(weight, Tensor) or weight.element_size() < 2:
            raise UnrecognisedError(f"its {name} is quantised, or missing")
    wiring = _gate_of(module)
    if not _is_as_in_the_registry(module):
        raise UnrecognisedError("its forward computes more than its gate and its two projections")
    return wiring


def form_obstacle(module: Any) -> str:
    if not module.has_gate:
        return "it has no gate"
    if vars(module).get("has_post_expert_norm"):
        return "it has a norm after each expert"
    return "its gate has been replaced" if "_apply_gate" in vars(module) else ""


class _Reader:
    """The `self` of the stock code. It notes what is read, and reaches no weight and no hook."""

    _apply_gate: Any

    def __init__(self, module: nn.Module, **given: Any) -> None:
        self._module = module
        self._settings: dict[str, Any] = {}
        self._activations: dict[str, str] = {}
        vars(self).update(given)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, MethodType) and value.__self__ is self._module:
            return MethodType(value.__func__, self)
        if isinstance(value, nn.Module):
            if not activation_name(value):
                kind = type(value).__name__
                raise UnrecognisedError(f"its activation, {kind}, has no fused form")
            self._activations[name] = activation_name(value)
            return functools.partial(type(value).forward, value)
        if not (value is None or isinstance(value, int | float | str | FunctionType)):
            raise UnrecognisedError(f"it also reads its {name}")
        self._settings[name] = value
        return value


def _gate_of(module: nn.Module) -> Wiring:
    reader = _Reader(module)
    [x] = numerics.samples((4, 64))
    reader._apply_gate(x.clone())
    numbers = [float(each) for each in reader._settings.values() if type(each) in (int, float)]
    gates = [Gate(CLAMPED, *pair) for pair in itertools.product(numbers, repeat=2)]
    gates += map(Gate, GATES)
    for gate, interleaved in itertools.product(gates, (False, True)):
        known = functools.partial(_gated, gate, interleaved)
        if all(numerics.agree(reader._apply_gate, known, [scale * x]) for scale in _SCALES):
            read = tuple(reader._settings.items()), tuple(reader._activations.items())
            return Wiring(gate, interleaved, *read)
    raise UnrecognisedError("its gate is not one that we know")


def _gated(gate: Gate, interleaved: bool, x: Tensor) -> Any:
    return gate.piece().reference(*((x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)))


def _is_as_in_the_registry(module: Any) -> bool:
    """Whether the class's own loop computes what the registry's functions do, which `moe` does."""
    shapes: list[tuple[int, ...]] = [(_EXPERTS, 2 * _DEPTH, _WIDTH), (_EXPERTS, _WIDTH, _DEPTH)]
    biases = [shape[:2] for shape in shapes] * module.has_bias
    if module.is_transposed:
        shapes = [(experts, cols, rows) for experts, rows, cols in shapes]
    ids = torch.tensor([[0, 1], [2, 0], [1, 2], [2, 1]])

    def run(implementation: str, x: Tensor, weights: Tensor, *tensors: Tensor) -> Any:
        given = dict(zip((*WEIGHTS, *BIASES), tensors, strict=False))
        reader = _Reader(module, config=Choice(implementation), num_experts=_EXPERTS, **given)
        return type(module).forward(reader, x, ids, weights)

    samples = numerics.samples((len(ids), _WIDTH), ids.shape, *shapes, *biases)
    own, shared = (functools.partial(run, name) for name in ("eager", "batched_mm"))
    return numerics.agree(own, shared, samples)
