"""Gives a model our attention, takes it away again, and says which modules would now run it."""

import functools
from collections.abc import Container
from typing import Any

from torch import nn

from hopper_gemm.nn.attention import recognition, rules
from hopper_gemm.nn.attention.view import ConfigView, view_of
from hopper_gemm.nn.classes import set_class
from hopper_gemm.nn.obstacles import plain_obstacle
from hopper_gemm.nn.roles import mask_maker
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError, class_for
from hopper_gemm.nn.roles.mask_maker import MaskMaker

_FOR_GENERATE = "create_masks_for_generate"  # `generate` looks for this on the model
_DROPOUTS = ("attention_dropout", "attn_dropout", "dropout", "dropout_prob")


def switch_on(model: nn.Module, skipped: Container[nn.Module]) -> None:
    modules = recognition.attention_modules(model)
    for module, owner in modules.items():
        if module not in skipped and view_of(module) is None:
            try:
                layer = recognition.recognise(module, owner)
            except UnrecognisedError:
                continue
            vars(module)["config"] = ConfigView(module.config, layer)
    for owner in dict.fromkeys(modules.values()):
        if owner is not None and owner not in skipped and not isinstance(owner, Converted):
            _switch_masks(owner, [x for x in owner.modules() if x in modules])
    for module in model.modules() if modules else ():
        if hasattr(module, "generate") and not hasattr(module, _FOR_GENERATE):
            _switch_masks_for_generate(module)


def switch_off(model: nn.Module) -> None:
    """A `MaskMaker` gets its class back as any other role does."""
    for module in model.modules():
        if (view := view_of(module)) is not None:
            vars(module)["config"] = view._config
        if getattr(vars(module).get(_FOR_GENERATE), "func", None) is mask_maker.masks_for_generate:
            del vars(module)[_FOR_GENERATE]


def reasons(model: nn.Module, not_converted: str) -> dict[nn.Module, str]:
    """For each attention module, why a call would now run its own function; or ""."""
    found = {}
    for module, owner in recognition.attention_modules(model).items():
        if (view := view_of(module)) is not None:
            found[module] = _obstacle(module, view)
            continue
        try:
            recognition.recognise(module, owner)
            found[module] = not_converted
        except UnrecognisedError as reason:
            found[module] = str(reason)
    return found


def _switch_masks(owner: nn.Module, modules: list[nn.Module]) -> None:
    """Only where no layer is known to need the dense mask, nor an inner model to be handed it."""
    views = [view_of(module) for module in modules]
    default = recognition.default_of(owner)
    if not all(view is not None and view._layer.default == default for view in views):
        return
    if _makers_in(owner) == [owner] and mask_maker.is_substitutable(type(owner)):
        set_class(owner, class_for(MaskMaker, type(owner)))
        vars(owner)["_wiring"] = default


def _switch_masks_for_generate(model: nn.Module) -> None:
    makers = _makers_in(model)
    is_decoder = len(makers) == 1 and makers[0].config is vars(model).get("config")
    if is_decoder and isinstance(makers[0], MaskMaker):
        vars(model)[_FOR_GENERATE] = functools.partial(mask_maker.masks_for_generate, makers[0])


def _makers_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if mask_maker.makes_masks(type(module))]


def _obstacle(module: nn.Module, view: ConfigView) -> str:
    default = view._layer.default
    if why := recognition.choice_obstacle(view._config, default) or plain_obstacle(None):
        return why
    if getattr(view, "output_attentions", False):
        return "its config asks for the attention weights"
    if module.training and _dropout_of(module):
        return "it has dropout, and is in training mode"
    if (x := rules.activations_of(module)) is not None and (why := rules.operand_obstacle(x)):
        return why
    return rules.sdpa_obstacle() if default == "sdpa" else rules.eager_obstacle(module, view._layer)


def _dropout_of(module: nn.Module) -> Any:
    dropout = next((getattr(module, name) for name in _DROPOUTS if hasattr(module, name)), 0)
    return getattr(dropout, "p", dropout)
