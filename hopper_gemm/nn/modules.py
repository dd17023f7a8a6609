"""`Linear`, `Float8Linear` and `GatedMLP`."""

import torch
from torch import nn

from hopper_gemm.nn.fusing import activation_name, can_bypass
from hopper_gemm.ops.float8 import DEFAULT_RECIPE, check_recipe
from hopper_gemm.ops.linear import linear_in
from hopper_gemm.ops.mlp import mlp

GATES = {"silu": "swiglu", "gelu": "geglu"}  # by the activation that the gate passes through


class Linear(nn.Linear):
    """`torch.nn.Linear` on our kernels, with the same parameters and state dict.

    Set `weight_grad` to an fp32 tensor, and backward adds the weight's gradient to that instead.
    """

    weight_grad: torch.Tensor | None = None
    _float8 = ""  # the recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear_in(self._float8, input, self.weight, self.bias, None, None, self.weight_grad)


class Float8Linear(Linear):
    """`Linear` whose three GEMMs run in FP8. Parameters, results and gradients keep their dtype.

    Each operand is scaled from its own values as it is used: there is nothing to calibrate, and
    the state dict is `torch.nn.Linear`'s. `recipe` says what shares a scale: a "tile" of 256x256, a
    "block" of 1x128 (in the weight, 128x128), or a "row".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = DEFAULT_RECIPE,
    ) -> None:
        check_recipe("recipe", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._float8 = recipe

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._float8}"


class GatedMLP(nn.Module):
    """`down_proj(act_fn(gate_proj(x)) * up_proj(x))` in two kernels, with Llama's state dict.

    While one of its parts has a hook or has been replaced, it calls them one by one instead.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in GATES.values():
            raise ValueError(f"activation is {activation!r}. Use 'swiglu' or 'geglu'.")
        super().__init__()
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.act_fn = nn.SiLU() if activation == "swiglu" else nn.GELU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        activation = activation_name(self.act_fn)
        if not (
            activation in GATES
            and can_bypass((Linear, Float8Linear), [gate, up, down], self.act_fn)
            and (gate.bias is None) == (up.bias is None)
        ):
            result: torch.Tensor = down(self.act_fn(gate(x)) * up(x))
            return result
        bias = None if gate.bias is None else torch.cat([gate.bias, up.bias])
        weights = gate.weight, up.weight, bias, down.weight, down.bias
        return mlp(x, *weights, GATES[activation], down._float8)
