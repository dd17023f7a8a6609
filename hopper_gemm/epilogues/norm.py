"""RMSNorm, of whole rows for the row kernel, and of heads, which a GEMM's tile can hold."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.plan.program import COLUMN, WHOLE_ROW


def _factor(x: Any, width: int, eps: Any) -> Any:
    return ((x * x).group_mean(width) + eps).rsqrt()


class RmsNorm(Epilogue):
    """`x * rsqrt(mean(x * x) + eps) * (offset + weight)`, over a whole row."""

    weight: torch.Tensor
    eps: float
    offset: float

    def apply(self, x: Any) -> Any:
        return x * _factor(x, WHOLE_ROW, self.eps) * (self.offset + self.weight)


class RmsNormGrad(Epilogue):
    """Takes the gradient of `RmsNorm`'s result to that of its `input`."""

    input: torch.Tensor
    weight: torch.Tensor
    eps: float
    offset: float

    def apply(self, x: Any) -> Any:
        factor = _factor(self.input, WHOLE_ROW, self.eps)
        unit, weighted = self.input * factor, x * (self.offset + self.weight)
        return factor * (weighted - unit * (weighted * unit).group_mean(WHOLE_ROW))


class RmsNormGrads(RmsNormGrad):
    """The same, and returns the weight's gradient too."""

    outputs = ("column_sum",)

    def apply(self, x: Any) -> Any:
        return super().apply(x), x * (self.input * _factor(self.input, WHOLE_ROW, self.eps))


class HeadNorms(Epilogue):
    """RMSNorm of each head of the queries, which come first, and of the keys. Values pass."""

    of_query: torch.Tensor
    of_key: torch.Tensor
    eps: float
    offset: float
    queries_end: float  # a column
    keys_end: float
    size: int
    repeating = ("of_query", "of_key")

    def apply(self, x: Any) -> Any:
        weight = self.of_query.where(self.queries_end > COLUMN, self.of_key)
        normed = x * _factor(x, self.size, self.eps) * (self.offset + weight)
        return normed.where(self.keys_end > COLUMN, x)
