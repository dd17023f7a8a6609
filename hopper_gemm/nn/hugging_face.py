"""Our versions of `transformers`' layers. Imported only for a model that has such layers."""

import torch
from transformers import pytorch_utils
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama

from hopper_gemm.nn.fusing import activation_name, can_bypass
from hopper_gemm.nn.modules import GatedMLP
from hopper_gemm.ops.linear import linear_in
from hopper_gemm.ops.mlp import mlp


class Conv1D(pytorch_utils.Conv1D):
    _float8 = ""  # the recipe

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear_in(self._float8, x, self.weight.T, self.bias)


class LlamaMLP(GatedMLP, modeling_llama.LlamaMLP):
    __init__ = modeling_llama.LlamaMLP.__init__


class GPT2MLP(modeling_gpt2.GPT2MLP):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        first, second, activation = self.c_fc, self.c_proj, activation_name(self.act)
        if activation and can_bypass((Conv1D,), [first, second], self.act):
            weights = first.weight.T, None, first.bias, second.weight.T, second.bias
            hidden_states = mlp(hidden_states, *weights, activation, first._float8)
        else:
            hidden_states = second(self.act(first(hidden_states)))
        result: torch.Tensor = self.dropout(hidden_states)
        return result
