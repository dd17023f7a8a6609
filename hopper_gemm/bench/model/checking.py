"""The check that a contender's loss and gradients must pass before it is timed."""

import math
from typing import Any, NamedTuple

import torch

from hopper_gemm.bench.model.building import checkpoint_layers, twin
from hopper_gemm.bench.model.contenders import Step
from hopper_gemm.bench.workloads import WrongResultError

Tensor = torch.Tensor

LOSS_ERROR = 0.01  # a loss that is rounded to bf16 is off by up to 0.4%
# A gradient may be off by this many times the stock model's error, and then by a share of its norm.
_STOCK_ERRORS = 3
_SHARE, _FLOAT8_SHARE = 0.01, 0.3
_NEGLIGIBLE = 1e-5  # of the norm of all gradients. That of a key's bias is nothing but rounding.


class Errors(NamedTuple):
    """Relative to the fp32 model's values."""

    loss: float
    gradients: float  # in the norm of them all


class Reference:
    """The loss and gradients of the model in fp32, and how far the stock model is from them."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self._tokens = tokens
        self.loss, self._gradients = _in_fp32(model, tokens)
        self._norms = {name: float(x.norm()) for name, x in self._gradients.items()}
        stock = twin(model)
        self._stock_distances = self._distances(Step(stock, stock).loss_and_gradients(tokens)[1])

    def check(self, step: Step, is_float8: bool = False) -> Errors:
        """Runs a step. Raises WrongResultError if its loss or any one gradient is off."""
        loss, gradients = step.loss_and_gradients(self._tokens)
        loss_error = check_loss(loss, self.loss)
        distances, norm = self._distances(gradients), math.hypot(*self._norms.values())
        for name, distance in distances.items():
            own_norm, stock = self._norms[name], self._stock_distances[name]
            slack = (_FLOAT8_SHARE if is_float8 else _SHARE) * own_norm + _NEGLIGIBLE * norm
            if not distance <= _STOCK_ERRORS * stock + slack:
                raise WrongResultError(
                    f"the gradient of {name}, of norm {own_norm:.2g}, is off by {distance:.2g}; "
                    f"the stock model's is off by {stock:.2g}"
                )
        return Errors(loss_error, math.hypot(*distances.values()) / norm)

    def _distances(self, gradients: dict[str, Tensor]) -> dict[str, float]:
        """A gradient that is missing counts as zeros."""
        return {
            name: float((exact - gradients.get(name, 0)).norm())
            for name, exact in self._gradients.items()
        }


def check_loss(loss: Tensor, exact: Tensor) -> float:
    """Returns its relative error."""
    error = abs(float(loss) / float(exact) - 1)
    if not error <= LOSS_ERROR:
        raise WrongResultError(f"the loss is {float(loss):.4f}, and in fp32 {float(exact):.4f}")
    return error


def _in_fp32(model: Any, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """A sequence and a layer at a time, since attention in fp32 may keep all of its scores."""
    exact = twin(model, torch.float32)
    if exact.supports_gradient_checkpointing:
        checkpoint_layers(exact)
    shares = []
    for sequence in tokens.split(1):
        share = exact(input_ids=sequence, labels=sequence, use_cache=False).loss / len(tokens)
        share.backward()
        shares.append(share.detach())
    gradients = {name: x.grad for name, x in exact.named_parameters() if x.grad is not None}
    return torch.stack(shares).sum(), gradients
