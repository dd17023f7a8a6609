"""A softmax over each row of the product, for the fused classifier.

The target's column is always kept apart from the others. A small loss is then the logarithm of a
small ratio, and not the difference of two large numbers.
"""

from typing import Any, ClassVar

import torch

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.taps import Keep
from hopper_gemm.plan.program import COLUMN, ROW_ARGMAX, Value

_LOWEST = -1e4  # stands for a logarithm of -inf, which is then multiplied by zero


class SoftCap(Epilogue):
    """`cap * tanh(x / cap)`."""

    cap: float

    def apply(self, x: Any) -> Any:
        return self.cap * (x * (1 / self.cap)).tanh()


class RowArgmax(Keep):
    """Returns the column of each row's maximum too. It needs a `RowMax` beside it."""

    outputs = _kinds = (ROW_ARGMAX,)


class WeightedRowSum(Epilogue):
    """Returns each row's sum of `x * weights` too."""

    weights: torch.Tensor
    outputs = ("row_sum",)

    def apply(self, x: Any) -> Any:
        return x, x * self.weights


class Exponential(Epilogue):
    """`exp(x - shift)`, or zero in the target's column; and each row's sum of that.

    A row's maximum is not known yet, but any shift will do while nothing overflows.
    """

    shift: torch.Tensor
    target: torch.Tensor
    outputs: ClassVar[tuple[str, ...]] = ("row_sum",)

    def apply(self, x: Any) -> Any:
        power = _at_target(self.target, 0.0, (x - self.shift).exp())
        return power, power


class CappedExponential(Exponential):
    """`Exponential`, times the soft cap's derivative, as every gradient will be."""

    tightness: float

    def apply(self, x: Any) -> Any:
        power, _ = super().apply(x)
        return power * cap_derivative(x, self.tightness), power


class ExponentialWithMoment(Exponential):
    """`Exponential`, and each row's sum of power times logarithm, which gives the entropy."""

    outputs = ("row_sum", "row_sum")

    def apply(self, x: Any) -> Any:
        power, _ = super().apply(x)
        return power, power, power * (x - self.shift).clamp(min=_LOWEST)


class SoftmaxGrad(Epilogue):
    """The logits' gradient, from those of the target's logit and of `others`, their logsumexp."""

    target: torch.Tensor
    others: torch.Tensor
    of_target: torch.Tensor
    of_others: torch.Tensor

    def apply(self, x: Any) -> Any:
        return _at_target(self.target, self.of_target, (x - self.others).exp() * self.of_others)


class FullSoftmaxGrad(SoftmaxGrad):
    """Adds the terms of the entropy, of label smoothing and of the soft cap.

    The entropy of the others has `-q (log q + entropy)` for its derivative. The caller has moved
    the constant part of that into `of_others`.
    """

    of_entropy: torch.Tensor
    of_total: torch.Tensor
    weights: torch.Tensor
    tightness: float

    def apply(self, x: Any) -> Any:
        log_share = (x - self.others).clamp(min=_LOWEST)
        of_other = log_share.exp() * (self.of_others - self.of_entropy * log_share)
        grad = _at_target(self.target, self.of_target, of_other) + self.of_total * self.weights
        return grad * cap_derivative(x, self.tightness)


class AddOuter(Epilogue):
    """Adds a matrix of rank one, which is all that label smoothing does to a gradient."""

    rows: torch.Tensor
    cols: torch.Tensor

    def apply(self, x: Any) -> Any:
        return x + self.rows * self.cols


def cap_derivative(logit: Any, tightness: Any) -> Any:
    """The soft cap's derivative at a capped logit. `tightness` is 1 / its limit, or 0 for none."""
    tanh = logit.clamp(min=-1e30) * tightness
    return 1 - tanh * tanh


def _at_target(target: Any, chosen: Any, other: Any) -> Value:
    return Value.of(chosen).where(target == COLUMN, other)
