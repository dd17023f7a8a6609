"""MLPs: any module that is seen to be two GEMMs with an activation, gated or not, between."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from hopper_gemm.nn.layers import DROPOUTS, base_layer, is_layer, layer_of
from hopper_gemm.nn.lazy.branches import (
    Branch,
    Expansion,
    Hidden,
    ResidualStream,
    dropped,
    input_and_norm,
)
from hopper_gemm.nn.lazy.stand_in import part_of
from hopper_gemm.nn.obstacles import (
    activation_name,
    call_obstacle,
    fusion_obstacle,
    is_ordinary,
    layers_obstacle,
)
from hopper_gemm.nn.packed import siblings
from hopper_gemm.nn.probing import code
from hopper_gemm.nn.probing.symbols import Symbol, Term, Trace
from hopper_gemm.nn.roles.converted import Converted
from hopper_gemm.ops.block.feed_forward import feed_forward
from hopper_gemm.ops.block.parts import Ending
from hopper_gemm.torch_private import SUBMODULES

# By the activation that the gate passes through.
_GATES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


class Wiring(NamedTuple):
    """The names of an MLP's parts."""

    first: tuple[str, ...]  # one layer, or the gate and the up projection
    activation: str
    last: str  # "" where the next module holds it, as in BERT
    is_gated: bool = False
    dropout: str = ""  # of the result


class MLP(siblings.Parent):
    """What our MLPs share, whether they are built or converted."""

    _wiring: Any

    def _obstacle(self, x: Tensor | None = None) -> str:
        """Why it must call its layers and its activation one by one."""
        return fusion_obstacle(x) or self._parts_obstacle(x)

    def _parts_obstacle(self, x: Tensor | None) -> str:
        first, activation, last, is_gated, _ = self._wiring
        function = part_of(self, activation)
        name = activation_name(function)
        if not name or (is_gated and name not in _GATES):
            return f"its activation, {type(function).__name__}, has no fused form"
        if why := call_obstacle(function, x):
            return f"its {activation} {why}"
        return layers_obstacle(self, (*first, last) if last else first, x, len(first))

    def _arrange(self) -> None:
        if self._wiring is not None:
            siblings.arrange(self, self._wiring.first, adjoins=False)  # the kernel takes a pair

    def _first_half(self) -> tuple[list[Any], str, str]:
        """The first layers, the activation and the FP8 recipe."""
        wiring, parts = self._wiring, getattr(self, SUBMODULES)
        activation = activation_name(parts[wiring.activation])
        layers = [layer_of(parts[name]) for name in wiring.first]
        float8 = base_layer(parts[wiring.first[0]])._float8
        return layers, _GATES[activation] if wiring.is_gated else activation, float8

    def _fused(self, x: Tensor) -> Tensor:
        wiring, parts = self._wiring, getattr(self, SUBMODULES)
        layers, activation, float8 = self._first_half()
        ending = Ending(layer_of(parts[wiring.last]))
        result: Tensor = feed_forward(x, None, layers, activation, ending, None, float8)
        if wiring.dropout:
            result = getattr(self, wiring.dropout)(result)
        return result

    def _defer(self, stream: ResidualStream, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This call's lazy result, or None if the module must be called."""
        if len(args) != 1 or kwargs or self._wiring is None:
            return None
        x, norm = input_and_norm(args[0])
        if not is_ordinary(x) or call_obstacle(self, x) or self._parts_obstacle(x):
            return None
        wiring, parts = self._wiring, getattr(self, SUBMODULES)
        layers, activation, float8 = self._first_half()
        expansion = Expansion(norm, layers, activation)
        if not wiring.last:
            return Hidden(x, self, expansion, float8) if norm is None else None
        branch = Branch(stream, x, layer_of(parts[wiring.last]), float8, expansion)
        return dropped(getattr(self, wiring.dropout), branch) if wiring.dropout else branch


class ConvertedMLP(Converted, MLP):
    """The role of an MLP."""

    @staticmethod
    def _recognise(module: nn.Module) -> Wiring | None:
        parts, forward = dict(module.named_children()), type(module).forward
        layers = [name for name, part in parts.items() if is_layer(part)]
        others = [part for name, part in parts.items() if name not in layers]
        if not layers or not others or any(list(part.children()) for part in others):
            return None
        if not code.is_straight(forward) or len(code.parameter_names(forward)) != 1:
            return None
        trace = Trace(module)
        try:
            result = trace.run(SimpleNamespace(**trace.parts))
        except Exception:  # it does more than call its parts
            return None
        wiring = _match(result.term, parts) if isinstance(result, Symbol) else None
        if wiring is None or is_layer(parts[wiring.activation]):
            return None
        projections = [*wiring.first, *filter(None, [wiring.last])]
        named = [*projections, wiring.activation, *filter(None, [wiring.dropout])]
        if sorted(trace.called()) != sorted(named) or not set(projections) <= set(layers):
            return None
        # Half an MLP is also a pooler, or a head. Only BERT's kind has a second half elsewhere.
        return wiring if wiring.last or type(module).__name__.endswith("Intermediate") else None

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or kwargs or not self._wiring.last or self._obstacle(args[0]):
            return self._own_forward(args, kwargs)
        return self._fused(args[0])


def _match(term: Term, parts: dict[str, nn.Module]) -> Wiring | None:
    dropout = last = ""
    if term[0] == "call" and type(parts[term[1]]) in DROPOUTS:
        _, dropout, term = term
    if term[:1] == ("call",) and is_layer(parts[term[1]]):
        _, last, term = term
    match term:
        case ("call", activation, ("call", first, ("input", _))) if last or not dropout:
            return Wiring((first,), activation, last, False, dropout)
        case ("multiply", left, right) if last:
            for factors in ((left, right), (right, left)):
                if gating := _match_gate(factors):
                    return Wiring(*gating, last, True, dropout)
    return None


def _match_gate(factors: tuple[Term, Term]) -> tuple[tuple[str, ...], str] | None:
    match factors:
        case ("call", activation, ("call", gate, ("input", _))), ("call", up, ("input", _)):
            return (gate, up), activation
        case ("call", activation, ("half", 0, both)), ("half", 1, ("call", name, ("input", _))):
            return ((name,), activation) if both == factors[1][2] else None
    return None
