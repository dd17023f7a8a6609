"""Runs an attention module's `forward` on two tokens of zeros, to learn its wiring."""

import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hopper_gemm.nn.layers import DROPOUTS, features, is_layer
from hopper_gemm.nn.lazy.projected import Projected
from hopper_gemm.nn.lazy.stand_in import Part, StandIn, refused_methods
from hopper_gemm.nn.lazy.value import Lazy, computed
from hopper_gemm.nn.probing import code
from hopper_gemm.nn.probing.symbols import required_names
from hopper_gemm.nn.roles import rotary
from hopper_gemm.nn.roles.converted import UnrecognisedError
from hopper_gemm.nn.roles.norm import Normalizer

# What cannot be derived: the names that `transformers` gives to things.
ROTATE, REGISTRY, TABLES = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS", "position_embeddings"
HELPER = "rotate_half"
_CLIP = "clip_qkv"  # in a config. Unless it is None, OLMo clamps its projections in place.
_INPUTS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("qkv_proj",),
    ("query_key_value",),
    ("c_attn",),
)
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "dense")

# The operations that change no value; and `zeros`, from which the probe's parts make their results.
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "transpose", "permute", "contiguous", "to"}
_HARMLESS = {*_RESHAPES, "split", "chunk", "unbind", "__getitem__", "__get__", "size", "zeros"}


class Wiring(NamedTuple):
    """The names of an attention module's parts, and what its first GEMM can take on."""

    inputs: tuple[str, ...]  # three layers, or one
    output: str  # "" where the next module holds it, as in BERT
    others: tuple[str, ...]  # the norms and dropouts that it calls
    size: int  # of a head
    counts: tuple[int, int, int]  # of the queries', keys' and values' heads
    rotates: bool  # queries and keys reach the rotation with at most `norms` before it
    norms: tuple[str, ...]  # of each query and each key, or none
    argument: str  # the name of the first
    tables: int  # the place of `TABLES` among the arguments, or -1
    may_clip: bool = False  # it would, if its config came to say so


def recognise(module: nn.Module) -> Wiring | None:
    parts = dict(module.named_children())
    inputs = next((names for names in _INPUTS if all(is_layer(parts.get(x)) for x in names)), None)
    if inputs is None:
        if type(module).__name__.endswith("Attention") and any(map(is_layer, parts.values())):
            raise UnrecognisedError("its projections have names that we do not know")
        return None
    forward = type(module).forward
    if REGISTRY not in code.names_in(forward):
        raise UnrecognisedError("it does not use the attention functions of transformers")
    may_clip = _CLIP in code.names_in(forward)
    code.check_substitutable(forward, "clamp_" if may_clip and not clips(module) else "")
    if ROTATE in code.names_in(forward) and form_in(forward) is None:
        raise UnrecognisedError("its rotation is not one that we know")
    output = next((name for name in _OUTPUTS if is_layer(parts.get(name))), "")
    return _Probe(module, inputs, output).run()._replace(may_clip=may_clip)


def clips(module: Any) -> bool:
    return getattr(getattr(module, "config", None), _CLIP, True) is not None


def steps_to_rotation(edges: list[int], size: int, norms: tuple[str, ...]) -> list[Any]:
    """The `Projected.steps` of the queries and keys that `attention_input` computes."""
    of_query, of_key = norms or ("", "")
    return [((edges[0], edges[1]), size, of_query), ((edges[1], edges[2]), size, of_key)]


def form_in(forward: Any) -> rotary.Form | None:
    scope = inspect.unwrap(forward).__globals__
    if ROTATE not in code.names_in(forward):
        return None
    return rotary.form_of(scope[ROTATE], tuple(scope[name] for name in helpers_in(scope)))


def helpers_in(scope: dict[str, Any]) -> list[str]:
    """The names of the functions that a family's rotation may call."""
    names = code.names_in(scope[ROTATE]) if ROTATE in scope else ()
    return [name for name in (HELPER, *names) if callable(scope.get(name))]


class _OnlyReshapes(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in _HARMLESS:
            raise UnrecognisedError(f"it also applies {function.__name__.strip('_')}")
        return function(*computed(args), **computed(kwargs or {}))


class _Probe:
    """Plays the module's parts, its rotation and its attention function."""

    tokens = (1, 2)

    def __init__(self, module: nn.Module, inputs: tuple[str, ...], output: str) -> None:
        self.module, self.inputs, self.output = module, inputs, output
        self.x = torch.zeros(*self.tokens, features(getattr(module, inputs[0]))[0])
        widths = [features(getattr(module, name))[1] for name in inputs]
        self.edges = [0, *itertools.accumulate(widths)]
        self.called: list[str] = []
        self.rotated: list[Any] = []  # the steps that queries and keys took to the rotation
        self.heads: list[torch.Size] = []  # their shapes, and the values', in attention
        self.tables = torch.zeros(0), torch.zeros(0)

    def run(self) -> Wiring:
        forward = type(self.module).forward
        names = code.parameter_names(forward)
        arguments: dict[str, Any] = dict.fromkeys(required_names(forward)) | {names[0]: self.x}
        if TABLES in names:
            arguments[TABLES] = self.tables
        parts = {
            name: Part(self.module, name, self._call) for name, _ in self.module.named_children()
        }
        copy = code.with_globals(forward, {ROTATE: self._rotate, REGISTRY: self})
        with _OnlyReshapes():
            copy(StandIn(self.module, refused_methods(self.module) | parts), **arguments)

        others = [name for name in self.called if name not in (*self.inputs, self.output)]
        if any(self.called.count(name) != 1 for name in filter(None, (*self.inputs, self.output))):
            raise UnrecognisedError("it does not call each projection once")
        size = self.heads[0][-1]
        if any(shape[-1] != size for shape in self.heads):
            raise UnrecognisedError("its heads differ in size")
        queries, keys, values = (shape[1] for shape in self.heads)
        edges = [0, queries * size, (queries + keys) * size, (queries + keys + values) * size]
        if self.edges not in (edges, edges[::3]):
            raise UnrecognisedError("its heads are not the columns of its projections")

        norms = tuple(steps[2] for steps in self.rotated if steps and steps[2])
        rotates = len(norms) in (0, 2) and self.rotated == steps_to_rotation(edges, size, norms)
        return Wiring(
            self.inputs,
            self.output,
            tuple(dict.fromkeys(others)),
            size,
            (queries, keys, values),
            rotates,
            norms if rotates else (),
            names[0],
            names.index(TABLES) if TABLES in names else -1,
        )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.called.append(name)
        part, [x] = getattr(self.module, name), args
        if name in self.inputs:
            if x is not self.x:
                raise UnrecognisedError(f"its {name} takes something other than its input")
            index = self.inputs.index(name)
            return self.columns(name, (self.edges[index], self.edges[index + 1]))
        if name == self.output:
            return torch.zeros(*self.tokens, features(part)[1])
        if type(part) in DROPOUTS:
            return computed(x)
        if not isinstance(part, Normalizer):
            raise UnrecognisedError(f"it also calls its {name}")
        normed = x.normed(name) if isinstance(x, Projected) else None
        return computed(x) if normed is None else normed

    def columns(self, layer: str, columns: tuple[int, int]) -> Lazy:
        return Projected(self, layer, columns)

    def project(self, layer: str, columns: tuple[int, int]) -> Tensor:
        return torch.zeros(*self.tokens, columns[1] - columns[0])

    def normalize(self, name: str, x: Tensor) -> Tensor:
        return x

    def _rotate(self, q: Any, k: Any, *tables: Any, **others: Any) -> Any:
        if len(tables) == 2 and not others and all(map(operator.is_, tables, self.tables)):
            self.rotated += [x.steps() if isinstance(x, Projected) else None for x in (q, k)]
        return computed((q, k))

    def get_interface(self, *_: Any) -> Callable[..., Any]:
        return self._attend

    def _attend(self, module: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> Any:
        self.heads = [x.shape for x in (q, k, v)]
        return torch.zeros(*self.tokens, q.shape[1], v.shape[-1]), None
