"""How one attention module comes to ask the registry for our function.

Its config is the whole model's, and perhaps another model's too, so that stays as it is. The module
gets a view of it, which names ours for as long as the config names the family's default.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

OURS = "hopper_gemm"  # in both registries
IMPLEMENTATION = "_attn_implementation"


class Layer(NamedTuple):
    """What `convert` found out about an attention module."""

    default: str  # "sdpa" or "eager": what its family runs unless the user chooses
    eager: Callable[..., Any]  # the family's own function
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    needs_dense_mask: bool  # in every call


class ConfigView:
    """The config, in all that is read or written, but for the name of its attention."""

    _config: Any
    _layer: Layer

    def __init__(self, config: Any, layer: Layer) -> None:
        from hopper_gemm.nn.attention import function

        function.register()  # here, since a new process may get the model from a pickle
        vars(self).update(_config=config, _layer=layer)

    @property
    def _attn_implementation(self) -> Any:
        chosen = self._config._attn_implementation
        return OURS if chosen == self._layer.default else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A tool may put back the name that it read here.
        is_ours = name == IMPLEMENTATION and value == OURS
        setattr(self._config, name, self._layer.default if is_ours else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self._config, self._layer)

    def __repr__(self) -> str:
        return repr(self._config)


def view_of(module: nn.Module) -> ConfigView | None:
    config = vars(module).get("config")
    return config if isinstance(config, ConfigView) else None


def refusal() -> ValueError:
    return ValueError(
        f"attn_implementation is {OURS!r}, which is not for a config to choose. Leave it at the "
        "model's default, and call hopper_gemm.nn.convert(model)."
    )
