"""What a function's code shows without being run, and a copy of it that sees other globals."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from hopper_gemm.nn.roles.converted import UnrecognisedError

Function = Callable[..., Any]

_DICTS = ("kwargs", "is_updated")  # what a `forward` of `transformers` sets an item of
# A lazy value would pass through these uncomputed, and miss what they do to its gradient.
_AUTOGRAD_NAMES = ("apply", "checkpoint", "_gradient_checkpointing_func", "set_grad_enabled")
_ENTERS_A_CONTEXT = ("BEFORE_WITH", "LOAD_SPECIAL")  # the second from Python 3.14


def parameter_names(forward: Function) -> list[str]:
    """Those after `self`."""
    return list(inspect.signature(forward).parameters)[1:]


def names_in(function: Function) -> tuple[str, ...]:
    """The globals and attributes that the function names, beneath its decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


@functools.cache
def is_straight(function: Function) -> bool:
    """Whether the function has no branch and no decorator, so that one run shows all it does."""
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return False
    return not any(step.opcode in dis.hasjrel for step in dis.get_instructions(function))


@functools.cache
def check_substitutable(function: Function, unreached: str = "") -> None:
    """Raises if any branch of the function could tell stand-ins and lazy values from real ones.

    `unreached` is an in-place method that the caller knows it will not call.
    """
    _check_autograd_is_plain(function, set())
    steps = list(dis.get_instructions(inspect.unwrap(function)))
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        name = step.argval if step.opcode in dis.hasname else ""
        is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        if is_augmented or (name.endswith("_") and not name.endswith("__") and name != unreached):
            raise UnrecognisedError(f"its code works in place, with {name or step.argrepr}")
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE") and not any(
            earlier.argval in _DICTS for earlier in steps[max(index - 3, 0) : index]
        ):
            raise UnrecognisedError("its code assigns to an element")
        if step.opname == "STORE_ATTR":
            raise UnrecognisedError(f"its code sets {name}")
        asks_type = name in ("isinstance", "type") and following.argval == "self"
        if asks_type or name in ("super", "Tensor", "is_tensor", "append"):
            raise UnrecognisedError(f"its code uses {name}")


def _check_autograd_is_plain(function: Any, seen: set[Function]) -> None:
    """Raises if the function, a decorator, or a helper of the user's may change how ops are run."""
    if type(function) is not FunctionType or function in seen:
        return
    seen.add(function)
    inner = getattr(function, "__wrapped__", None)
    _check_autograd_is_plain(inner, seen)
    if inner and function.__globals__.get("__name__", "").startswith("transformers."):
        return  # its checkpointing does not act on a stand-in
    if any(step.opname in _ENTERS_A_CONTEXT for step in dis.get_instructions(function)):
        raise UnrecognisedError("its code enters a context, such as torch.no_grad")
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if name in _AUTOGRAD_NAMES or getattr(value, "__name__", None) in _AUTOGRAD_NAMES:
            raise UnrecognisedError(f"its code uses {name}")
        if not str(getattr(value, "__module__", "")).startswith(("torch.", "transformers.")):
            _check_autograd_is_plain(value, seen)


def with_globals(function: Any, changes: dict[str, Any]) -> Function:
    """A copy of the function, and of its decorators, in which some globals have other values."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        # Given a `__name__`, Dynamo would look the globals up in that module.
        scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
        scope, cells = scope | changes, function.__closure__
    else:
        scope, cells = function.__globals__, function.__closure__ or ()
        if not any(cell.cell_contents is inner for cell in cells):
            raise UnrecognisedError("its forward has a decorator that hides it")
        changed = CellType(with_globals(inner, changes))
        cells = tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
