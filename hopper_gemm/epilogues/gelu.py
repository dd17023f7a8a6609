"""GELU, and GeGLU, which is gated by it."""

import math
from typing import Any

import torch

from hopper_gemm.epilogues.activation import Derivative, GatedActivation, GatedDerivative
from hopper_gemm.epilogues.base import Epilogue

# A minimax fit of log(2 * P(Z > x)) / x, highest power first. It gives the normal distribution to
# within 3e-8, like `erf`, in half the instructions.
_TAIL = (
    -1.2822072e-06,
    1.95656e-05,
    -9.45858175e-05,
    -0.000172322724,
    0.00498879567,
    -0.0364453892,
    -0.318282258,
    -0.797886904,
)


def _normal_cdf(x: Any) -> Any:
    """The standard normal distribution function."""
    distance = x.abs()
    polynomial = _TAIL[0]
    for coefficient in _TAIL[1:]:  # Horner's rule
        polynomial = polynomial * distance + coefficient
    tail = 0.5 * (distance * polynomial).exp()
    return tail.where(x < 0, 1 - tail)


class Gelu(Epilogue):
    """`F.gelu(x)`."""

    differentiable = True

    def apply(self, x: Any) -> Any:
        return x * _normal_cdf(x)

    def reference(self, x: torch.Tensor) -> Any:
        return torch.nn.functional.gelu(x)


class GeluGrad(Derivative):
    """`x * gelu'(pre)`."""

    def apply(self, x: Any) -> Any:
        density = (-0.5 * self.pre * self.pre).exp() * (1 / math.sqrt(2 * math.pi))
        return x * (_normal_cdf(self.pre) + self.pre * density)

    def reference(self, x: torch.Tensor) -> Any:
        return torch.ops.aten.gelu_backward(x, self.pre)


class GeGLU(GatedActivation):
    """`gelu(gate) * up`."""

    activation = Gelu


class GeGLUGrad(GatedDerivative):
    """The gradients of GeGLU's `gate` and `up`."""

    activation, derivative = Gelu, GeluGrad
