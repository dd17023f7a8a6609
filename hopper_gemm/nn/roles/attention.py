"""Attention modules: one launch for Q, K and V, with head norms and RoPE in its epilogue.

The stock `forward` runs, against a stand-in. Its values are real from the start. Its queries and
keys stay lazy until the rotation, which hands out ours only if they got there as foreseen.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hopper_gemm.nn.layers import base_layer, features, is_layer, layer_of, width_of
from hopper_gemm.nn.lazy.branches import Branch, ResidualStream, branch_of, dropped, input_and_norm
from hopper_gemm.nn.lazy.projected import Projected
from hopper_gemm.nn.lazy.stand_in import Part, StandIn, part_of
from hopper_gemm.nn.lazy.value import Lazy, computed
from hopper_gemm.nn.obstacles import (
    call_obstacle,
    fusion_obstacle,
    is_ordinary,
    layers_obstacle,
)
from hopper_gemm.nn.packed import siblings
from hopper_gemm.nn.probing import attention_probe, code, numerics
from hopper_gemm.nn.probing.attention_probe import (
    REGISTRY,
    ROTATE,
    TABLES,
    Wiring,
    steps_to_rotation,
)
from hopper_gemm.nn.probing.symbols import required_names
from hopper_gemm.nn.roles import rotary
from hopper_gemm.nn.roles.converted import Converted
from hopper_gemm.nn.roles.norm import Normalizer
from hopper_gemm.ops.block.attention import attention_input
from hopper_gemm.ops.block.packed import as_one
from hopper_gemm.ops.block.parts import Heads, Norm
from hopper_gemm.torch_private import SUBMODULES, has_hooks, only_forward_hooks

# Given one of these, keys and values come from elsewhere, and ours would be wasted.
_CROSS_INPUTS = ("encoder_hidden_states", "key_value_states", "cross_attention_states")
REHEARSAL = "is_rehearsal"  # a keyword that travels to the attention function, and replaces it


class Attention(Converted, siblings.Parent):
    """The role of an attention module, with its projections."""

    _wiring: Wiring
    _substituted: Any  # the stock `forward`, with our rotation and our `_Registry`
    _form: rotary.Form | None
    _home: dict[str, Any]  # the stock `forward`'s globals
    _globals: dict[str, Any]  # those of its names that `_substituted` has its own copy of

    _recognise = staticmethod(attention_probe.recognise)

    @classmethod
    def _prepare(cls) -> None:
        forward = cls._stock_forward
        scope = inspect.unwrap(forward).__globals__
        names = (*code.names_in(forward), *attention_probe.helpers_in(scope))
        cls._globals = {name: scope[name] for name in names if name in scope}
        cls._home = scope
        with numerics.undisturbed():
            cls._form = attention_probe.form_in(forward)
        changes: dict[str, Any] = {REGISTRY: _Registry(scope[REGISTRY])}
        if ROTATE in cls._globals:
            changes[ROTATE] = _rotation(cls._form, scope[ROTATE])
        cls._substituted = code.with_globals(forward, changes)

    @classmethod
    def _is_stale(cls) -> bool:
        return cls._replaces.forward is not cls._stock_forward or has_other_globals(cls)

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get(self._wiring.argument)
        if x is None or fusion_obstacle(x) or self._clips():
            return self._own_forward(args, kwargs)
        return computed(self._run_stock_forward(ResidualStream(), x, args, kwargs))

    def _defer(self, stream: ResidualStream, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This call's lazy result, or None if the module must be called."""
        if self._wiring is None or self._clips():
            return None
        value = args[0] if args else kwargs.get(self._wiring.argument)
        x = input_and_norm(value)[0]
        if not is_ordinary(x) or self._bypass_obstacle(x):
            return None
        result = self._run_stock_forward(stream, value, args, kwargs)
        if has_hooks(self):
            for hook in only_forward_hooks(self):
                hook(self, args, result)
        return result

    def _run_stock_forward(
        self, stream: ResidualStream, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        wiring, call = self._wiring, _Call(self, stream, value)
        if not any([kwargs.get(name) is not None for name in _CROSS_INPUTS]):  # noqa: C419
            is_given = 0 <= wiring.tables < len(args)
            call.start(args[wiring.tables] if is_given else kwargs.get(TABLES))
        names = (*wiring.inputs, wiring.output, *wiring.others)
        parts = {name: Part(self, name, call.part) for name in names if name}
        return type(self)._substituted(StandIn(self, parts), *args, **kwargs)

    def _arrange(self) -> None:
        if self._wiring is not None:
            siblings.arrange(self, self._wiring.inputs, adjoins=True)

    def _clips(self) -> bool:
        return self._wiring.may_clip and attention_probe.clips(self)

    def _bypass_obstacle(self, x: Tensor | None) -> str:
        """What a block would skip if it did not call this module.

        `transformers` leaves hooks for good once it has been asked for hidden states. They read
        only the attention weights, so `_defer` can call them.
        """
        if has_hooks(self):
            hooks = only_forward_hooks(self)
            if not hooks or not all([_records_weights(hook) for hook in hooks]):  # noqa: C419
                return "has a hook"
        return call_obstacle(self, x, calls_hooks=True)

    def _obstacle(self) -> str:
        """The first thing that a call could not now fuse."""
        wiring = self._wiring
        if self._clips():
            return "it clips its projections in place"
        if why := fusion_obstacle(None) or layers_obstacle(self, wiring.inputs, None):
            return why
        for name in wiring.norms:
            if why := norm_part_obstacle(getattr(self, name)):
                return f"its {name} {why}"
        return layers_obstacle(self, (wiring.output,), None) if wiring.output else ""

    def _tables_like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Empty tables, as the model would make them for `x`."""
        settings = getattr(getattr(self, "config", None), "rope_parameters", None) or {}
        form = self._form
        fraction = settings.get("partial_rotary_factor", 1) if form and form.is_partial else 1
        dtype = torch.float32 if form and form.keeps_dtype else x.dtype
        width = int(self._wiring.size * fraction)
        shape = 1, x.shape[1], width // 2 if form and form.is_halved else width
        return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)

    def _rehearse(self, tokens: int) -> Tensor:
        return rehearse(self, tokens)


def norm_part_obstacle(norm: Any) -> str:
    """Why a GEMM could not now take on this norm, for the report."""
    if not isinstance(norm, Normalizer):
        return "is not one of our norms"
    return call_obstacle(norm, None) or ("must be called" if norm._obstacle() else "")


def rehearse(module: nn.Module, tokens: int) -> Tensor:
    """Calls an attention module or a block on one sequence, with no real attention function."""
    first = next(each for each in module.modules() if is_layer(each))
    weight = base_layer(first).weight
    x, residual = (weight.new_empty(1, tokens, width).requires_grad_() for width in features(first))
    forward = type(module).forward
    names, arguments = code.parameter_names(forward), dict[str, Any]()
    attention = next((each for each in module.modules() if isinstance(each, Attention)), None)
    if attention is None:
        arguments |= dict.fromkeys(required_names(forward)[1:], residual)
    else:
        arguments |= dict.fromkeys(required_names(forward)[1:])
        if inspect.getfullargspec(inspect.unwrap(forward)).varkw:
            arguments[REHEARSAL] = True
        if TABLES in names:
            arguments[TABLES] = attention._tables_like(x)
    result = module(x, **arguments)
    hidden: Tensor = result[0] if isinstance(result, tuple) else result
    return hidden


class _Call:
    """One call of an attention module. It answers for the parts."""

    def __init__(self, module: Attention, stream: ResidualStream, value: Tensor | Lazy) -> None:
        self.module, self.wiring, self.stream, self.value = module, module._wiring, stream, value
        self.parts: dict[str, Any] = getattr(module, SUBMODULES)
        self.results: list[Tensor] = []  # the queries, keys and values of `attention_input`
        self.tables: Any = None  # those by which it rotated
        self.tokens: tuple[int, ...] = ()
        self.edges: list[int] = []

    def start(self, tables: Any) -> None:
        """Runs `attention_input`, with as much in its epilogue as nothing stands against."""
        wiring = self.wiring
        x, norm = input_and_norm(self.value)
        if layers_obstacle(self.module, wiring.inputs, x):
            return
        layers = [layer_of(self.parts[name]) for name in wiring.inputs]
        widths = [count * wiring.size for count in wiring.counts]
        if [width_of(layer) for layer in layers] not in (widths, [sum(widths)]):
            return
        self.tokens = tuple(x.shape[:-1])
        self.edges = [0, widths[0], widths[0] + widths[1], sum(widths)]
        heads = self._rotated_heads(x, tables) if wiring.rotates else None
        if heads is not None:
            self.tables = tables
        elif len(layers) == 1:
            return  # it is one launch already, and the forward wants it in one piece
        first = base_layer(self.parts[wiring.inputs[0]])
        if first._is_packed and len(layers) > 1 and not torch.compiler.is_compiling():
            layers = as_one(layers)
        heads = heads or Heads(wiring.size, wiring.counts)
        *self.results, passed = attention_input(x, norm, layers, heads, first._float8)
        self.stream.passed = x, passed

    def _rotated_heads(self, x: Tensor, tables: Any) -> Heads | None:
        wiring, form = self.wiring, self.module._form
        norms: list[Norm] = []
        for name in wiring.norms:
            module = self.parts.get(name)
            norm = module._for_gemm(x, wiring.size) if isinstance(module, Normalizer) else None
            if norm is None:
                return None
            norms.append(norm)
        if form is None or (norms and norms[0][1:] != norms[1][1:]):
            return None
        rotation = rotary.rotation_of(form, tables, self.tokens, wiring.size)
        if rotation is None:
            return None
        return Heads(wiring.size, wiring.counts, (norms[0], norms[1]) if norms else None, rotation)

    def part(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wiring, module, result = self.wiring, part_of(self.module, name), None
        if len(args) == 1 and not kwargs:
            [x] = args
            if name in wiring.inputs and self.results and x is self.value:
                index = wiring.inputs.index(name)
                stop = self.edges[index + 1] if len(wiring.inputs) == 3 else self.edges[3]
                result = self.columns(name, (self.edges[index], stop))
            elif name == wiring.output or (name in wiring.inputs and len(wiring.inputs) == 1):
                result = branch_of(self.module, name, self.stream, x)
                result = result if name == wiring.output else computed(result)
            elif isinstance(x, Projected) and name in wiring.norms:
                result = x.normed(name)
            elif isinstance(x, Branch):
                result = dropped(module, x)
        return module(*computed(args), **computed(kwargs)) if result is None else result

    def columns(self, layer: str, columns: tuple[int, int]) -> Tensor | Lazy:
        if columns == (self.edges[2], self.edges[3]):
            return self.results[2]
        if self.tables is None:
            return self.results[self.wiring.inputs.index(layer)]
        return Projected(self, layer, columns)

    def rotated(self, q: Projected, k: Any, tables: tuple[Any, ...]) -> Any:
        """Our queries and keys, if they are what the stock `forward` is asking for."""
        if not isinstance(k, Projected) or k.call is not self or len(tables) != 2:
            return None
        if tables[0] is not self.tables[0] or tables[1] is not self.tables[1]:
            return None
        size, counts = self.wiring.size, self.wiring.counts
        if [q.steps(), k.steps()] != steps_to_rotation(self.edges, size, self.wiring.norms):
            return None
        return (
            self.results[0].view(*self.tokens, counts[0], size).transpose(1, 2),
            self.results[1].view(*self.tokens, counts[1], size).transpose(1, 2),
        )

    # A `Projected` that has gone an unforeseen way is computed again, by the modules themselves.

    def project(self, layer: str, columns: tuple[int, int]) -> Any:
        first = self.edges[self.wiring.inputs.index(layer)]
        return self.parts[layer](computed(self.value))[..., columns[0] - first : columns[1] - first]

    def normalize(self, name: str, x: Tensor) -> Any:
        return self.parts[name](x)


def _rotation(form: rotary.Form | None, stock: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(q: Any, k: Any, *tables: Any, **others: Any) -> Any:
        result = None
        if form is not None and not others:
            if isinstance(q, Projected):
                result = q.call.rotated(q, k, tables)
            if result is None:
                result = rotary.rotated(form, computed(q), computed(k), tables)
        return stock(computed(q), computed(k), *tables, **others) if result is None else result

    return rotate


class _Registry:
    """The attention functions of `transformers`, which are to see the module, not its stand-in."""

    def __init__(self, functions: Any) -> None:
        self.functions = functions

    def get_interface(self, *args: Any) -> Callable[..., Any]:
        function = self.functions.get_interface(*args)

        def attend(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
            q, k, v = computed(q), computed(k), computed(v)
            if REHEARSAL in kwargs:
                shared = (k * v).transpose(1, 2).repeat(1, 1, q.shape[1] // k.shape[1], 1)
                return (q.transpose(1, 2) * shared).to(v.dtype), None
            module = module._module if isinstance(module, StandIn) else module
            return function(module, q, k, v, *args, **kwargs)

        return attend


@torch.compiler.assume_constant_result
def has_other_globals(kind: Any) -> bool:
    return not kind._globals.items() <= kind._home.items()


@torch.compiler.assume_constant_result
def _records_weights(hook: Any) -> bool:
    """Whether it is the hook with which `transformers` records the second of a module's results."""
    home = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    if home != ("transformers.utils.output_capturing", "output_capturing_hook"):
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    if not {"index", "key"} <= cells.keys():
        return False
    return cells["index"].cell_contents == 1 and "attentions" in cells["key"].cell_contents
