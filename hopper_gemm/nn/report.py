"""`conversion_report`: what will run on our kernels, and why the rest will not."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from hopper_gemm.nn.classes import Classes, check_model, replacements, uses_transformers
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import GatedMLP
from hopper_gemm.nn.obstacles import PATCHED, has_own_forward, is_patched, tensor_obstacle

_MLP_NAME = re.compile("mlp|feed_?forward|ffn", re.IGNORECASE)
_ACTIVATION_HOMES = ("torch.nn.modules.activation", "transformers.activations")
_NO_PRODUCT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, parametrize.ParametrizationList)


@dataclass(frozen=True)
class Report:
    """What runs on our kernels, by module name. The dicts give each module's reason."""

    linear: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)  # MLPs
    skipped: dict[str, str] = field(default_factory=dict)  # of the kinds that we replace
    float8: list[str] = field(default_factory=list)  # those of `linear` that run in FP8
    unfused: dict[str, str] = field(default_factory=dict)  # other MLPs, and losses
    unconverted: dict[str, str] = field(default_factory=dict)  # other holders of matrices

    def __str__(self) -> str:
        counts = (
            f"{len(self.linear)} linear layers converted, {len(self.fused)} MLPs fused, "
            f"{len(self.skipped)} modules skipped"
        )
        others = {
            "layers in FP8": self.float8,
            "other modules not fused": self.unfused,
            "other modules with matrices left to PyTorch": self.unconverted,
        }
        counts += "".join(f", {len(names)} {what}" for what, names in others.items() if names)
        reasons = self.skipped | self.unfused | self.unconverted
        return "\n".join([counts, *(f"  {name}: {why}" for name, why in reasons.items())])


def conversion_report(model: nn.Module) -> Report:
    """Which of the model's modules would now run on our kernels, and why the others would not."""
    check_model(model)
    classes, report, taken = replacements(model), Report(), _taken_by_others(model)
    for name, module in model.named_modules():
        if module in taken:
            report.skipped[name] = taken[module]
        elif isinstance(module, (*classes, GatedMLP)):
            if why := _obstacle(module, classes):
                report.skipped[name] = why
            elif hasattr(module, "_obstacle"):
                report.fused.append(name)
            else:
                report.linear.append(name)
                if getattr(module, "_float8", ""):
                    report.float8.append(name)
        elif isinstance(module, LinearCrossEntropyLoss):
            if why := module._obstacle():
                report.unfused[name] = why
        elif matrices := _matrices(module):
            kind = type(module).__name__
            report.unconverted[name] = f"it is a {kind}, and uses {', '.join(matrices)} itself"
        elif _is_mlp(module, classes):
            report.unfused[name] = f"a {type(module).__name__} has no fused form"
    return report


def _obstacle(module: Any, classes: Classes) -> str:
    kind = type(module)
    if _is_replaced(module):
        return "its forward method has been replaced"
    if kind in classes:
        return "convert has not been called on it"
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    if owner not in (*classes.values(), GatedMLP):
        return f"it is a {kind.__name__}, a subclass that may compute something else"
    if hasattr(module, "_obstacle"):
        return str(module._obstacle())
    if getattr(module, "weight_grad", None) is not None:
        return ""
    if is_patched(module._replaces):
        return PATCHED
    return tensor_obstacle(None, _stored(module, "weight"), _stored(module, "bias"))


def _is_replaced(module: Any) -> bool:
    """Whether a call fails to reach the class's `forward`. Accelerate's hooks do reach it."""
    if hasattr(module, "_hf_hook") and isinstance(module.forward, functools.partial):
        return getattr(module._old_forward, "__func__", None) is not type(module).forward
    return has_own_forward(module)


def _stored(module: Any, name: str) -> Any:
    """The tensor, or what it is computed from: to run a parametrization may change its state."""
    if parametrize.is_parametrized(module, name):
        sources = module.parametrizations[name]
        return sources.original if sources.is_tensor else sources.original0
    return getattr(module, name, None)


def _taken_by_others(model: nn.Module) -> dict[nn.Module, str]:
    """The MLPs and heads that another library, such as Liger, computes in its own way."""
    taken: dict[nn.Module, str] = {}
    if not uses_transformers(model):
        return taken
    from hopper_gemm.nn.hugging_face import is_substitute

    module: Any
    for module in model.modules():
        forward = getattr(module, "_old_forward", module.forward)
        is_ligers = str(getattr(forward, "__module__", "")).startswith("liger_kernel.")
        if is_ligers and hasattr(module, "get_output_embeddings"):
            taken[module.get_output_embeddings()] = "Liger's loss reads its weight itself"
        elif is_ligers and any(weight.dim() > 1 for weight in module.parameters()):
            taken[module] = "its forward method has been replaced by Liger's"
        elif is_substitute(module):
            taken[module] = f"its class has been replaced by {type(module).__name__}"
    return taken


def _matrices(module: nn.Module) -> list[str]:
    """The names of the weights that the module may multiply by. Quantised ones are buffers."""
    if isinstance(module, _NO_PRODUCT):
        return []
    buffers = [(name, x) for name, x in module.named_buffers(recurse=False) if "weight" in name]
    return [
        name
        for name, x in (*module.named_parameters(recurse=False), *buffers)
        if nn.parameter.is_lazy(x) or x.dim() > 1
    ]


def _is_mlp(module: nn.Module, classes: Classes) -> bool:
    has_activation = any(
        type(child).__module__ in _ACTIVATION_HOMES and not isinstance(child, nn.MultiheadAttention)
        for child in module.children()
    )
    layers = [getattr(child, "base_layer", child) for child in module.children()]
    has_layer = any(isinstance(layer, tuple(classes)) for layer in layers)
    return has_layer and (has_activation or bool(_MLP_NAME.search(type(module).__name__)))
