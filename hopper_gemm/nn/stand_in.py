"""What a stock `forward` runs against, in place of its module and its parts."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn


class StandIn:
    """The `self` of a stock `forward`: the module, but for `parts`.

    `methods` names those of the module's methods that are to see the stand-in too.
    """

    forward = None  # the checkpointing in `transformers` acts only round its class's own `forward`

    def __init__(
        self, module: nn.Module, parts: dict[str, Any], methods: tuple[str, ...] = ()
    ) -> None:
        self._module, self._parts, self._methods = module, parts, methods

    def __getattr__(self, name: str) -> Any:
        if name in self._parts:
            return self._parts[name]
        if name in self._methods:
            return getattr(type(self._module), name).__get__(self)  # Dynamo has no MethodType
        return getattr(self._module, name)


class Part:
    """A submodule whose calls go to `handle(name, args, kwargs)`."""

    def __init__(self, owner: nn.Module, name: str, handle: Callable[..., Any]) -> None:
        self._owner, self._name, self._handle = owner, name, handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self._name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self._owner, self._name), name)


def methods_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the helper methods that the module's own class defines."""
    return tuple(
        name
        for name, member in vars(type(module)).items()
        if type(member) is FunctionType and name != "forward" and not name.startswith("__")
    )
