"""When an MLP may read its parts' weights instead of calling them."""

from collections.abc import Sequence

import torch
from torch import nn

# By name, so that `transformers` need not be imported.
_TRANSFORMERS_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
    "SiLUActivation": "silu",
}


def activation_name(module: object) -> str:
    """The name that `linear` knows this activation by, or "" if it does not."""
    kind = type(module)
    if kind is nn.GELU and isinstance(module, nn.GELU):
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__, "")
    return "silu" if kind is nn.SiLU else "relu" if kind is nn.ReLU else ""


def can_bypass(kinds: tuple[type, ...], layers: Sequence[nn.Module], activation: nn.Module) -> bool:
    """False where skipping a call would skip something: a hook, an adapter, a sharded weight."""
    return not any(_is_watched(module) for module in (*layers, activation)) and all(
        type(layer) in kinds
        and layer._float8 == layers[0]._float8
        and type(layer.weight) in (nn.Parameter, torch.Tensor)
        and getattr(layer, "weight_grad", None) is None
        for layer in layers
    )


def _is_watched(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._has_any_global_hook()
        or "forward" in module.__dict__
    )
