"""Finds the modules that use the attention functions of `transformers`, and what they ask of it."""

import functools
import inspect
from typing import Any

from torch import nn

from hopper_gemm.nn.attention import rules
from hopper_gemm.nn.attention.view import IMPLEMENTATION, Layer
from hopper_gemm.nn.probing import code
from hopper_gemm.nn.probing.attention_probe import REGISTRY, Wiring
from hopper_gemm.nn.roles.converted import UnrecognisedError

# The parameters of an eager function that mean what ours do.
_KNOWN = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "softcap"}
_HEADS = ("num_attention_heads", "num_heads", "n_heads")
_SIZES = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")


def attention_modules(model: nn.Module) -> dict[nn.Module, Any]:
    """Each, with the innermost model of `transformers` that holds it, or None."""
    found: dict[nn.Module, Any]
    found = {module: None for module in model.modules() if _uses_registry(_forward_of(module))}
    for owner in model.modules() if found else ():
        if hasattr(owner, "_supports_sdpa"):
            found |= dict.fromkeys((x for x in owner.modules() if x in found), owner)
    return found


def default_of(owner: Any) -> str:
    """The attention that `transformers` gives the model, unless its user chooses."""
    return "sdpa" if getattr(owner, "_supports_sdpa", True) else "eager"


def choice_obstacle(config: Any, default: str) -> str:
    chosen = getattr(config, IMPLEMENTATION, None) or "eager"
    return "" if chosen == default else f"its config chooses the attention {chosen}"


def recognise(module: nn.Module, owner: Any) -> Layer:
    """Raises `UnrecognisedError` for a module that must keep its own function."""
    forward, config, default = _forward_of(module), vars(module).get("config"), default_of(owner)
    names, constants = code.names_in(forward), _constants(forward)
    scope = inspect.unwrap(forward).__globals__
    eagers = [scope[x] for x in names if x.endswith("eager_attention_forward") and x in scope]
    if config is None or len(eagers) != 1 or not {IMPLEMENTATION, "get_interface"} <= set(names):
        raise UnrecognisedError("it finds its attention function in a way that we do not know")
    if why := choice_obstacle(config, default):
        raise UnrecognisedError(why)
    if default in constants:
        raise UnrecognisedError(f"its code has a branch for {default}")
    if default == "eager":
        _check_eager(forward, eagers[0], owner)
    elif "softcap" in constants and getattr(module, "attn_logit_softcapping", None) is not None:
        raise UnrecognisedError("it has a soft cap, which its default attention, sdpa, lacks")
    has_own_mask = "position_bias" in constants or any("mask" in name.lower() for name in names)
    layer = Layer(
        default, eagers[0], *_heads(module, config), has_own_mask or _has_dense_pattern(module)
    )
    if why := rules.size_obstacle(layer.key_size, layer.value_size) or rules.speed_obstacle(layer):
        raise UnrecognisedError(why)
    return layer


def _forward_of(module: nn.Module) -> Any:
    return getattr(type(module), "forward", None)  # the class of a script module has none


@functools.cache
def _uses_registry(forward: Any) -> bool:
    return REGISTRY in code.names_in(forward)


@functools.cache
def _constants(forward: Any) -> set[str]:
    """The strings in its code, which include the keywords of its calls."""
    values = inspect.unwrap(forward).__code__.co_consts
    flat = (x for value in values for x in (value if isinstance(value, tuple) else (value,)))
    return {x for x in flat if isinstance(x, str)}


def _check_eager(forward: Any, eager: Any, owner: Any) -> None:
    """A family that can run FlashAttention says all that its eager function does in keywords."""
    home = inspect.unwrap(forward).__globals__.get("__name__", "")
    eagers_home = getattr(eager, "__globals__", {}).get("__name__", "")
    if eagers_home != home and not eagers_home.startswith("transformers."):
        raise UnrecognisedError(rules.REPLACED)
    if not getattr(owner, "_supports_flash_attn", False) or not (
        set(inspect.getfullargspec(eager).args) <= _KNOWN
    ):
        raise UnrecognisedError("its eager attention may compute something else")
    own = inspect.getfullargspec(inspect.unwrap(forward))
    if not own.varkw or "output_attentions" in own.args:
        raise UnrecognisedError("it does not say when its attention weights are wanted")


def _has_dense_pattern(module: Any) -> bool:
    """ALiBi, or chunks."""
    if getattr(module.config, "alibi", False):
        return True
    kinds, index = getattr(module.config, "layer_types", None), getattr(module, "layer_idx", None)
    if kinds and index is not None and index < len(kinds):
        return bool(kinds[index] == "chunked_attention")
    return getattr(module.config, "attention_chunk_size", None) is not None


def _heads(module: nn.Module, config: Any) -> tuple[int, int, int, int]:
    """For the report and the warm-up. A call goes by its tensors."""
    if isinstance(wiring := getattr(module, "_wiring", None), Wiring):
        return *wiring.counts[:2], wiring.size, wiring.size
    heads, size = _first_of((module, config), _HEADS), _first_of((module, config), _SIZES)
    if not heads or not size:
        raise UnrecognisedError("its heads have names that we do not know")
    group = _first_of((module,), ("num_key_value_groups",)) or 1
    return heads, max(1, heads // group), size, _first_of((module,), ("v_head_dim",)) or size


def _first_of(owners: tuple[Any, ...], names: tuple[str, ...]) -> int:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
