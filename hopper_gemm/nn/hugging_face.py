"""Our versions of `transformers`' layers. Imported only for a model that has such layers."""

from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import pytorch_utils
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama

from hopper_gemm.nn.layers import transposed
from hopper_gemm.nn.modules import GatedMLP
from hopper_gemm.nn.obstacles import PATCHED, enter_layer, is_patched, tensor_obstacle
from hopper_gemm.nn.packed.layers import PackedLayer
from hopper_gemm.nn.roles import mlp
from hopper_gemm.nn.roles.converted import Unscriptable
from hopper_gemm.ops.linear.linear import linear_in
from hopper_gemm.torch_private import weight_and_bias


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


class Conv1D(Unscriptable, _Conv1D):  # type: ignore[misc, valid-type]
    _float8 = ""  # the recipe
    _is_packed = False
    _replaces = _Conv1D

    def forward(self, x: torch.Tensor) -> Any:
        if is_patched(_Conv1D):
            return super().forward(x)
        weight, bias = weight_and_bias(self)  # once: a parametrization runs at each read
        if tensor_obstacle(x, weight, bias):
            return _Conv1D.forward(SimpleNamespace(nf=self.nf, weight=weight, bias=bias), x)
        return linear_in(self._float8, x, transposed(weight), bias)


class PackedConv1D(PackedLayer, _Conv1D):  # type: ignore[misc, valid-type]
    _replaces = _Conv1D

    def forward(self, x: torch.Tensor) -> Any:
        return self._multiply(x)

    def __repr__(self) -> str:
        return f"PackedConv1D(nf={self.nf}, nx={self.nx}, {self._packing_repr()})"


class LlamaMLP(Unscriptable, GatedMLP, _LlamaMLP):  # type: ignore[misc, valid-type]
    __init__ = _LlamaMLP.__init__

    def forward(self, x: torch.Tensor) -> Any:
        return _LlamaMLP.forward(self, x) if is_patched(_LlamaMLP) else super().forward(x)

    _our_forward = forward

    def _parts_obstacle(self, x: torch.Tensor | None) -> str:
        return PATCHED if is_patched(_LlamaMLP) else super()._parts_obstacle(x)


class GPT2MLP(Unscriptable, mlp.MLP, _GPT2MLP):  # type: ignore[misc, valid-type]
    _wiring = mlp.Wiring(("c_fc",), "act", "c_proj", dropout="dropout")

    def forward(self, hidden_states: torch.Tensor) -> Any:
        if self._obstacle(hidden_states):
            return _GPT2MLP.forward(self, hidden_states)
        return self._fused(hidden_states)

    _our_forward = forward

    def _parts_obstacle(self, x: torch.Tensor | None) -> str:
        return PATCHED if is_patched(_GPT2MLP) else super()._parts_obstacle(x)


enter_layer(Conv1D, is_transposed=True)
enter_layer(PackedConv1D, is_transposed=True)
PACKED_CLASSES = {_Conv1D: PackedConv1D, Conv1D: PackedConv1D}
CLASSES = {_Conv1D: Conv1D, _LlamaMLP: LlamaMLP, _GPT2MLP: GPT2MLP}


def is_substitute(module: nn.Module) -> bool:
    """Whether another library has put the module's class in the place of an MLP that we fuse."""
    kind = type(module)
    return kind not in CLASSES and kind in (modeling_llama.LlamaMLP, modeling_gpt2.GPT2MLP)
