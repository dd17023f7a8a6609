"""The rule: where our path would skip something that PyTorch's would do, take the one that does it.

Each `*_obstacle` returns what stands in our way, in words, or "" if nothing does. The modules ask
at every call, and `conversion_report` asks with no input. Dynamo traces all of this.
"""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.packed import Packed, can_share_a_launch
from hopper_gemm.nn.layers import (
    DROPOUTS,
    LAYERS,
    LayerClass,
    active_adapters,
    base_layer,
    is_lora,
    lora_parts,
)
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
    is_any_autocast_enabled,
    weight_and_bias,
)

PATCHED = "its class's forward method has been replaced"
_GLOBAL_HOOK = "a hook is set on every module"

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
    if (bias is None or type(bias) in _PLAIN) and is_ordinary(weight):
        return ""
    if kind := _unusual_kind(weight):
        return f"its weight is {kind}"
    if bias is not None and type(bias) not in _PLAIN and (kind := _unusual_kind(bias)):
        return f"its bias is {kind}"
    if weight.dtype not in DTYPE_NAMES:
        return f"its weight is {weight.dtype}"
    return _device_obstacle(weight)


def packed_obstacle(x: Any, weight: Packed, bias: Any) -> str:
    """`tensor_obstacle`, for a packed weight."""
    if x is not None and type(x) not in _PLAIN:
        return f"its input is a {type(x).__name__}"
    return _input_obstacle(x) or _packed_weight_obstacle(weight, bias)


def _packed_weight_obstacle(weight: Packed, bias: Any) -> str:
    if weight.dtype not in DTYPE_NAMES:
        return f"its weight is {weight.dtype}"
    if bias is not None and type(bias) not in _PLAIN and (kind := _unusual_kind(bias)):
        return f"its bias is {kind}"
    return _device_obstacle(weight.codes)


def _device_obstacle(weight: Any) -> str:
    return (
        "" if is_served(weight) else f"its weight is on {weight.device}, which is not a Hopper GPU"
    )


def is_served(tensor: Any) -> bool:
    """Whether our ops run on its device."""
    return bool(
        _is_hopper(tensor.get_device()) if tensor.is_cuda else tensor.is_cpu or tensor.is_meta
    )


def _input_obstacle(x: Any) -> str:
    """What is unusual in the input, or in what is active round the call."""
    if x is not None and (kind := _unusual_kind(x)):
        return f"its input is {kind}"
    return _context_obstacle()


def _context_obstacle() -> str:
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


def is_ordinary(tensor: Any) -> bool:
    """Whether the ops of a block, which take no DTensor, take this tensor. Quick, and wordless."""
    return (
        type(tensor) in _PLAIN
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (_is_hopper(tensor.get_device()) if tensor.is_cuda else tensor.is_cpu or tensor.is_meta)
    )


def plain_obstacle(x: Any) -> str:
    """Why the ops of a block cannot take this input, here and now."""
    return _context_obstacle() if x is None or is_ordinary(x) else "its input is unusual"


def fusion_obstacle(x: Any) -> str:
    """Why no module may now skip the call of a part. A block asks once, for all of its parts."""
    return _GLOBAL_HOOK if has_global_module_hooks() else plain_obstacle(x)


def norm_obstacle(x: Any, weight: Any) -> str:
    """Why our RMSNorm cannot stand in for the module's own code."""
    if x is None:
        return _weight_obstacle(weight, None)
    if not is_ordinary(weight):
        return "its weight is unusual"
    return plain_obstacle(x) or ("" if x.shape[-1:] == weight.shape else "its weight broadcasts")


def head_obstacle(owner: nn.Module, name: str, x: Any) -> str:
    """Why `owner` must call the layer of this name, instead of giving its weight to the loss."""
    if has_global_module_hooks():
        return _GLOBAL_HOOK
    layer = getattr(owner, SUBMODULES).get(name)
    if not isinstance(layer, nn.Linear) or not (type(layer) is nn.Linear or type(layer) in LAYERS):
        return f"its {name} {_foreign(layer)}"
    if getattr(layer, "_float8", ""):
        return f"its {name} runs in FP8"
    if getattr(layer, "_is_packed", False):
        return f"its {name} is packed"
    return _reading_obstacle(name, layer, x) or _input_obstacle(x)


def layers_obstacle(owner: nn.Module, names: tuple[str, ...], x: Any, siblings: int = 3) -> str:
    """Why `owner` must call the layers with these names, instead of giving them to one op.

    The first `siblings` of them read one input.
    """
    parts: dict[str, Any] = getattr(owner, SUBMODULES)
    recipe, has_packed = None, False
    for name in names:
        layer: Any = parts.get(name)
        if type(layer) not in LAYERS and is_lora(type(layer)):
            if why := _adapter_obstacle(layer, x):
                return f"its {name} {why}"
            layer = base_layer(layer)
        if type(layer) not in LAYERS:
            return f"its {name} {_foreign(layer)}"
        if layer._is_packed:
            has_packed, why = True, _packed_reading_obstacle(name, layer, x)
        else:
            why = _reading_obstacle(name, layer, x)
        if why:
            return why
        if recipe is not None and recipe != layer._float8:
            return "its layers differ in their FP8 recipes"
        recipe = layer._float8
    return _packing_obstacle(parts, names[:siblings]) if has_packed else ""


def _packing_obstacle(parts: dict[str, Any], names: tuple[str, ...]) -> str:
    first = base_layer(parts[names[0]])
    for name in names[1:]:
        layer = base_layer(parts[name])
        if layer._is_packed != first._is_packed:
            return f"only one of its {names[0]} and {name} is packed"
        if layer._is_packed and not can_share_a_launch(first._held(), layer._held()):
            return f"its {names[0]} and {name} are packed in different ways"
    return ""


def _packed_reading_obstacle(name: str, layer: Any, x: Any) -> str:
    if why := call_obstacle(layer, x):
        return f"its {name} {why}"
    weight = layer._held()
    if why := _packed_weight_obstacle(weight, layer.bias):
        return f"in its {name}, {why}"
    if x is not None and weight.dtype is not x.dtype and not is_any_autocast_enabled():
        return f"its {name} and its input differ in dtype"
    return ""


def _foreign(layer: object) -> str:
    return "has an adapter" if hasattr(layer, "base_layer") else "is not one of our layers"


def _reading_obstacle(name: str, layer: Any, x: Any) -> str:
    if why := call_obstacle(layer, x):
        return f"its {name} {why}"
    if "weight_grad" in layer.__dict__ and layer.weight_grad is not None:
        return f"its {name} has a weight_grad"
    weight, bias = weight_and_bias(layer)
    if x is None:  # between calls, FSDP2 holds as DTensors the weights that a call finds whole
        why = _weight_obstacle(weight, bias)
        return f"in its {name}, {why}" if why else ""
    if not is_ordinary(weight) or not (bias is None or type(bias) in _PLAIN):
        return f"its {name} has unusual tensors"
    if weight.dtype is not x.dtype and not is_any_autocast_enabled():
        return f"its {name} and its input differ in dtype"
    return ""


def _adapter_obstacle(layer: Any, x: Any) -> str:
    """Why PEFT's layer is more than its base layer and one plain LoRA."""
    if why := call_obstacle(layer, x):
        return why
    if layer.merged_adapters or layer.disable_adapters:
        return "has an adapter that is merged or disabled"
    names = active_adapters(layer)
    if len(names) != 1:
        return f"has {len(names)} active adapters"
    if names[0] in layer.lora_variant:
        return "has an adapter that is a variant of LoRA"
    down, up, dropout = lora_parts(layer, names[0])
    if type(dropout) not in DROPOUTS or call_obstacle(dropout, x):
        return "has an adapter whose dropout must be called"
    for part in (down, up):
        if not (type(part) is nn.Linear or type(part) in LAYERS) or call_obstacle(part, x):
            return "has an adapter whose layers must be called"
        weight, bias = weight_and_bias(part)
        if bias is not None or part.__dict__.get("weight_grad") is not None:
            return "has an adapter with a bias or a weight_grad"
        if _weight_obstacle(weight, None) or (x is not None and type(weight) not in _PLAIN):
            return "has an adapter with an unusual weight"
    return ""


def is_patched(kind: Any) -> bool:
    """Whether the class's `forward` comes from another package, whatever name it bears."""
    answer: bool = is_foreign(kind.forward, kind)
    return answer


@torch.compiler.assume_constant_result
def is_foreign(function: Any, kind: type) -> bool:
    """Whether the function comes from another package than the class."""
    home = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return home != kind.__module__ and home.split(".")[0] != kind.__module__.split(".")[0]


def enter_layer(kind: Any, *, is_transposed: bool = False) -> None:
    """Makes one of our linear layers' classes known."""
    stock = None if is_patched(kind._replaces) else kind._replaces.forward
    LAYERS[kind] = LayerClass(is_transposed, (kind.forward, stock))


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance hides its class's `forward` behind another."""
    if "forward" not in module.__dict__:
        return False
    # Removing one of Accelerate's hooks leaves the class's own method there.
    return getattr(module.forward, "__func__", None) is not type(module).forward


def call_obstacle(module: Any, x: Any, *, calls_hooks: bool = False) -> str:
    """What calling the module on `x` would do, beyond what its class is known to."""
    if has_hooks(module) and not calls_hooks:
        return "has a hook"
    if "forward" in module.__dict__ and has_own_forward(module):
        if "_hf_hook" not in module.__dict__:
            return "has had its forward replaced"
        if not _is_idle_hook(module, x):
            return "has a hook"
    kind: Any = type(module)
    if kind in LAYERS and LAYERS[kind].forwards == (kind.forward, kind._replaces.forward):
        return ""
    if hasattr(kind, "_our_forward"):  # a subclass may have its own
        is_stale = hasattr(kind, "_stock_forward") and kind._is_stale()
        is_known = kind.forward is kind._our_forward and not is_stale
    else:
        is_known = not (is_patched(kind) or (kind in LAYERS and is_patched(kind._replaces)))
    return "" if is_known else "is of a class whose forward has been replaced"


def _is_idle_hook(module: Any, x: Any) -> bool:
    """Whether Accelerate's hook would only move the input to the device that it is on."""
    hook, kind = module._hf_hook, type(module._hf_hook)
    if (kind.__module__, kind.__name__) != ("accelerate.hooks", "AlignDevicesHook") or hook.offload:
        return False
    if not is_behind_accelerate(module):
        return False
    device = hook.execution_device
    return x is None or device is None or torch.device(device) == x.device


def is_behind_accelerate(module: Any) -> bool:
    """Whether nothing but Accelerate's hook stands between a call and the class's `forward`."""
    return (
        hasattr(module, "_hf_hook")
        and isinstance(module.forward, functools.partial)
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )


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
