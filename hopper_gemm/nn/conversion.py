"""`convert` moves a model's linear layers and MLPs onto our kernels, and `revert` undoes it."""

import logging
from collections.abc import Iterator
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from hopper_gemm.gemm.float8 import DEFAULT_RECIPE, check_recipe
from hopper_gemm.nn.classes import check_model, replacements
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.modules import Float8Linear, Linear
from hopper_gemm.nn.report import Report as Report  # pickled reports name it here
from hopper_gemm.nn.report import conversion_report

Model = TypeVar("Model", bound=nn.Module)

_logger = logging.getLogger("hopper_gemm")
_HEADS = ("lm_head", "score", "classifier", "classification_head", "qa_outputs", "v_head")
_ROUTERS = ("gate", "router", "shared_expert_gate")


def convert(model: Model, *, float8: bool | str = False) -> Model:
    """Swaps the linear layers for ours and fuses Llama's and GPT-2's MLPs, in place.

    Each module changes only its class, so parameters, ties, hooks and state-dict keys all stay, and
    an optimizer made earlier goes on working. What will not run on our kernels is logged, with the
    reason, and `conversion_report` returns it. Returns `model`.

    `float8` is True, or one of `Float8Linear`'s recipes, to run the layers in FP8. Heads, routers
    and adapters are left out of that: the loss is sensitive to them.
    """
    check_model(model)
    if not isinstance(float8, bool):
        check_recipe("float8", float8)
    classes = replacements(model)
    for module in model.modules():
        if type(module) in classes:
            _set_class(module, classes[type(module)])
    if float8:
        sensitive = {module for part in _sensitive_parts(model) for module in part.modules()}
        for module in model.modules():
            if hasattr(type(module), "_float8") and module not in sensitive:
                _set_recipe(module, DEFAULT_RECIPE if float8 is True else float8)
    report = conversion_report(model)
    level = logging.WARNING if report.skipped or report.unconverted else logging.INFO
    _logger.log(level, "hopper-gemm: %s", report)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns `model`. A layer built as ours stays ours."""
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
    for module in model.modules():
        kind = type(module)
        if "_own_float8" in vars(module):
            _set_recipe(module, vars(module)["_own_float8"])
        elif isinstance(module, tuple(originals)):
            vars(module).pop("_float8", None)
            if kind in originals:
                _set_class(module, originals[kind])
            elif kind.__module__.startswith("torch."):  # made by a parametrization, or by FSDP2
                bases = tuple(originals.get(base, base) for base in kind.__bases__)
                _set_class(module, type(kind.__name__, bases, dict(vars(kind))))
    return model


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes the class, also behind Accelerate's hooks, which hold its bound `forward`."""
    bound = MethodType(type(module).forward, module)
    module.__class__ = kind
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == bound:
            vars(module)[name] = MethodType(kind.forward, module)


def _set_recipe(layer: nn.Module, recipe: str) -> None:
    vars(layer)["_float8"] = recipe
    if type(layer) in (Linear, Float8Linear):
        _set_class(layer, Float8Linear if recipe else Linear)


def _sensitive_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The heads, routers and adapters, which stay out of FP8."""
    module: Any
    for module in model.modules():
        if isinstance(module, LinearCrossEntropyLoss):
            yield module
        if hasattr(module, "get_output_embeddings"):
            head = module.get_output_embeddings()
            if isinstance(head, nn.Module):
                yield head
        for name, child in module.named_children():
            is_adapter = name.startswith("lora_") or (
                hasattr(type(module), "get_base_layer") and name != "base_layer"
            )
            if is_adapter or name in _HEADS or (name in _ROUTERS and hasattr(module, "experts")):
                yield child
