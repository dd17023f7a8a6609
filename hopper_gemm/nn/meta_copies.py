"""Meta copies of the modules that launch a model's kernels, and how to run one."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from hopper_gemm.nn.attention import rehearsal as attention
from hopper_gemm.nn.convolution import rehearsal as convolution
from hopper_gemm.nn.convolution.layers import Convolution
from hopper_gemm.nn.loss import LinearCrossEntropyLoss
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.nn.packed.layers import PackedLayer
from hopper_gemm.nn.packed.siblings import arrange_all
from hopper_gemm.nn.roles.mask_maker import MaskMaker
from hopper_gemm.torch_private import WRAPPERS

_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]


@runtime_checkable
class _RehearsesItself(Protocol):
    """A module whose input is more than a tensor of tokens, such as a block."""

    def _rehearse(self, tokens: int) -> torch.Tensor:
        """Runs its ops on so many made-up tokens, and returns what to call backward on."""


def of_launchers(model: nn.Module) -> dict[Hashable, nn.Module]:
    """A meta copy of each distinct module that launches kernels, by what makes it distinct."""
    copies: dict[Hashable, nn.Module] = {}
    stand_ins = attention.stand_ins(model) + convolution.stand_ins(model)
    for module in chain(_launchers(model), stand_ins):
        if (key := _signature(module)) not in copies:
            copies[key] = meta_copy(module)
    return copies


@torch.inference_mode(False)
def meta_copy(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """The module with meta tensors and no hooks; `dtype` is that of its floating parameters."""
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, torch.Tensor):
            copies[id(value)] = _meta_tensor(value, dtype)
        elif isinstance(value, nn.Module):
            own = copies[id(value)] = object.__new__(type(value))
            nn.Module.__init__(own)
            # A `forward` of the instance's own, such as Accelerate's, is bound to the original.
            names = vars(value).keys() - {"forward", *_HOOKS}
            vars(own).update({name: copy(vars(value)[name]) for name in names})
        elif type(value) in (dict, OrderedDict):
            return {name: copy(item) for name, item in value.items()}
        elif type(value) in (list, tuple, set):
            return type(value)(map(copy, value))
        return copies.get(id(value), value)

    result: nn.Module = copy(module)
    for part in result.modules():
        if isinstance(part, Holder) and dtype is not None:
            part._dtype = dtype
    arrange_all(result)
    return result


def run(module: Any, tokens: int) -> Any:
    """A meta copy's forward pass on so many tokens. It is not called, or global hooks would run."""
    if issubclass(type(module), _RehearsesItself):
        return module._rehearse(tokens)
    packed = (part.weight for part in module.modules() if isinstance(part, PackedLayer))
    weight = next(chain(packed, module.parameters()))
    widths = (getattr(x, name, None) for x in module.modules() for name in ("in_features", "nx"))
    x = weight.new_empty(1, tokens, next(filter(None, widths), weight.shape[-1])).requires_grad_()
    if isinstance(module, LinearCrossEntropyLoss):
        return module.forward(x, x.new_empty(1, tokens, *module.out_features, dtype=torch.long))
    return module.forward(x)


def _launchers(module: Any) -> Iterator[nn.Module]:
    """The outermost modules of ours that run as one. Their inner layers are never called."""
    kind = type(module)
    is_ours = any(base.__module__.startswith("hopper_gemm.") for base in kind.__mro__)
    if isinstance(module, MaskMaker | Convolution):  # these have stand-ins
        runs_as_one = False
    elif hasattr(kind, "_obstacle"):
        runs_as_one = is_ours and not module._obstacle()
    else:
        is_layer = is_ours and hasattr(kind, "_replaces") and _has_plain_parameters(module)
        runs_as_one = is_layer or issubclass(kind, _RehearsesItself)
    if runs_as_one:
        yield module
    if not runs_as_one or hasattr(kind, "get_output_embeddings"):  # a model rehearses its loss only
        for child in module.children():
            yield from _launchers(child)
    elif hasattr(kind, "_rehearsed_apart"):
        for part in module._rehearsed_apart():
            yield from _launchers(part)


def _has_plain_parameters(module: nn.Module) -> bool:
    """A layer with others, such as quantised ones, is left to PyTorch."""
    kinds = map(type, module.parameters())
    return all(kind is nn.Parameter or kind.__name__ in WRAPPERS for kind in kinds)


def _signature(module: nn.Module) -> Hashable:
    """All that its kernels may depend on: classes, settings and layouts, but no layer's number."""
    signature: list[object] = []
    for part in module.modules():
        signature.append(type(part))
        if isinstance(part, Holder):
            signature += part._dtype, *part._packings.values()
            signature += ((name, x.shape, x.dtype) for name, x in part.named_buffers(recurse=False))
        for name, value in [*vars(part).items(), *part.named_parameters(recurse=False)]:
            if isinstance(value, torch.Tensor):
                signature.append((name, value.shape, value.dtype, value.requires_grad))
            elif _is_setting(value) and not name.endswith(("idx", "index")):
                signature.append((name, value))
    return tuple(signature)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def _meta_tensor(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A sharded tensor's is whole, as FSDP makes it for a call."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if dtype is None or not (is_parameter and tensor.is_floating_point()):
        dtype = tensor.dtype
    meta = torch.empty(tensor.shape, dtype=dtype, device="meta")
    if tensor.layout is torch.strided and not tensor.is_contiguous():
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if is_parameter else meta
