"""A bias, and a residual."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue


class Bias(Epilogue):
    """`x + bias`."""

    bias: torch.Tensor
    differentiable = True

    def apply(self, x: Any) -> Any:
        return x + self.bias


class Residual(Epilogue):
    """`alpha * x + beta * input`. As in `torch.addmm`, `beta=0` ignores a NaN in `input`."""

    input: torch.Tensor
    alpha: float = 1.0
    beta: float = 1.0
    differentiable = True

    def apply(self, x: Any) -> Any:
        is_read: Any = self.beta != 0
        return self.alpha * x + self.beta * self.input.where(is_read, 0.0)

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        scaled = self.alpha * x
        return scaled + self.beta * self.input if self.beta != 0 else scaled
