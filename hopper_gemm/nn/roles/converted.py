"""The classes that `convert` makes, one for each stock class that it recognises."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

from torch import nn


class UnrecognisedError(Exception):
    """A module looks like one that we fuse, but may compute something else. Gives the reason."""


class Unscriptable:
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"TorchScript cannot run a converted {type(self).__name__}. Call "
            "hopper_gemm.nn.revert(model) first."
        )


class Converted(Unscriptable, nn.Module):
    """The base of each role that a stock class can play: a norm, an MLP, attention, and so on.

    `class_for` puts a role in front of a stock class. The result has that class's name, module and
    signature, since `transformers`, Accelerate and FSDP go by those.
    """

    _wiring: Any = None  # what `_recognise` found in this instance
    _replaces: Any
    _stock_forward: Any  # as it was when the class was made
    _our_forward: Any

    @staticmethod
    def _recognise(module: nn.Module) -> Any:
        """The wiring of a stock module; None, if it is nothing like this role; or it raises."""
        raise NotImplementedError

    @classmethod
    def _prepare(cls) -> None:
        """Derives what all of the new class's instances share."""

    @classmethod
    def _is_stale(cls) -> bool:
        """Whether the stock code has been patched since the class was made."""
        return cls._replaces.forward is not cls._stock_forward

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _own_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(self)._replaces.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle finds a class by its name, which leads to the stock one."""
        if "_replaces" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return new_instance, type(self).__bases__, self.__getstate__()


_classes: dict[tuple[type, type], type[Converted]] = {}


def class_for(role: type[Converted], stock: type[nn.Module]) -> type[Converted]:
    kind = _classes.get((role, stock))
    if kind is None or kind._is_stale():
        names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        members = {"forward": _forward_like(stock), "_replaces": stock}
        kind = _classes[role, stock] = type(stock.__name__, (role, stock), names | members)
        # The stock class's `__init_subclass__` may have wrapped our function, to checkpoint it.
        kind._stock_forward, kind._our_forward = stock.forward, kind.forward
        kind._prepare()
    return kind


def _forward_like(stock: type[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(stock.forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Accelerate's autocast may still hold this function after `revert`.
        if not isinstance(self, Converted):
            return stock.forward(self, *args, **kwargs)
        if self._wiring is None or type(self)._is_stale():
            return self._own_forward(args, kwargs)
        return self._converted_forward(args, kwargs)

    return forward


def new_instance(role: type[Converted], stock: type[nn.Module]) -> Converted:
    """Pickles name this function."""
    return object.__new__(class_for(role, stock))
