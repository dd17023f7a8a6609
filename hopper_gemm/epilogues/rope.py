"""Rotary position embeddings."""

import math
from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.plan.program import COLUMN, leads


def _turned(x: Any, distance: int) -> Any:
    """Each pair (first, second) as (-second, first): Hugging Face's `rotate_half`."""
    partner = x.partner(distance)
    return (-partner).where(leads(distance), partner)


class Rope(Epilogue):
    """`x * cos + rotate_half(x) * sin` for each head, in the columns before `end`.

    The tables have a head's width. A pair's two columns are `distance` apart: by default half a
    head, and 1 where they are interleaved.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    end: float = math.inf
    distance: int = 0
    repeating = ("cos", "sin")
    differentiable = True

    def __post_init__(self) -> None:
        if self.distance == 0 and isinstance(self.cos, torch.Tensor) and self.cos.dim():
            self.distance = self.cos.shape[-1] // 2

    def apply(self, x: Any) -> Any:
        rotated = x * self.cos + _turned(x, self.distance) * self.sin
        return rotated.where(self.end > COLUMN, x)


class RopeGrad(Rope):
    """Takes the gradient of `Rope`'s result to that of its input."""

    def apply(self, x: Any) -> Any:
        rotated = x * self.cos - _turned(x * self.sin, self.distance)
        return rotated.where(self.end > COLUMN, x)
