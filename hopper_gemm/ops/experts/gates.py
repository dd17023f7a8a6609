"""The gates that `moe` takes, and the epilogues that it makes of each."""

import functools
from typing import Any, ClassVar, NamedTuple

import torch

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.clamped_swiglu import ClampedSwiGLU, ClampedSwiGLUGrad
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED, Activation

CLAMPED = "clamped_swiglu"
GATES = {name: ACTIVATIONS[name] for name in GATED}
GATES[CLAMPED] = Activation(ClampedSwiGLU, ClampedSwiGLUGrad)


class Gate(NamedTuple):
    """An activation as an operator carries it. Only the clamped one reads the two numbers."""

    name: str
    alpha: Any = ClampedSwiGLU.alpha
    limit: Any = ClampedSwiGLU.limit

    def piece(self) -> Any:
        return GATES[self.name].piece(*self._numbers)

    def derivative(self, gate: Any, up: Any) -> Any:
        return GATES[self.name].derivative(gate, up, *self._numbers)

    def interleaved(self) -> Any:
        """For gates in the even columns, with partners to their right. The odd results are void."""
        return _for_gate(_Interleaved, self.name)(self.alpha, self.limit)

    def routed_gradient(self, *gate_up_and_weight: torch.Tensor) -> Any:
        return _for_gate(_RoutedGrad, self.name)(self.alpha, self.limit, *gate_up_and_weight)

    @property
    def _numbers(self) -> tuple[Any, ...]:
        return (self.alpha, self.limit) if self.name == CLAMPED else ()


class _OfGate(Epilogue):
    """A piece that has a subclass for each gate."""

    alpha: float
    limit: float
    name: ClassVar[str]

    @property
    def _gate(self) -> Gate:
        return Gate(self.name, self.alpha, self.limit)


class _Interleaved(_OfGate):
    def apply(self, x: Any) -> Any:
        return self._gate.piece().apply(x, x.partner(1))


class _RoutedGrad(_OfGate):
    """From the gradient of an expert's hidden values, before the routing weight is applied.

    It gives the gradients of `gate` and `up`; the hidden values times that weight, for the down
    projection's gradient; and, as row sums, the weight's own gradient.
    """

    gate: torch.Tensor
    up: torch.Tensor
    weight: torch.Tensor
    outputs = ("full", "full", "row_sum")

    def apply(self, x: Any) -> Any:
        hidden = self._gate.piece().apply(self.gate, self.up)
        of_gate, of_up = self._gate.derivative(self.gate, self.up).apply(x * self.weight)
        return of_gate, of_up, hidden * self.weight, x * hidden


@functools.cache
def _for_gate(base: type[_OfGate], name: str) -> Any:
    title = GATES[name].piece.__name__ + base.__name__.lstrip("_")
    return type(title, (base,), {"name": name, "__module__": __name__})
