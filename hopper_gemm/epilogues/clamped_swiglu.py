"""gpt-oss's gate: SwiGLU on clamped values, with a steeper sigmoid."""

import operator
from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue, Gated


def _clamp_has_slope_at_its_limit() -> bool:
    """It has in PyTorch 2.13, and not in 2.16. In 16 bits, many values lie just there."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
        node: Any = one.clamp(max=1.0).grad_fn
        return bool(node(one.detach()))


_is_within = operator.le if _clamp_has_slope_at_its_limit() else operator.lt


class ClampedSwiGLU(Gated):
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` and `abs(up)` clamped to `limit`."""

    alpha: float = 1.702
    limit: float = 7.0
    differentiable = True

    def apply(self, gate: Any, up: Any) -> Any:  # type: ignore[override]
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up + 1)

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> Any:  # type: ignore[override]
        return self.apply(gate, up)


class ClampedSwiGLUGrad(Epilogue):
    """The gradients of ClampedSwiGLU's `gate` and `up`."""

    gate: torch.Tensor
    up: torch.Tensor
    alpha: float = 1.702
    limit: float = 7.0
    outputs = ("full",)

    def apply(self, x: Any) -> Any:
        gate, up = self.gate.clamp(max=self.limit), self.up.clamp(-self.limit, self.limit)
        sigmoid = (self.alpha * gate).sigmoid()
        of_gate = x * (up + 1) * sigmoid * (1 + self.alpha * gate * (1 - sigmoid))
        of_up = x * gate * sigmoid
        return (
            of_gate.where(_is_within(self.gate, self.limit), 0.0),
            of_up.where(_is_within(self.up.abs(), self.limit), 0.0),
        )
