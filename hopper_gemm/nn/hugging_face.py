"""Our versions of `transformers`' layers. Imported only for a model that has such layers."""

from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import pytorch_utils
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama

from hopper_gemm.nn.modules import GatedMLP
from hopper_gemm.nn.obstacles import (
    PATCHED,
    activation_name,
    is_patched,
    mlp_obstacle,
    tensor_obstacle,
)
from hopper_gemm.ops.linear.activations import ACTIVATIONS
from hopper_gemm.ops.linear.linear import linear_in
from hopper_gemm.ops.linear.mlp import mlp
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.torch_private import is_any_autocast_enabled, weight_and_bias


def _original(module: ModuleType, name: str) -> Any:
    """The class that `module` defined, though a library such as Liger has put its own there."""
    for kind in (getattr(module, name), *nn.Module.__subclasses__()):
        if (kind.__module__, kind.__name__) == (module.__name__, name):
            return kind
    # It has been collected, so only a model that was pickled after `convert` can have one.
    return type(name, (nn.Module,), {"__module__": nn.Module.__module__})


_Conv1D = _original(pytorch_utils, "Conv1D")
_LlamaMLP = _original(modeling_llama, "LlamaMLP")
_GPT2MLP = _original(modeling_gpt2, "GPT2MLP")


class _Unscriptable:
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"TorchScript cannot run a converted {type(self).__name__}. Call "
            "hopper_gemm.nn.revert(model) first."
        )


class Conv1D(_Unscriptable, _Conv1D):  # type: ignore[misc, valid-type]
    _float8 = ""  # the recipe
    _replaces = _Conv1D

    def forward(self, x: torch.Tensor) -> Any:
        if is_patched(_Conv1D):
            return super().forward(x)
        weight, bias = weight_and_bias(self)  # once: a parametrization runs at each read
        if tensor_obstacle(x, weight, bias):
            return _Conv1D.forward(SimpleNamespace(nf=self.nf, weight=weight, bias=bias), x)
        return linear_in(self._float8, x, _transposed(weight), bias)


class LlamaMLP(_Unscriptable, GatedMLP, _LlamaMLP):  # type: ignore[misc, valid-type]
    __init__ = _LlamaMLP.__init__

    def forward(self, x: torch.Tensor) -> Any:
        return _LlamaMLP.forward(self, x) if is_patched(_LlamaMLP) else super().forward(x)

    def _obstacle(self, x: torch.Tensor | None = None) -> str:
        return PATCHED if is_patched(_LlamaMLP) else super()._obstacle(x)


class GPT2MLP(_Unscriptable, _GPT2MLP):  # type: ignore[misc, valid-type]
    def forward(self, hidden_states: torch.Tensor) -> Any:
        if self._obstacle(hidden_states):
            return super().forward(hidden_states)
        first, second = self.c_fc, self.c_proj
        weights = (
            _transposed(first.weight),
            None,
            first.bias,
            _transposed(second.weight),
            second.bias,
        )
        return self.dropout(mlp(hidden_states, *weights, activation_name(self.act), first._float8))

    def _obstacle(self, x: torch.Tensor | None = None) -> str:
        if is_patched(_GPT2MLP):
            return PATCHED
        return mlp_obstacle(self, ("c_fc", "c_proj"), (Conv1D,), "act", ACTIVATIONS, x)


CLASSES = {_Conv1D: Conv1D, _LlamaMLP: LlamaMLP, _GPT2MLP: GPT2MLP}


def is_substitute(module: nn.Module) -> bool:
    """Whether another library has put the module's class in the place of an MLP that we fuse."""
    kind = type(module)
    return kind not in CLASSES and kind in (modeling_llama.LlamaMLP, modeling_gpt2.GPT2MLP)


def _transposed(weight: torch.Tensor) -> torch.Tensor:
    """The weight as (out, in). Autocast comes first, since it remembers no cast of a view."""
    return (autocast(weight) if is_any_autocast_enabled() else weight).T
