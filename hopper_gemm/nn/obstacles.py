"""The rule: where our path would skip something that PyTorch's would do, take the one that does it.

Each `*_obstacle` returns what stands in our way, in words, or "" if nothing does. The modules ask
at every call, and `conversion_report` asks with no input. Dynamo traces all of this.
"""

import functools
from collections.abc import Container
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.runtime import gpu
from hopper_gemm.torch_private import (
    DUAL_LEVEL,
    SUBMODULES,
    WRAPPERS,
    FakeTensor,
    FunctionalTensor,
    builtin_linear,
    count_function_modes,
    function_modes,
    has_func_transforms,
    has_global_module_hooks,
    has_hooks,
    weight_and_bias,
)

PATCHED = "its class's forward method has been replaced"

# The last two stand for plain tensors while `torch.export` traces.
_PLAIN = (torch.Tensor, nn.Parameter, FakeTensor, FunctionalTensor)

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


def tensor_obstacle(x: Any, weight: Any, bias: Any) -> str:
    """Why our GEMM cannot stand in for `F.linear` on these tensors, here and now."""
    return _input_obstacle(x) or _weight_obstacle(weight, bias)


def _weight_obstacle(weight: Any, bias: Any) -> str:
    if kind := _unusual_kind(weight):
        return f"its weight is {kind}"
    if bias is not None and type(bias) not in _PLAIN and (kind := _unusual_kind(bias)):
        return f"its bias is {kind}"
    if weight.dtype not in DTYPE_NAMES:
        return f"its weight is {weight.dtype}"
    if not (_is_hopper(weight.device.index) if weight.is_cuda else weight.is_cpu or weight.is_meta):
        return f"its weight is on {weight.device}, which is not a Hopper GPU"
    return ""


def _input_obstacle(x: Any) -> str:
    """What is unusual in the input, or in what is active round the call."""
    if x is not None and (kind := _unusual_kind(x)):
        return f"its input is {kind}"
    if has_func_transforms() or getattr(forward_ad, DUAL_LEVEL) >= 0:
        return "a transform of torch.func, or forward-mode AD, is active"
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit is tracing"
    if functional.linear is not builtin_linear:
        return "torch.nn.functional.linear has been replaced"
    if count_function_modes():
        for mode in function_modes():
            # PyTorch's own set the default device, or trace.
            if not type(mode).__module__.startswith("torch."):
                return f"the mode {type(mode).__name__} is active"
    return ""


def bypass_obstacle(
    owner: nn.Module, names: tuple[str, ...], kinds: Container[type], x: Any
) -> str:
    """Why `owner` must call the layers with these names, instead of reading their weights."""
    if has_global_module_hooks():
        return "a hook is set on every module"
    for name in names:
        layer: Any = getattr(owner, SUBMODULES).get(name)
        if type(layer) not in kinds:
            what = "has an adapter" if hasattr(layer, "base_layer") else "is not one of our layers"
            return f"its {name} {what}"
        if why := _call_obstacle(layer):
            return f"its {name} {why}"
        if "weight_grad" in layer.__dict__ and layer.weight_grad is not None:
            return f"its {name} has a weight_grad"
        weight, bias = weight_and_bias(layer)
        if why := _weight_obstacle(weight, bias):
            return f"in its {name}, {why}"
        # Between calls, FSDP2 holds as DTensors the weights that a call finds whole.
        if x is not None and type(weight) not in _PLAIN:
            return f"its {name} is sharded"
    return _input_obstacle(x)


def mlp_obstacle(
    owner: nn.Module,
    names: tuple[str, ...],
    kinds: Container[type],
    activation: str,
    fusable: Container[str],
    x: Any,
) -> str:
    """Why an MLP must call its layers and its activation, which are named, one by one."""
    parts: dict[str, Any] = getattr(owner, SUBMODULES)
    function = parts[activation] if activation in parts else getattr(owner, activation)
    if activation_name(function) not in fusable:
        return f"its activation, {type(function).__name__}, has no fused form"
    if why := _call_obstacle(function):
        return f"its {activation} {why}"
    if why := bypass_obstacle(owner, names, kinds, x):
        return why
    recipe = parts[names[0]]._float8
    for name in names[1:]:
        if parts[name]._float8 != recipe:
            return "its layers differ in their FP8 recipes"
    return ""


def is_patched(kind: Any) -> bool:
    """Whether the class's `forward` comes from another package, whatever name it bears."""
    is_foreign: bool = _is_foreign(kind.forward, kind)
    return is_foreign


@torch.compiler.assume_constant_result
def _is_foreign(function: Any, kind: type) -> bool:
    home = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return home != kind.__module__ and home.split(".")[0] != kind.__module__.split(".")[0]


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance hides its class's `forward` behind another."""
    if "forward" not in module.__dict__:
        return False
    # Removing one of Accelerate's hooks leaves the class's own method there.
    return getattr(module.forward, "__func__", None) is not type(module).forward


def _call_obstacle(module: nn.Module) -> str:
    """What calling the module would do, beyond what its class is known to."""
    if has_hooks(module):
        return "has a hook"
    if "forward" in module.__dict__ and has_own_forward(module):
        return "has a hook" if hasattr(module, "_hf_hook") else "has had its forward replaced"
    replaced = getattr(type(module), "_replaces", None)
    if is_patched(type(module)) or (replaced is not None and is_patched(replaced)):
        return "is of a class whose forward has been replaced"
    return ""


def _unusual_kind(tensor: Any) -> str:
    kind = type(tensor)
    if kind in _PLAIN:
        return "" if tensor.layout is torch.strided and not tensor.is_nested else "sparse or nested"
    if kind.__name__ not in WRAPPERS:
        return f"a {kind.__name__}"
    if torch.compiler.is_dynamo_compiling():  # which cannot look inside every wrapper
        return ""
    return _unusual_kind(getattr(tensor, WRAPPERS[kind.__name__]))


@torch.compiler.assume_constant_result
def _is_hopper(device: int) -> bool:
    return _asked_once(device)


@functools.cache
def _asked_once(device: int) -> bool:
    return not torch.cuda.is_available() or gpu.is_hopper(device)  # a fake tensor needs no card
