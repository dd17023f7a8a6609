"""`conversion_report`: what will run on our kernels, and why the rest will not."""

import re
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from hopper_gemm.nn.attention import switching
from hopper_gemm.nn.classes import (
    ROLES,
    Classes,
    Roles,
    check_model,
    recognise,
    replacements,
    uses_transformers,
)
from hopper_gemm.nn.convolution.classes import CONVOLUTIONS, conversion_obstacle, subclass_obstacle
from hopper_gemm.nn.convolution.layers import Convolution
from hopper_gemm.nn.convolution.obstacles import operand_obstacle, patch_obstacle
from hopper_gemm.nn.layers import is_layer, stored
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import GatedMLP
from hopper_gemm.nn.obstacles import (
    PATCHED,
    has_own_forward,
    is_behind_accelerate,
    is_patched,
    packed_obstacle,
    tensor_obstacle,
)
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.packed.layers import PackedLayer
from hopper_gemm.nn.roles.attention import Attention
from hopper_gemm.nn.roles.block import Block
from hopper_gemm.nn.roles.causal_lm import CausalLM
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError
from hopper_gemm.nn.roles.experts import Experts
from hopper_gemm.nn.roles.mlp import MLP
from hopper_gemm.nn.roles.norm import Normalizer
from hopper_gemm.torch_private import WRAPPERS

_NOT_CONVERTED = "convert has skipped it, or has not been called on it"
_REPLACED = "its forward method has been replaced"
_MLP_NAME = re.compile("mlp|feed_?forward|ffn", re.IGNORECASE)
_ACTIVATION_HOMES = ("torch.nn.modules.activation", "transformers.activations")
_NO_PRODUCT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, parametrize.ParametrizationList)


@dataclass(frozen=True)
class Report:
    """What runs on our kernels, by module name. The dicts give each module's reason."""

    linear: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)  # MLPs
    skipped: dict[str, str] = field(default_factory=dict)  # linear layers and MLPs
    float8: list[str] = field(default_factory=list)  # those of `linear` and `experts` in FP8
    unfused: dict[str, str] = field(default_factory=dict)  # modules of the other kinds
    unconverted: dict[str, str] = field(default_factory=dict)  # other holders of matrices
    norms: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)  # whose projections are fused
    blocks: list[str] = field(default_factory=list)  # whose norms and residual adds are
    losses: list[str] = field(default_factory=list)  # the models whose head and loss are
    experts: list[str] = field(default_factory=list)  # each is all of a layer's
    packed: list[str] = field(default_factory=list)  # layers and experts whose weights are
    our_attention: list[str] = field(default_factory=list)  # modules that run our attention
    own_attention: dict[str, str] = field(default_factory=dict)  # and those that keep theirs
    convolutions: list[str] = field(default_factory=list)  # that run on our kernels
    own_convolutions: dict[str, str] = field(default_factory=dict)  # and those that do not

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the newer fields."""
        vars(self).update(vars(Report()) | state)

    def __str__(self) -> str:
        counts = (
            f"{len(self.linear)} linear layers converted, {len(self.fused)} MLPs fused, "
            f"{len(self.skipped)} modules skipped"
        )
        others: dict[str, Sized] = {
            "convolutions converted": self.convolutions,
            "convolutions left to PyTorch": self.own_convolutions,
            "norms converted": self.norms,
            "attention modules fused": self.attention,
            "on our attention": self.our_attention,
            "on their own attention": self.own_attention,
            "layers of experts fused": self.experts,
            "blocks fused": self.blocks,
            "losses fused": self.losses,
            "layers in FP8": self.float8,
            "layers packed": self.packed,
            "other modules not fused": self.unfused,
            "other modules with matrices left to PyTorch": self.unconverted,
        }
        counts += "".join(f", {len(names)} {what}" for what, names in others.items() if names)
        reasons = self.skipped | self.unfused | self.unconverted
        lines = [counts, *(f"  {name}: {why}" for name, why in reasons.items())]
        lines += _lines_by_reason("the attention of", self.own_attention)
        lines += _lines_by_reason("the convolution", self.own_convolutions)
        return "\n".join(lines)


def _lines_by_reason(subject: str, reasons: dict[str, str]) -> Iterator[str]:
    """One line for each reason, which is usually that of many layers."""
    for why, count in Counter(reasons.values()).items():
        first = next(name for name, own in reasons.items() if own == why)
        more = f" and {count - 1} more" if count > 1 else ""
        yield f"  {subject} {first}{more}: {why}"


def conversion_report(model: nn.Module) -> Report:
    """Which of the model's modules would now run on our kernels, and why the others would not."""
    check_model(model)
    classes, report, taken = replacements(model), Report(), _taken_by_others(model)
    kinds: dict[type, list[str]] = {
        Normalizer: report.norms,
        Attention: report.attention,
        Block: report.blocks,
        CausalLM: report.losses,
    }
    halves, gathered = _fused_halves(model), _gathered_for_calls(model)
    functions = switching.reasons(model, _NOT_CONVERTED)
    for name, module in model.named_modules():
        if functions.get(module):
            report.own_attention[name] = functions[module]
        elif module in functions:
            report.our_attention.append(name)
        fused = next((names for kind, names in kinds.items() if isinstance(module, kind)), None)
        if isinstance(module, Holder):
            report.packed.append(name)
        if module in taken:
            report.skipped[name] = taken[module]
        elif isinstance(module, Experts):
            why = _obstacle(module, classes)
            if why := why or ("" if module in gathered else _sharding_obstacle(module)):
                report.unconverted[name] = why
            else:
                report.experts.append(name)
                if module._float8:
                    report.float8.append(name)
        elif isinstance(module, CONVOLUTIONS):
            why = _convolution_obstacle(module)
            if why := why or ("" if module in gathered else _sharding_obstacle(module)):
                report.own_convolutions[name] = why
            else:
                report.convolutions.append(name)
        elif fused is not None or isinstance(module, nn.RMSNorm):
            if why := _obstacle(module, classes):
                report.unfused[name] = why
            elif fused is not None:
                fused.append(name)
        elif isinstance(module, (*classes, MLP)):
            if why := _obstacle(module, classes):
                report.skipped[name] = why
            elif not isinstance(module, MLP):
                report.linear.append(name)
                if getattr(module, "_float8", ""):
                    report.float8.append(name)
            elif module._wiring.last or module in halves:
                report.fused.append(name)
            else:
                report.unfused[name] = "it is half an MLP, in a block that is not fused"
        elif isinstance(module, LinearCrossEntropyLoss):
            if why := module._obstacle():
                report.unfused[name] = why
        elif matrices := _matrices(module):
            uses = f"it is a {type(module).__name__}, and uses {', '.join(matrices)} itself"
            why = _why_unrecognised(module, (Experts,))
            report.unconverted[name] = f"{uses}: {why}" if why else uses
        elif why := _why_unconverted(module):
            report.unfused[name] = why
    return report


def _obstacle(module: Any, classes: Classes) -> str:
    kind: Any = type(module)
    if _is_replaced(module):
        return _REPLACED
    if kind in classes:
        return _NOT_CONVERTED
    if isinstance(module, Converted):
        if module._wiring is None:
            return _NOT_CONVERTED
        return (
            "its stock code has been patched" if kind._is_stale() else str(kind._obstacle(module))
        )
    if isinstance(module, PackedLayer):
        is_stock = not is_patched(module._replaces)
        return packed_obstacle(None, module._held(), module.bias) if is_stock else PATCHED
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    if owner not in (*classes.values(), GatedMLP):
        return f"it is a {kind.__name__}, a subclass that may compute something else"
    if hasattr(module, "_obstacle"):
        return str(module._obstacle())
    if getattr(module, "weight_grad", None) is not None:
        return ""
    if is_patched(module._replaces):
        return PATCHED
    return tensor_obstacle(None, stored(module, "weight"), stored(module, "bias"))


def _convolution_obstacle(module: nn.Module) -> str:
    if not isinstance(module, Convolution):
        return conversion_obstacle(module) or _NOT_CONVERTED
    if _is_replaced(module):
        return _REPLACED
    if is_patched(module._pytorchs_class):
        return PATCHED
    return (
        subclass_obstacle(type(module))
        or patch_obstacle(module, module._pytorchs_class)
        or operand_obstacle(None, stored(module, "weight"), stored(module, "bias"))
    )


def _is_replaced(module: Any) -> bool:
    """Whether a call fails to reach the class's `forward`. Accelerate's wrappers do reach it."""
    under_autocast = getattr(module, "_original_forward", None)
    if getattr(under_autocast, "__func__", None) is type(module).forward:
        return False
    return has_own_forward(module) and not is_behind_accelerate(module)


def _why_unconverted(module: nn.Module) -> str:
    """The reason, for a module that looks like one of those that we fuse."""
    if why := _why_unrecognised(module, ROLES):
        return why
    return f"a {type(module).__name__} has no fused form" if _is_mlp(module) else ""


def _why_unrecognised(module: nn.Module, roles: Roles) -> str:
    try:
        return _NOT_CONVERTED if recognise(module, roles) else ""
    except UnrecognisedError as reason:
        return str(reason)


def _fused_halves(model: nn.Module) -> set[nn.Module]:
    """The parts of the blocks that are wholly fused. Half an MLP is fused only as one of those."""
    blocks = [each for each in model.modules() if isinstance(each, Block) and each._wiring]
    fused = [block for block in blocks if not block._obstacle()]
    return {getattr(block, name) for block in fused for name in block._wiring.lazy}


def _gathered_for_calls(model: nn.Module) -> set[nn.Module]:
    """The modules whose weights FSDP2 makes whole while they run."""
    units = [each for each in model.modules() if hasattr(type(each), "unshard")]
    return {module for unit in units for module in unit.modules()}


def _sharding_obstacle(module: nn.Module) -> str:
    kinds = [type(x).__name__ for x in module.parameters() if type(x).__name__ in WRAPPERS]
    return f"its weight is a {kinds[0]}" if kinds else ""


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


def _is_mlp(module: nn.Module) -> bool:
    has_activation = any(
        type(child).__module__ in _ACTIVATION_HOMES and not isinstance(child, nn.MultiheadAttention)
        for child in module.children()
    )
    has_layer = any(map(is_layer, module.children()))
    return has_layer and (has_activation or bool(_MLP_NAME.search(type(module).__name__)))
