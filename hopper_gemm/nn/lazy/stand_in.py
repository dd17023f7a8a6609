"""What a stock `forward` runs against, in place of its module and its parts."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from hopper_gemm.nn.roles.converted import UnrecognisedError
from hopper_gemm.torch_private import SUBMODULES


class StandIn:
    """The `self` of a stock `forward`: the module, but for `parts`."""

    forward = None  # the checkpointing in `transformers` acts only round its class's own `forward`

    def __init__(self, module: nn.Module, parts: dict[str, Any]) -> None:
        self._module = module
        for name, part in parts.items():
            setattr(self, name, part)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property
    def feed_forward_chunk(self) -> Callable[..., Any]:
        """The second half of BERT's layer. Any other method gets the module itself."""
        return _FeedForwardChunk(self)


class _FeedForwardChunk:
    """A bound method. BERT asks for its signature, and Dynamo cannot find a real one's here."""

    __signature__ = inspect.signature(lambda attention_output: None)

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in

    def __call__(self, attention_output: Any) -> Any:
        kind: Any = type(self._stand_in._module)
        return kind.feed_forward_chunk(self._stand_in, attention_output)


class Part:
    """A submodule whose calls go to `handle(name, args, kwargs)`."""

    def __init__(self, owner: nn.Module, name: str, handle: Callable[..., Any]) -> None:
        self._owner, self._name, self._handle = owner, name, handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self._name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self._owner, self._name), name)


def part_of(module: nn.Module, name: str) -> Any:
    """`getattr`, but quicker for a submodule. A plain function may have taken one's place."""
    parts = getattr(module, SUBMODULES)
    return parts[name] if name in parts else getattr(module, name)


def methods_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the helper methods that the module's own class defines."""
    return tuple(
        name
        for name, member in vars(type(module)).items()
        if type(member) is FunctionType and name != "forward" and not name.startswith("__")
    )


def refused_methods(module: nn.Module) -> dict[str, Any]:
    """Parts for a trial run, which must not reach the real submodules through a method."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise UnrecognisedError(f"it also calls its {name}")

    names = [name for name in methods_of(module) if not hasattr(StandIn, name)]
    return {name: functools.partial(refuse, name) for name in names}
