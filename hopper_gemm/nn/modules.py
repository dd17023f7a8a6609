"""`Linear`, `Float8Linear` and `GatedMLP`."""

import torch
from torch import nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional

from hopper_gemm.gemm.float8 import DEFAULT_RECIPE, check_recipe
from hopper_gemm.nn.obstacles import enter_layer, is_patched, tensor_obstacle
from hopper_gemm.nn.roles import mlp
from hopper_gemm.ops.linear.linear import linear_in
from hopper_gemm.torch_private import weight_and_bias


class Linear(nn.Linear):
    """`torch.nn.Linear` on our kernels, with the same parameters and state dict.

    A call that our kernels cannot stand in for, as on a tensor subclass, is left to PyTorch.
    Set `weight_grad` to an fp32 tensor, and backward adds the weight's gradient to that instead.
    """

    __jit_ignored_attributes__ = ("weight_grad",)
    weight_grad: torch.Tensor | None = None
    _float8 = ""  # the recipe
    _is_packed = False
    _replaces = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._own_float8 = ""  # what `revert` goes back to. A converted layer has none.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not is_scripting():
            if self.weight_grad is None and is_patched(nn.Linear):
                return super().forward(input)
            weight, bias = weight_and_bias(self)  # once: a parametrization runs at each read
            if self.weight_grad is None and tensor_obstacle(input, weight, bias):
                return functional.linear(input, weight, bias)
            return linear_in(self._float8, input, weight, bias, None, None, self.weight_grad)
        return functional.linear(input, self.weight, self.bias)

    def __prepare_scriptable__(self) -> "Linear":
        if self._float8 or self.weight_grad is not None:
            raise RuntimeError(
                "TorchScript cannot run a layer in FP8, or with a weight_grad. Call "
                "hopper_gemm.nn.revert(model) first, or use torch.nn.Linear for that layer."
            )
        return self


class Float8Linear(Linear):
    """`Linear` whose three GEMMs run in FP8. Parameters, results and gradients keep their dtype.

    Each operand is scaled from its own values as it is used: there is nothing to calibrate, and
    the state dict is `torch.nn.Linear`'s. `recipe` says what shares a scale. By default it is a
    "token", whose result then depends on no other; only the weight's gradient takes tiles. With
    "row" that takes rows too. A "block" is 1x128 (in the weight, 128x128). A "tile" of 256x256
    shares a scale among 256 tokens, so a causal model sees its future.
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
        self._float8 = self._own_float8 = recipe

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._float8}"


enter_layer(Linear)
enter_layer(Float8Linear)


class GatedMLP(mlp.MLP):
    """`down_proj(act_fn(gate_proj(x)) * up_proj(x))` in two kernels, with Llama's state dict.

    While one of its parts has a hook or has been replaced, it calls them one by one instead.
    """

    __jit_ignored_attributes__ = ("_wiring",)
    _wiring = mlp.Wiring(("gate_proj", "up_proj"), "act_fn", "down_proj", is_gated=True)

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
        if activation not in ("swiglu", "geglu"):
            raise ValueError(f"activation is {activation!r}. Use 'swiglu' or 'geglu'.")
        super().__init__()
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.act_fn = nn.SiLU() if activation == "swiglu" else nn.GELU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # TorchScript skips a branch only under this very condition.
        if not is_scripting():  # noqa: SIM102
            if not self._obstacle(x):
                return self._fused(x)
        result: torch.Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return result

    _our_forward = forward
