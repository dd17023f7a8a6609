"""Which weights `convert` packs, and how a module's are swapped for packed ones, and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.nn.classes import Classes, packed_classes, recognise, replacements, set_class
from hopper_gemm.nn.layers import LAYERS
from hopper_gemm.nn.modules import Linear
from hopper_gemm.nn.packed import experts, state
from hopper_gemm.nn.packed.experts import PACKED_BIASES, PREFIXES, PackedExperts
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.packed.layers import dense_of
from hopper_gemm.nn.packed.siblings import arrange_all
from hopper_gemm.nn.probing.experts_probe import BIASES, WEIGHTS
from hopper_gemm.nn.roles.converted import UnrecognisedError, class_for
from hopper_gemm.nn.roles.experts import Experts
from hopper_gemm.ops.packed.checks import is_finite, packing_for
from hopper_gemm.ops.packed.rounding import round_weight

_ANY_DEPTH = 1 << 30  # longer than any group


def check_format(weights: object, group_size: Any, float8: bool | str) -> None:
    """Of `convert`'s arguments."""
    if weights is None:
        if group_size is not None:
            raise ValueError("group_size is for packed weights. Add weights='int4', or drop it.")
        return
    if not isinstance(weights, str) or weights not in FORMATS:
        raise ValueError(f"weights is {weights!r}. Use one of {', '.join(map(repr, FORMATS))}.")
    if float8:
        raise ValueError("float8 trains dense weights, and weights packs them. Drop one.")
    if group_size is not None:
        packing_for(weights, group_size, _ANY_DEPTH)


def packable(model: nn.Module, candidates: Iterable[nn.Module]) -> list[nn.Module]:
    """Those of the candidates whose weights are to be packed. It raises if one cannot be."""
    classes = packed_classes(model)
    # What PEFT is to train whole, or adapts by adding to the dense weight.
    trained, adapted = (_inside(model, kind) for kind in ("ModulesToSaveWrapper", "ParamWrapper"))
    chosen = [x for x in candidates if x not in trained and (type(x) in classes or _is_experts(x))]
    owners = Counter(id(x) for each in model.modules() for x in each.parameters(recurse=False))
    owners.subtract(id(x) for each in chosen for x in each.parameters(recurse=False))
    chosen = [x for x in chosen if not any(owners[id(weight)] for weight in _weights_of(x))]
    names = {module: name for name, module in model.named_modules()}
    for module in chosen:
        if why := "has an adapter on its weight" if module in adapted else _refusal(module):
            name = names[module] or "model"
            raise ValueError(f"{name} cannot be packed: it {why}. Mend that, or name it in skip.")
    return chosen


def pack_all(
    model: nn.Module, modules: Iterable[nn.Module], format: str, group_size: int | None
) -> None:
    """One at a time, so that each dense weight is freed before the next is packed."""
    classes = packed_classes(model)
    for module in modules:
        with torch.inference_mode(False):
            weights = [round_weight(x, format, group_size, None) for x in _upright(module)]
            if isinstance(module, Experts) and module._wiring.interleaved:
                weights[0] = experts.with_gates_first(weights[0])
            install(module, weights, classes)
    settle(model)


def install(module: Any, weights: Sequence[Packed], classes: Classes) -> None:
    """Swaps a converted module's weights for these. Those of experts have their gates first."""
    vars(module).pop("_float8", None)
    if isinstance(module, Experts):
        names, prefixes = WEIGHTS, PREFIXES
        kind: Any = class_for(PackedExperts, module._replaces)
        if module.has_bias:
            experts.rename_biases(module)
    else:
        names, prefixes, kind = ("weight",), ("",), classes[type(module)]  # type: ignore[assignment]
    for name in names:
        delattr(module, name)
    set_class(module, kind)
    for weight, prefix in zip(weights, prefixes, strict=True):
        module._hold(weight, prefix)


def settle(model: nn.Module) -> None:
    """What is left to do once all weights are packed."""
    if any(isinstance(module, Holder) for module in model.modules()):
        arrange_all(model)
        state.guard(model)


@torch.inference_mode(False)
@torch.no_grad()
def unpack_all(model: nn.Module) -> None:
    """Gives each packed module dense weights. They train if all the model's parameters do."""
    trains = all(x.requires_grad for x in model.parameters())
    classes = replacements(model)
    for module in model.modules():
        state.unguard(module)
        if isinstance(module, PackedExperts):
            _unpack_experts(module, trains)
        elif isinstance(module, Holder):
            _unpack_layer(module, classes, trains)


def _unpack_layer(layer: Any, classes: Classes, trains: bool) -> None:
    dense, bias = dense_of(layer._held()), layer.bias
    if LAYERS[type(layer)].is_transposed:
        dense = dense.T
    layer._drop()
    del layer.bias  # so that the parameters have their first order
    set_class(layer, classes[layer._replaces])
    layer.weight = nn.Parameter(dense.contiguous(), trains)
    layer.register_parameter("bias", bias)


def _unpack_experts(module: Any, trains: bool) -> None:
    biases = [getattr(module, name) for name in PACKED_BIASES if module.has_bias]
    tensors = experts.as_stock(module, [*(dense_of(module._held(x)) for x in PREFIXES), *biases])
    module._drop()
    set_class(module, class_for(Experts, module._replaces))
    for index, name in enumerate(WEIGHTS):
        setattr(module, name, nn.Parameter(tensors[index].contiguous(), trains))
        if biases:
            experts.set_data(biases[index], tensors[len(WEIGHTS) + index])
            delattr(module, PACKED_BIASES[index])
            setattr(module, BIASES[index], biases[index])


def _inside(model: nn.Module, class_name: str) -> set[nn.Module]:
    wrappers = (module for module in model.modules() if type(module).__name__ == class_name)
    return {module for wrapper in wrappers for module in wrapper.modules()}


def _is_experts(module: nn.Module) -> bool:
    """Whether it is dense experts that run as `moe`, or will once they are converted."""
    if isinstance(module, Experts):
        return type(module).__bases__[0] is Experts
    try:
        return recognise(module, (Experts,)) is not None
    except UnrecognisedError:
        return False


def _weights_of(module: Any) -> list[Tensor]:
    names = WEIGHTS if hasattr(module, "is_transposed") else ("weight",)
    return [getattr(module, name) for name in names]


def _upright(module: Any) -> list[Tensor]:
    """A converted module's weights, each with its inputs along the last axis."""
    form = module if isinstance(module, Experts) else LAYERS[type(module)]
    return [x.mT if form.is_transposed else x for x in _weights_of(module)]


def _refusal(module: Any) -> str:
    if isinstance(module, Linear) and module.weight_grad is not None:
        return "has a weight_grad"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "is offloaded"
    for weight in _weights_of(module):
        if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
            return f"has a weight that is no plain parameter, but a {type(weight).__name__}"
        if weight.dtype not in DTYPE_NAMES:
            return f"has a weight in {weight.dtype}, and not in bf16, fp16 or fp32"
        if not is_finite(weight.detach()):
            return "has a NaN or an infinity in its weight"
    return ""
