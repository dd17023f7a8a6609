"""Liger, applied to one model.

Even when it is given an instance, Liger replaces functions and classes of `transformers` for the
whole process. So those replacements are undone at once, and made again round each of its steps.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_ABSENT = object()

_Values = dict[tuple[Any, str], Any]  # by the module or class that holds each, and its name


def is_installed() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def apply(model: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Patches a model with Liger's defaults. Returns the context in which it must then run."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    patch = patches.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    if patch is None:
        raise ValueError(f"Liger has no kernels for {model.config.model_type}")
    owners = _patchable(model)
    stock = _values(owners)
    try:
        patch(model=model)
    finally:
        patched = _values(owners)
        changed = [key for key in stock | patched if stock.get(key) is not patched.get(key)]
        stock, patched = ({key: x.get(key, _ABSENT) for key in changed} for x in (stock, patched))
        _assign(stock)
    return functools.partial(_swapped, patched, stock)


def _patchable(model: Any) -> list[Any]:
    """The modules and classes in which Liger may replace something."""
    prefixes = ("transformers.models.", "transformers.loss.")
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(prefixes) and name.rpartition(".")[2].startswith(("modeling_", "loss_"))
    ]
    return [torch.nn, torch.nn.functional, *modules, *{type(part) for part in model.modules()}]


def _values(owners: list[Any]) -> _Values:
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}


def _assign(values: _Values) -> None:
    for (owner, name), value in values.items():
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@contextlib.contextmanager
def _swapped(inside: _Values, outside: _Values) -> Iterator[None]:
    _assign(inside)
    try:
        yield
    finally:
        _assign(outside)
