"""ReLU and its square."""

from typing import Any

import torch

from hopper_gemm.epilogues.activation import Derivative
from hopper_gemm.epilogues.base import Epilogue


class Relu(Epilogue):
    """`max(x, 0)`."""

    differentiable = True

    def apply(self, x: Any) -> Any:
        return x.clamp(min=0)

    def reference(self, x: torch.Tensor) -> Any:
        return x.relu()


class ReluGrad(Derivative):
    """`x` where `pre` is positive, and zero elsewhere."""

    def apply(self, x: Any) -> Any:
        return x.where(~(self.pre <= 0), 0.0)  # a NaN lets the gradient through, as in PyTorch

    def reference(self, x: torch.Tensor) -> Any:
        return torch.ops.aten.threshold_backward(x, self.pre, 0)


class Relu2(Epilogue):
    """`max(x, 0) ** 2`."""

    differentiable = True

    def apply(self, x: Any) -> Any:
        return x.clamp(min=0) * x.clamp(min=0)

    def reference(self, x: torch.Tensor) -> Any:
        return x.relu().square()


class Relu2Grad(Derivative):
    """`x * 2 * max(pre, 0)`."""

    def apply(self, x: Any) -> Any:
        return 2 * self.pre.clamp(min=0) * x

    def reference(self, x: torch.Tensor) -> Any:
        return 2 * self.pre.relu() * x
