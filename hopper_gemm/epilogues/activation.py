"""What activations have in common: a derivative, and a gated form."""

from typing import Any, ClassVar

import torch

from hopper_gemm.epilogues.base import Epilogue, Gated


class Derivative(Epilogue):
    """`x * f'(pre)`: takes the gradient of an activation's output to that of its input, `pre`."""

    pre: torch.Tensor


class GatedActivation(Gated):
    """`f(gate) * up`."""

    activation: ClassVar[type[Epilogue]]
    differentiable = True

    def apply(self, gate: Any, up: Any) -> Any:  # type: ignore[override]
        return self.activation().apply(gate) * up

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> Any:  # type: ignore[override]
        return self.activation().reference(gate) * up


class GatedDerivative(Epilogue):
    """Takes the gradient of `f(gate) * up` to that of `gate`, and returns that of `up` too."""

    gate: torch.Tensor
    up: torch.Tensor
    activation: ClassVar[type[Epilogue]]
    derivative: ClassVar[type[Derivative]]
    outputs = ("full",)

    def apply(self, x: Any) -> Any:
        return self.derivative(self.gate).apply(x * self.up), x * self.activation().apply(self.gate)

    def reference(self, x: torch.Tensor) -> Any:
        through_gate = self.derivative(self.gate).reference(x * self.up)
        return through_gate, x * self.activation().reference(self.gate)
