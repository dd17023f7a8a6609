"""Transformer layers: the norms and residual adds between their parts move into the parts' ops.

The stock `forward` runs, against a stand-in whose parts give the lazy values of `branches`. A part
that must be called is, on real tensors, and the others stay fused.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hopper_gemm.nn.layers import DROPOUTS, is_layer
from hopper_gemm.nn.lazy.branches import Branch, ResidualStream, branch_of, dropped
from hopper_gemm.nn.lazy.stand_in import Part, StandIn, part_of, refused_methods
from hopper_gemm.nn.lazy.value import computed
from hopper_gemm.nn.obstacles import call_obstacle, fusion_obstacle, layers_obstacle
from hopper_gemm.nn.probing import code
from hopper_gemm.nn.probing.symbols import Term, Trace
from hopper_gemm.nn.roles.attention import REHEARSAL, Attention, norm_part_obstacle, rehearse
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError
from hopper_gemm.nn.roles.experts import Experts
from hopper_gemm.nn.roles.mlp import MLP
from hopper_gemm.nn.roles.norm import Normalizer


class Wiring(NamedTuple):
    """The names of a block's parts."""

    called: tuple[str, ...]
    lazy: tuple[str, ...]  # those whose result a later op can take on
    layers: tuple[str, ...]  # those of `lazy` that are linear layers
    unknown: tuple[str, ...]  # those that feed a residual add, and that we cannot fuse
    mixtures: tuple[str, ...] = ()  # those that feed one, and hold our experts. They are called.
    paired: tuple[str, ...] = ()  # those whose result is the first of a pair


class Block(Converted):
    """The role of a transformer layer."""

    _wiring: Wiring

    @staticmethod
    def _recognise(module: nn.Module) -> Wiring | None:
        parts = dict(module.named_children())
        has_attention = any("Attention" in type(part).__name__ for part in parts.values())
        has_sublayer = any(isinstance(part, Attention | MLP) for part in parts.values())
        is_ending = is_layer(parts.get("dense")) and type(module).__name__.endswith("Output")
        if not (has_sublayer or is_ending) or hasattr(module, "config_class"):  # a whole model
            return None
        try:
            return _traced(module)
        except Exception:
            if has_attention:
                raise
            return None

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if fusion_obstacle(None):
            return self._own_forward(args, kwargs)
        wiring = self._wiring
        call = _Call(self, REHEARSAL in kwargs)
        parts = {name: Part(self, name, call.part) for name in wiring.called}
        return computed(type(self)._stock_forward(StandIn(self, parts), *args, **kwargs))

    def _defer(self, stream: ResidualStream, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As a part of another block, it takes lazy values."""
        if self._wiring is None or call_obstacle(self, None):
            return None
        return self._converted_forward(args, kwargs)

    def _obstacle(self) -> str:
        """The first thing that a call could not now fuse."""
        wiring = self._wiring
        if why := fusion_obstacle(None):
            return why
        for name in wiring.unknown:
            return f"its {name}, a {type(getattr(self, name)).__name__}, keeps its own code"
        for name in wiring.lazy:
            if name in wiring.layers:
                if why := layers_obstacle(self, (name,), None):
                    return why
            elif why := _part_obstacle(getattr(self, name)):
                return f"its {name} {why}"
        return ""

    def _rehearse(self, tokens: int) -> Tensor:
        return rehearse(self, tokens)

    def _rehearsed_apart(self) -> list[nn.Module]:
        """A router may read its input's values, so a rehearsal of the block leaves these out."""
        return [getattr(self, name) for name in self._wiring.mixtures]


def _part_obstacle(part: Any) -> str:
    if type(part) in DROPOUTS:
        return call_obstacle(part, None)
    if isinstance(part, Normalizer):
        return norm_part_obstacle(part)
    if not isinstance(part, Attention | MLP | Block):
        return "is not one of our modules"
    why = part._bypass_obstacle(None) if isinstance(part, Attention) else call_obstacle(part, None)
    return why or ("is not wholly fused" if part._obstacle() else "")


class _Call:
    """One call of a block. It answers for the parts."""

    def __init__(self, block: Block, is_rehearsal: bool) -> None:
        self.block, self.wiring, self.is_rehearsal = block, block._wiring, is_rehearsal
        self.stream = ResidualStream()

    def part(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, result = part_of(self.block, name), None
        if self.is_rehearsal and name in self.wiring.mixtures:
            x = computed((*args, *kwargs.values())[0])
            result = (x, None) if name in self.wiring.paired else x
        elif name in self.wiring.lazy:
            if isinstance(module, (Normalizer, Attention, MLP, Block)):
                result = module._defer(self.stream, args, kwargs)
            elif len(args) == 1 and not kwargs:
                if name in self.wiring.layers:
                    result = branch_of(self.block, name, self.stream, args[0])
                elif isinstance(args[0], Branch):
                    result = dropped(module, args[0])
        return module(*computed(args), **computed(kwargs)) if result is None else result


def _traced(module: nn.Module) -> Wiring | None:
    forward, parts = type(module).forward, dict(module.named_children())
    code.check_substitutable(forward)
    code.check_substitutable(getattr(type(module), "feed_forward_chunk", forward))
    trace = Trace(module)
    trace.run(StandIn(module, refused_methods(module) | trace.parts))

    lazy: list[str] = []
    unknown: list[str] = []
    for term in trace.terms:
        match term:
            case ("add", left, right):
                branches = [_branch(operand, parts) for operand in (left, right)]
                fusable = [each for each in branches if _is_sublayer(parts.get(each.source))]
                if not fusable:
                    unknown += [each.source for each in branches if each.source]
                for after, source, fed in fusable:
                    lazy += [source, *after]
                    is_normed = fed[:1] == ("call",) and isinstance(parts[fed[1]], Normalizer)
                    if is_normed and not is_layer(parts[source]):
                        lazy.append(fed[1])
            case ("call", second, ("call", first, _)):
                half: Any = parts[first]
                if isinstance(half, MLP) and not half._wiring.last:
                    lazy += [first, second] if isinstance(parts[second], Block) else []
            case ("multiply" | "half", *_):
                raise UnrecognisedError("it does more between its parts than add and scale")
    if not lazy:
        return None
    called, names = tuple(dict.fromkeys(trace.called())), tuple(dict.fromkeys(lazy))
    layers = tuple(name for name in names if is_layer(parts[name]))
    mixtures = tuple(name for name in unknown if _is_mixture(parts[name]))
    others = tuple(name for name in unknown if name not in mixtures)
    return Wiring(called, names, layers, others, mixtures, _paired(trace))


def _is_mixture(part: nn.Module) -> bool:
    return any(isinstance(each, Experts) for each in part.modules())


def _paired(trace: Trace) -> tuple[str, ...]:
    items = [term[2] for term in trace.terms if term[:2] == ("item", 0)]
    return tuple(term[1] for term in items if term[0] == "call")


class _Path(NamedTuple):
    """How a term came from a part."""

    after: list[str]  # the norms and dropouts on the way
    source: str  # the part, or "" if the term is a sum or an input
    fed: Term  # the part's input


def _branch(term: Term, parts: dict[str, nn.Module]) -> _Path:
    after: list[str] = []
    while True:
        match term:
            case ("scale", inner) | ("item", 0, inner):
                term = inner
            case ("call", name, inner):
                if type(parts[name]) not in DROPOUTS and not isinstance(parts[name], Normalizer):
                    return _Path(after, name, inner)
                after.append(name)
                term = inner
            case _:
                return _Path(after, "", ())


def _is_sublayer(part: Any) -> bool:
    """Whether the part ends in a GEMM that can wait for its residual."""
    if isinstance(part, Attention):
        return bool(part._wiring.output)
    return bool(part._wiring.last) if isinstance(part, MLP) else is_layer(part)
