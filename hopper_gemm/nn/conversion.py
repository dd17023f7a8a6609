"""`convert` moves a model's layers and blocks onto our kernels, and `revert` undoes it."""

import logging
from collections.abc import Container, Iterator
from typing import Any, TypeVar

from torch import nn

from hopper_gemm.gemm.checks import check_flag
from hopper_gemm.gemm.float8 import DEFAULT_RECIPE, check_recipe
from hopper_gemm.nn.attention import switching
from hopper_gemm.nn.classes import (
    ROLES,
    Classes,
    Roles,
    check_model,
    recognise,
    replacements,
    set_class,
)
from hopper_gemm.nn.convolution.classes import CONVOLUTIONS, conversion_obstacle, convolution_class
from hopper_gemm.nn.convolution.layers import Convolution
from hopper_gemm.nn.layers import base_layer
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import Float8Linear, Linear
from hopper_gemm.nn.packed import packing
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.report import Report as Report  # pickled reports name it here
from hopper_gemm.nn.report import conversion_report
from hopper_gemm.nn.roles.causal_lm import CausalLM
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError, class_for
from hopper_gemm.nn.selection import Skip, skipped_modules
from hopper_gemm.nn.warm_up import warm_up

Model = TypeVar("Model", bound=nn.Module)

_logger = logging.getLogger("hopper_gemm")
_HEADS = ("lm_head", "score", "classifier", "classification_head", "qa_outputs", "v_head")
_GATES = ("gate", "shared_expert_gate")  # routers, where they stand beside experts


def convert(
    model: Model,
    *,
    float8: bool | str = False,
    fuse_loss: bool = False,
    weights: str | None = None,
    skip: Skip = None,
    group_size: int | None = None,
    attention: bool = True,
) -> Model:
    """Moves layers, convolutions, RMSNorms, MLPs, experts, attention and blocks onto our kernels.

    It works in place. Without `weights`, each module changes only its class. So parameters, ties,
    hooks and state-dict keys all stay, and an optimizer made earlier goes on working. What will not
    run on our kernels is logged, with the reason, and `conversion_report` returns it. Where there
    is a card, the model's kernels start to compile in the background. Returns `model`.

    Args:
        float8: True, or one of `Float8Linear`'s recipes, to run the layers in FP8. Heads, routers
            and adapters are left out of that: the loss is sensitive to them. Experts take any
            recipe as `moe`'s `float8=True`. Convolutions stay in 16 bits.
        fuse_loss: given labels, a causal model of `transformers` computes its loss without logits,
            and returns none. It still does in eval mode with gradients off.
        weights: "int4", "int8", "fp8" or "mxfp4", to pack the weights of the layers and experts,
            one module at a time. Convolutions stay dense, as do heads, routers, adapters and what
            is tied to them.
        skip: the modules to leave as they are, with all inside them. Patterns, such as "lm_head"
            or "layers.[01].mlp", that match a name's last parts; or `skip(name, module) -> bool`.
        group_size: that of the packed weights, as for `quantize_weight`.
        attention: False leaves every model of `transformers` its own attention function and masks.
            One whose config chooses another than its family's default keeps that anyway.
    """
    check_model(model)
    if not isinstance(float8, bool):
        check_recipe("float8", float8)
    check_flag("fuse_loss", fuse_loss)
    check_flag("attention", attention)
    packing.check_format(weights, group_size, float8)
    skipped = skipped_modules(model, skip)
    chosen = [module for module in _parts_first(model) if module not in skipped]
    narrowed = _insensitive(model, chosen) if float8 or weights else []
    to_pack = packing.packable(model, narrowed) if weights else []
    ours = *replacements(model).values(), Converted, Convolution, Holder
    if any(isinstance(module, ours) for module in skipped):
        _logger.warning("hopper-gemm: skip names modules that are ours already. Call revert first.")
    change_classes(model, skipped)
    if fuse_loss:
        _fuse_losses(chosen, skipped)
    if attention:
        switching.switch_on(model, skipped)
    if weights:
        packing.pack_all(model, to_pack, weights, group_size)
    if float8:
        for module in narrowed:
            if hasattr(type(module), "_float8") and not isinstance(module, Holder):
                _set_recipe(module, DEFAULT_RECIPE if float8 is True else float8)
    warm_up(model)
    report = conversion_report(model)
    leaves_some = report.skipped or report.unconverted or report.own_convolutions
    _logger.log(logging.WARNING if leaves_some else logging.INFO, "hopper-gemm: %s", report)
    return model


def change_classes(model: nn.Module, skipped: Container[nn.Module] = ()) -> None:
    """Gives our class to each module that we know or recognise."""
    classes = replacements(model)
    for module in _parts_first(model):
        if module in skipped:
            continue
        if type(module) in classes:
            set_class(module, classes[type(module)])
        elif isinstance(module, CONVOLUTIONS):
            _convert_convolution(module)
        else:
            _give_role(module, ROLES)


def _convert_convolution(module: nn.Module) -> None:
    if not isinstance(module, Convolution) and not conversion_obstacle(module):
        stock: type = type(module)
        set_class(module, convolution_class(stock))
        vars(module)["_is_converted"] = True


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns `model`. A layer built as ours stays ours.

    Packed weights are dequantised, into new parameters.
    """
    check_model(model)
    originals = {ours: theirs for theirs, ours in replacements(model).items()}
    originals[Float8Linear] = nn.Linear
    for name, module in model.named_modules():
        is_converted = isinstance(module, Linear) and "_own_float8" not in vars(module)
        if is_converted and module.weight_grad is not None:
            raise ValueError(
                f"{name or 'model'} has a weight_grad, which torch.nn.Linear would not add to. Set "
                "it to None first."
            )
    packing.unpack_all(model)
    switching.switch_off(model)
    converted_convolutions = _converted_convolutions(model)
    for module in model.modules():
        kind = type(module)
        if "_own_float8" in vars(module):
            _set_recipe(module, vars(module)["_own_float8"])
        elif isinstance(module, Convolution) and module not in converted_convolutions:
            continue
        elif isinstance(module, (*originals, Converted, Convolution)):
            for name in ("_float8", "_wiring", "_is_converted"):
                vars(module).pop(name, None)
            if kind.__module__.startswith("torch."):  # made by a parametrization, or by FSDP2
                bases = tuple(_stock_class(base, originals) for base in kind.__bases__)
                # `transformers` gives each subclass of a layer a `forward` that calls its base's.
                members = {name: each for name, each in vars(kind).items() if name != "forward"}
                set_class(module, type(kind.__name__, bases, members))
            else:
                set_class(module, _stock_class(kind, originals))
    return model


def _converted_convolutions(model: nn.Module) -> set[nn.Module]:
    """With their adapters, which PEFT builds from the class of the layer that they adapt."""
    return {
        part
        for module in model.modules()
        if isinstance(layer := base_layer(module), Convolution) and layer._is_converted
        for part in module.modules()
    }


def _stock_class(kind: type[nn.Module], originals: Classes) -> type[nn.Module]:
    return (
        vars(kind).get("_replaces", kind)
        if issubclass(kind, Converted | Convolution)
        else originals.get(kind, kind)
    )


def _parts_first(model: nn.Module) -> list[nn.Module]:
    """The modules, each after all that it holds."""
    order: dict[nn.Module, None] = {}

    def visit(module: nn.Module, holders: tuple[nn.Module, ...]) -> None:
        if module not in order and module not in holders:
            for child in module.children():
                visit(child, (*holders, module))
            order[module] = None

    visit(model, ())
    return list(order)


def _give_role(module: nn.Module, roles: Roles) -> str:
    """Converts the module if it is recognised. Returns why not, if it looked as if it might be."""
    try:
        found = recognise(module, roles)
    except UnrecognisedError as reason:
        return str(reason)
    if found:
        role, wiring = found
        set_class(module, class_for(role, type(module)))
        vars(module)["_wiring"] = wiring
    return ""


def _fuse_losses(modules: list[nn.Module], skipped: set[nn.Module]) -> None:
    reasons = [
        "its head is skipped" if _head_of(module) in skipped else _give_role(module, (CausalLM,))
        for module in modules
    ]
    if not any(isinstance(module, CausalLM) for module in modules):
        why = next(filter(None, reasons), "it has no causal model of transformers, with its head")
        _logger.warning("hopper-gemm: the model's loss is not fused: %s", why)


def _set_recipe(layer: nn.Module, recipe: str) -> None:
    vars(layer)["_float8"] = recipe
    if type(layer) in (Linear, Float8Linear):
        set_class(layer, Float8Linear if recipe else Linear)


def _head_of(module: Any) -> nn.Module | None:
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    return head if isinstance(head, nn.Module) else None


def _insensitive(model: nn.Module, modules: list[nn.Module]) -> list[nn.Module]:
    sensitive = {module for part in _sensitive_parts(model) for module in part.modules()}
    return [module for module in modules if module not in sensitive]


def _sensitive_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The heads, routers and adapters, which stay out of FP8, and are not packed."""
    module: Any
    for module in model.modules():
        if isinstance(module, LinearCrossEntropyLoss):
            yield module
        if (head := _head_of(module)) is not None:
            yield head
        for name, child in module.named_children():
            is_adapter = name.startswith("lora_") or (
                hasattr(type(module), "get_base_layer") and name != "base_layer"
            )
            is_router = name == "router" or (name in _GATES and hasattr(module, "experts"))
            if is_adapter or is_router or name in _HEADS:
                yield child
