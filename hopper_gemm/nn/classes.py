"""Which of our classes replaces which."""

from types import MethodType
from typing import Any

from torch import nn

from hopper_gemm.nn.modules import Float8Linear, Linear
from hopper_gemm.nn.packed.layers import PackedLinear
from hopper_gemm.nn.probing import numerics
from hopper_gemm.nn.roles.attention import Attention
from hopper_gemm.nn.roles.block import Block
from hopper_gemm.nn.roles.causal_lm import CausalLM
from hopper_gemm.nn.roles.converted import Converted, UnrecognisedError
from hopper_gemm.nn.roles.experts import Experts
from hopper_gemm.nn.roles.mlp import ConvertedMLP
from hopper_gemm.nn.roles.norm import ConvertedNorm, RMSNorm

Classes = dict[type[nn.Module], type[nn.Module]]
Roles = tuple[type[Converted], ...]

ROLES: Roles = (Experts, ConvertedNorm, ConvertedMLP, Attention, Block)


def uses_transformers(model: nn.Module) -> bool:
    bases = {base for module in model.modules() for base in type(module).__mro__}
    return any(base.__module__.startswith("transformers.") for base in bases)


def replacements(model: nn.Module) -> Classes:
    """Our class for each that we know by name. It imports `transformers` only if the model has."""
    classes: Classes = {nn.Linear: Linear, nn.RMSNorm: RMSNorm}
    if uses_transformers(model):
        from hopper_gemm.nn.hugging_face import CLASSES

        classes |= CLASSES
    return classes


def packed_classes(model: nn.Module) -> Classes:
    """The packed class for each class of dense layer, stock or ours."""
    classes: Classes = dict.fromkeys((nn.Linear, Linear, Float8Linear), PackedLinear)
    if uses_transformers(model):
        from hopper_gemm.nn.hugging_face import PACKED_CLASSES

        classes |= PACKED_CLASSES
    return classes


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes the class, also behind Accelerate's hooks, which hold its bound `forward`."""
    bound = MethodType(type(module).forward, module)
    module.__class__ = kind
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == bound:
            vars(module)[name] = MethodType(kind.forward, module)


def recognise(module: nn.Module, roles: Roles) -> tuple[type[Converted], Any] | None:
    """The role that a stock module plays, and its wiring. Its parts must have been converted.

    Raises `UnrecognisedError` for a module that looks the part, but may compute something else.
    """
    if type(module).__module__.startswith(("torch.nn.modules.", "hopper_gemm.", "peft.")):
        return None
    for role in () if isinstance(module, Converted) else roles:
        try:
            with numerics.undisturbed():
                wiring = role._recognise(module)
        except UnrecognisedError:
            raise
        except Exception as error:  # it is another's code, run on stand-ins
            raise UnrecognisedError(f"its forward could not be followed: {error!r}") from error
        if wiring is not None:
            _check_class(type(module), role)
            return role, wiring
    return None


def _check_class(kind: type[nn.Module], role: type[Converted]) -> None:
    if kind.__module__.startswith("torch."):
        raise UnrecognisedError("FSDP2 or a parametrization changed its class before convert")
    # A block does not call its parts, so nothing may hang on their being called.
    is_checkpointed = hasattr(kind, "gradient_checkpointing")
    if role not in (Block, CausalLM) and (is_checkpointed or kind.__call__ is not role.__call__):
        raise UnrecognisedError("calling it does more than run its forward")
    ours = {name for name in set(dir(role)) - set(dir(nn.Module)) if not name.startswith("__")}
    if shared := ours & set(dir(kind)):
        raise UnrecognisedError(f"it has its own {min(shared)}")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
