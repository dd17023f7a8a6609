"""GELU's tanh approximation, as GPT-2 uses it, and Gemma's gate.

`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which takes fewer instructions and does not cancel.
"""

import math
from typing import Any

import torch

from hopper_gemm.epilogues.activation import Derivative, GatedActivation, GatedDerivative
from hopper_gemm.epilogues.base import Epilogue

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _weight(x: Any) -> Any:
    return (x * (_LINEAR + _CUBIC * (x * x))).sigmoid()


class GeluTanh(Epilogue):
    """`F.gelu(x, approximate="tanh")`."""

    differentiable = True

    def apply(self, x: Any) -> Any:
        return x * _weight(x)

    def reference(self, x: torch.Tensor) -> Any:
        return torch.nn.functional.gelu(x, approximate="tanh")


class GeluTanhGrad(Derivative):
    """`x * gelu'(pre)`, for the tanh approximation."""

    def apply(self, x: Any) -> Any:
        weight, slope = _weight(self.pre), _LINEAR + 3 * _CUBIC * (self.pre * self.pre)
        return x * weight * (1 + self.pre * (1 - weight) * slope)

    def reference(self, x: torch.Tensor) -> Any:
        return torch.ops.aten.gelu_backward(x, self.pre, approximate="tanh")


class GeGLUTanh(GatedActivation):
    """`gelu(gate, approximate="tanh") * up`."""

    activation = GeluTanh


class GeGLUTanhGrad(GatedDerivative):
    """The gradients of GeGLUTanh's `gate` and `up`."""

    activation, derivative = GeluTanh, GeluTanhGrad
