"""SiLU, and SwiGLU, which is gated by it."""

from typing import Any

import torch

from hopper_gemm.epilogues.activation import Derivative, GatedActivation, GatedDerivative
from hopper_gemm.epilogues.base import Epilogue


class Silu(Epilogue):
    """`x * sigmoid(x)`."""

    differentiable = True

    def apply(self, x: Any) -> Any:
        return x * x.sigmoid()

    def reference(self, x: torch.Tensor) -> Any:
        return torch.nn.functional.silu(x)


class SiluGrad(Derivative):
    """`x * silu'(pre)`."""

    def apply(self, x: Any) -> Any:
        sigmoid = self.pre.sigmoid()
        return x * sigmoid * (1 + self.pre * (1 - sigmoid))

    def reference(self, x: torch.Tensor) -> Any:
        return torch.ops.aten.silu_backward(x, self.pre)


class SwiGLU(GatedActivation):
    """`silu(gate) * up`."""

    activation = Silu


class SwiGLUGrad(GatedDerivative):
    """The gradients of SwiGLU's `gate` and `up`."""

    activation, derivative = Silu, SiluGrad
