"""Has `load_state_dict` check all of a packed model's tensors before it copies any."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.packed.siblings import arrange_all

_HANDLES = "packed_state_hooks"  # an attribute of the model


def guard(model: nn.Module) -> None:
    if _HANDLES not in vars(model):
        vars(model)[_HANDLES] = (
            model.register_load_state_dict_pre_hook(check_state),
            model.register_load_state_dict_post_hook(arrange_loaded),
        )


def unguard(model: nn.Module) -> None:
    for handle in vars(model).pop(_HANDLES, ()):
        handle.remove()


def check_state(model: nn.Module, state: Mapping[str, Any], path: str, *_: Any) -> None:
    """Pickles name this function. It raises a RuntimeError, as `load_state_dict` does."""
    try:
        for name, module in model.named_modules(prefix=path.removesuffix(".")):
            inner = f"{name}." if name else ""
            if isinstance(module, Holder):
                module._read(state, inner)
            for key, own in module.named_parameters(name, recurse=False):
                _check_dense(key, state.get(key, own), own)
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"Nothing was loaded into {type(model).__name__}: {error}") from None


def arrange_loaded(model: nn.Module, _: Any) -> None:
    """Pickles name this function."""
    arrange_all(model)


def _check_dense(key: str, given: Any, own: Tensor) -> None:
    if given is own or nn.parameter.is_lazy(own):
        return
    if not isinstance(given, Tensor):
        raise TypeError(f"{key} is a {type(given).__name__}. Pass a tensor.")
    if given.shape != own.shape:
        raise ValueError(
            f"{key} is {tuple(given.shape)}, and the model has {tuple(own.shape)}. Build the model "
            "that was saved."
        )
