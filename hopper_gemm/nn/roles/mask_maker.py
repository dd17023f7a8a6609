"""The model of `transformers` that makes its layers' masks, such as `LlamaModel`.

Its stock code runs, with our `create_*_mask` among its globals.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from hopper_gemm.nn.probing import code
from hopper_gemm.nn.roles.attention import has_other_globals
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError

_CREATOR = re.compile(r"create_\w*(causal|bidirectional)\w*_mask|create_masks_for_generate")
_POSITIONS = "position_ids"
_TYPE_TESTS = {"Tensor", "is_tensor"}  # these could tell our mask from a dense one


class MaskMaker(Converted):
    """The role of such a model. Its wiring is the name of its family's default attention."""

    _substituted: Any  # the stock `forward`, with our functions
    _with_own_positions: Any  # the same, for a call that is given no positions
    _positions_place: int  # among the arguments
    _home: dict[str, Any]  # as for `Attention`
    _globals: dict[str, Any]

    @classmethod
    def _prepare(cls) -> None:
        from hopper_gemm.nn.attention import function, masking, recognition

        function.register()
        forward, default = cls._stock_forward, recognition.default_of(cls._replaces)
        methods = _making_methods(cls._replaces)
        cls._home = inspect.unwrap(next(iter(methods.values()))).__globals__
        names = {name for method in methods.values() for name in code.names_in(method)}
        cls._globals = {name: cls._home[name] for name in names if name in cls._home}
        cls._substituted = cls._with_own_positions = forward
        cls._positions_place = 0
        for name, method in methods.items():
            ours = code.with_globals(method, masking.creators(default))
            if name != "forward":
                setattr(cls, name, _method(cls._replaces, name, method, ours))
                continue
            cls._substituted = cls._with_own_positions = ours
            parameters = code.parameter_names(forward)
            if _POSITIONS in parameters and "arange" in code.names_in(forward):
                cls._with_own_positions = code.with_globals(method, masking.creators(default, True))
                cls._positions_place = parameters.index(_POSITIONS)

    @classmethod
    def _is_stale(cls) -> bool:
        return cls._replaces.forward is not cls._stock_forward or has_other_globals(cls)

    def _converted_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(self)
        if len(args) <= kind._positions_place and kwargs.get(_POSITIONS) is None:
            return kind._with_own_positions(self, *args, **kwargs)
        return kind._substituted(self, *args, **kwargs)

    def _is_active(self) -> bool:
        return self._wiring is not None and not type(self)._is_stale()


def makes_masks(kind: type[nn.Module]) -> bool:
    return issubclass(kind, MaskMaker) or bool(_making_methods(kind))


def is_substitutable(kind: type[nn.Module]) -> bool:
    from hopper_gemm.nn.attention.masking import CREATORS

    methods = _making_methods(kind).values()
    if kind.__module__.startswith("torch.") or not CREATORS:  # FSDP2 has changed its class
        return False
    for method in methods:
        names, scope = set(code.names_in(method)), inspect.unwrap(method).__globals__
        if names & _TYPE_TESTS or any(scope.get(x) is not CREATORS[x] for x in names & {*CREATORS}):
            return False
        try:
            code.with_globals(method, {})
        except UnrecognisedError:
            return False
    return True


def masks_for_generate(maker: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`create_masks_for_generate`, for a model round `maker`. Pickles name this function."""
    from transformers.masking_utils import create_masks_for_generate

    from hopper_gemm.nn.attention.masking import creator_for_generate

    if isinstance(maker, MaskMaker) and maker._is_active():
        return creator_for_generate(maker._wiring)(*args, **kwargs)
    return create_masks_for_generate(*args, **kwargs)


def _making_methods(kind: Any) -> dict[str, Any]:
    """Those of a model's methods that call a `create_*_mask`, such as BERT's helper."""
    return _methods_by_forward(kind, kind.forward) if hasattr(kind, "_supports_sdpa") else {}


@functools.cache
def _methods_by_forward(kind: type[nn.Module], forward: Any) -> dict[str, Any]:
    """A patched `forward` is another key of the cache."""
    # `generate` only hands its masks to the model, and `masks_for_generate` serves it.
    bases = [x for x in reversed(kind.__mro__) if x.__name__ != "GenerationMixin"]
    members = {name: each for base in bases for name, each in vars(base).items()}
    return {
        name: each
        for name, each in members.items()
        if type(each) is FunctionType and any(map(_CREATOR.fullmatch, code.names_in(each)))
    }


def _method(stock: type, name: str, original: Any, ours: Any) -> Callable[..., Any]:
    def method(self: MaskMaker, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        is_ours = current is original and self._is_active()
        return (ours if is_ours else current)(self, *args, **kwargs)

    return method
