"""`convert`: moves a model's linear layers and MLPs onto our kernels."""

import logging
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from hopper_gemm.nn.fusing import activation_name
from hopper_gemm.nn.modules import GATES, Float8Linear, GatedMLP, Linear
from hopper_gemm.ops.checks import DTYPE_NAMES
from hopper_gemm.ops.float8 import DEFAULT_RECIPE, check_recipe

Model = TypeVar("Model", bound=nn.Module)

Classes = dict[type[nn.Module], type[nn.Module]]

_logger = logging.getLogger("hopper_gemm")
_PLAIN_PARAMETERS = ("Parameter", "Tensor", "DTensor")


@dataclass(frozen=True)
class Report:
    """What runs on our kernels, by module name."""

    linear: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)  # MLPs
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason

    def __str__(self) -> str:
        counts = (
            f"{len(self.linear)} linear layers converted, {len(self.fused)} MLPs fused, "
            f"{len(self.skipped)} modules skipped"
        )
        return "\n".join([counts, *(f"  {name}: {why}" for name, why in self.skipped.items())])


def convert(model: Model, *, float8: bool | str = False) -> Model:
    """Swaps the linear layers for ours and fuses Llama's and GPT-2's MLPs, in place.

    Each module changes only its class, so parameters, ties, hooks and state-dict keys all stay, and
    an optimizer made earlier goes on working. What is skipped is logged, with the reason, and
    `conversion_report` returns it. Returns `model`.

    `float8` is True, or one of `Float8Linear`'s recipes, to run the layers in FP8. A Hugging Face
    model's output embeddings are left out of that: the loss is sensitive to them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not isinstance(float8, bool):
        check_recipe("float8", float8)
    classes = _classes(model)
    for module in reversed(list(model.modules())):  # an MLP's layers come before it
        if type(module) in classes and _obstacle(module, classes) is None:
            module.__class__ = classes[type(module)]
    if float8:
        _use_float8(model, DEFAULT_RECIPE if float8 is True else float8, classes)
    report = conversion_report(model)
    _logger.log(logging.WARNING if report.skipped else logging.INFO, "hopper-gemm: %s", report)
    return model


def conversion_report(model: nn.Module) -> Report:
    """Which of the model's modules run on our kernels, and why the others do not."""
    classes, report = _classes(model), Report()
    for name, module in model.named_modules():
        if type(module) in classes.values():
            (report.linear if hasattr(module, "weight") else report.fused).append(name)
        elif issubclass(type(module), tuple(classes)):
            report.skipped[name] = _obstacle(module, classes) or "convert has not been called on it"
    return report


def _use_float8(model: nn.Module, recipe: str, classes: Classes) -> None:
    modules: list[Any] = list(model.modules())
    heads = [x.get_output_embeddings() for x in modules if hasattr(x, "get_output_embeddings")]
    for module in modules:
        if type(module) in classes.values() and hasattr(module, "weight") and module not in heads:
            module._float8 = recipe
            if type(module) is Linear:
                module.__class__ = Float8Linear


def _classes(model: nn.Module) -> Classes:
    """Our class for each that we replace."""
    classes: Classes = {nn.Linear: Linear, Float8Linear: Float8Linear, GatedMLP: GatedMLP}
    bases = {base for module in model.modules() for base in type(module).__mro__}
    if any(base.__module__.startswith("transformers.") for base in bases):
        from hopper_gemm.nn.hugging_face import GPT2MLP, Conv1D, LlamaMLP

        classes |= {ours.__bases__[-1]: ours for ours in (Conv1D, GPT2MLP, LlamaMLP)}
    return classes


def _obstacle(module: nn.Module, classes: Classes) -> str | None:
    if type(module) not in classes:
        return f"it is a {type(module).__name__}, a subclass that may compute something else"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter).__name__ not in _PLAIN_PARAMETERS:
            return f"its {name} is a {type(parameter).__name__}"
        if parameter.dtype not in DTYPE_NAMES:
            return f"its {name} is {parameter.dtype}"
    for name, part in module.named_children():
        if name in ("act", "act_fn"):
            activation = activation_name(part)
            if not activation or (name == "act_fn" and activation not in GATES):
                return f"its activation, {type(part).__name__}, has no fused form"
        elif name != "dropout" and type(part) not in classes.values():
            return f"its {name} is not one of our layers"
    return None
