"""Scales: one number, or one for each row or column."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue


class Scale(Epilogue):
    """`alpha * x`."""

    alpha: float
    differentiable = True

    def apply(self, x: Any) -> Any:
        return self.alpha * x


class ColumnScale(Epilogue):
    """`scale * x`, for a scale of shape (N,)."""

    scale: torch.Tensor
    differentiable = True

    def apply(self, x: Any) -> Any:
        return self.scale * x


class RowScale(ColumnScale):
    """`scale * x`, for a scale of shape (M,) or (..., M, 1)."""

    def __post_init__(self) -> None:
        if isinstance(self.scale, torch.Tensor) and self.scale.dim() == 1:
            self.scale = self.scale[:, None]
