"""Which modules `convert`'s `skip` names."""

import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | Callable[[str], bool] | None

_CURE = "Pass patterns of module names, or a function of a module's name and the module."


def skipped_modules(model: nn.Module, skip: Skip) -> set[nn.Module]:
    """Those that `skip` names, and all inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if skip is None:
        names = []
    elif callable(skip) and not isinstance(skip, nn.Module | type):
        names = _chosen(modules, skip)
    else:
        names = [name for pattern in _patterns(skip) for name in _matching(modules, pattern)]
    return {inner for name in names for inner in modules[name].modules()}


def _chosen(modules: dict[str, nn.Module], predicate: Callable[..., Any]) -> list[str]:
    signature = inspect.signature(predicate)
    for count in (2, 1):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return [name for name, module in modules.items() if predicate(*(name, module)[:count])]
    raise TypeError(f"skip takes the arguments {signature}. {_CURE}")


def _patterns(skip: object) -> list[str]:
    patterns: list[Any]
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip has a {type(pattern).__name__}. {_CURE}")
    return patterns


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    found = [x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}")]
    if not found:
        raise ValueError(
            f"skip has {pattern!r}, which matches no module. Use the last parts of a name from "
            "model.named_modules(), with * for any text."
        )
    return found
