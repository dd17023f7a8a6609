"""Reads a linear layer, with or without PEFT's LoRA, as the `Layer` that the ops take."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.block.parts import Adapter, Layer
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.torch_private import SUBMODULES, is_any_autocast_enabled, weight_and_bias


class LayerClass(NamedTuple):
    is_transposed: bool  # its weight is (in, out)
    forwards: tuple[Any, Any]  # its own and the stock one, unpatched: to compare is quick


LAYERS: dict[type, LayerClass] = {}  # our linear layers' classes, which enter themselves
DROPOUTS = (nn.Dropout, nn.Identity)


def layer_of(module: Any) -> Layer:
    """The layer's tensors. `layers_obstacle` says whether they are all that there is to it."""
    base, adapter = module, None
    if type(module) not in LAYERS:
        base, [name] = base_layer(module), active_adapters(module)
        down, up, dropout = lora_parts(module, name)
        matrices = weight_and_bias(down)[0], weight_and_bias(up)[0]
        adapter = Adapter(*matrices, float(module.scaling[name]), dropout_rate(dropout))
    if base._is_packed:
        return Layer(base._held(), base.bias, adapter)
    weight, bias = weight_and_bias(base)
    return Layer(transposed(weight) if LAYERS[type(base)].is_transposed else weight, bias, adapter)


def width_of(layer: Layer) -> int:
    """Its number of outputs."""
    weight = layer.weight
    count: int = (weight.codes if isinstance(weight, Packed) else weight).shape[0]
    return count


def transposed(weight: torch.Tensor) -> torch.Tensor:
    """A `Conv1D`'s weight as (out, in). Autocast comes first: it remembers no cast of a view."""
    return (autocast(weight) if is_any_autocast_enabled() else weight).T


def stored(module: Any, name: str) -> Any:
    """The tensor, or what it is computed from: to run a parametrization may change its state."""
    if parametrize.is_parametrized(module, name):
        sources = module.parametrizations[name]
        return sources.original if sources.is_tensor else sources.original0
    return getattr(module, name, None)


def base_layer(module: Any) -> Any:
    """The layer inside an adapter's wrapper, or `module` itself."""
    parts = getattr(module, SUBMODULES)  # a script module's has no `get`
    return parts["base_layer"] if "base_layer" in parts else module  # noqa: SIM401


def is_layer(module: object) -> bool:
    """Whether this is a linear layer of any library, whatever wraps it."""
    if not isinstance(module, nn.Module):
        return False
    base = base_layer(module)
    return hasattr(base, "out_features") or hasattr(base, "nf")


def features(module: Any) -> tuple[int, int]:
    """The layer's numbers of inputs and outputs."""
    base = base_layer(module)
    return (base.nx, base.nf) if hasattr(base, "nf") else (base.in_features, base.out_features)


def dropout_rate(module: Any) -> float:
    """The probability with which one of `DROPOUTS` would now drop an element."""
    return float(module.p) if module.training and type(module) is nn.Dropout else 0.0


def is_lora(kind: type) -> bool:
    """By name, so that `peft` need not be imported."""
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def active_adapters(layer: Any) -> list[str]:
    held = getattr(getattr(layer, SUBMODULES)["lora_A"], SUBMODULES)
    return [name for name in layer.active_adapters if name in held]


def lora_parts(layer: Any, name: str) -> tuple[Any, Any, Any]:
    """The adapter's two layers, and its dropout."""
    parts = getattr(layer, SUBMODULES)
    return parts["lora_A"][name], parts["lora_B"][name], parts["lora_dropout"][name]
