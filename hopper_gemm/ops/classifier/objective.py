"""From each token's statistics to its loss, in plain PyTorch."""

import functools
from typing import NamedTuple

import torch
from torch.nn import functional

Tensor = torch.Tensor

_LARGEST_ODDS = 1e4  # stands for +inf where it is then multiplied by zero


class Statistics(NamedTuple):
    """Of each token's logits; or, in a backward pass, the gradients of these."""

    target: Tensor  # its logit, or -inf where there is none
    others: Tensor  # the logsumexp of all other logits
    total: Tensor | None = None  # the sum of all logits, each times its class's weight
    entropy: Tensor | None = None  # of the softmax of the others

    @property
    def odds(self) -> Tensor:
        """Against the target, as a logarithm."""
        return self.others - self.target

    def logsumexp(self) -> Tensor:
        return torch.logaddexp(self.others, self.target)

    def whole_entropy(self) -> Tensor:
        assert self.entropy is not None
        odds = self.odds.clamp(max=_LARGEST_ODDS)
        of_others = odds.sigmoid() * (self.entropy + functional.softplus(-odds))
        return of_others + (-odds).sigmoid() * functional.softplus(odds)


class Classes(NamedTuple):
    """Tensors, where the vocabulary is spread over processes."""

    vocab: Tensor | int
    of_target: Tensor | None  # the weight of each token's class
    total_weight: Tensor | int

    @staticmethod
    def of(target: Tensor, vocab: int, weight: Tensor | None) -> "Classes":
        """A target that is not among them has no weight."""
        if weight is None:
            return Classes(vocab, None, vocab)
        nearest = target.clamp(0, vocab - 1)
        return Classes(vocab, weight[nearest].where(nearest == target, 0), weight.sum())


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float = 0.0


class Objective:
    def __init__(
        self, target: Tensor, classes: Classes, token_weight: Tensor | None, settings: Settings
    ) -> None:
        self._classes, self._settings = classes, settings
        self._has_no_target = self._is_left_out = target == settings.ignore_index
        # 1; or NaN for a target out of range, which spreads to the loss and the gradients.
        is_valid = (target >= 0) & (target < classes.vocab)
        self._validity = is_valid.float().div_(is_valid).masked_fill_(self._has_no_target, 0)
        self._of_token = self._weights = self._validity
        if token_weight is not None:
            self._is_left_out = self._is_left_out | (token_weight == 0)
            weighted = self._validity * token_weight
            self._of_token = self._weights = weighted.masked_fill_(self._is_left_out, 0)
        if classes.of_target is not None:
            self._weights = self._of_token * classes.of_target
        self._divisor = self._weights.sum() if settings.reduction == "mean" else None

    def log_probabilities(self, statistics: Statistics) -> Tensor:
        log_probabilities = -functional.softplus(statistics.odds) * self._validity
        return log_probabilities.masked_fill_(self._has_no_target, 0)

    def loss(self, statistics: Statistics) -> Tensor:
        reduction, _, smoothing, z_loss = self._settings
        losses = functional.softplus(statistics.odds)
        if smoothing:
            losses = losses * (1 - smoothing)
        if z_loss:
            losses = losses + z_loss * statistics.logsumexp().square()
        losses = losses * self._weights
        if statistics.total is not None:
            spread = self._classes.total_weight * statistics.logsumexp() - statistics.total
            losses = losses + spread * (self._of_token * (smoothing / self._classes.vocab))
        losses.masked_fill_(self._is_left_out, 0)
        if reduction == "none":
            return losses
        return losses.sum() if self._divisor is None else losses.sum() / self._divisor

    def slopes(self, statistics: Statistics, tokens: slice) -> Statistics:
        """The gradient of the reduced loss, for some tokens, before the others are known."""
        _, _, smoothing, z_loss = self._settings
        weights, odds = self._upstream[tokens], statistics.odds
        if self._classes.of_target is not None:
            weights = weights * self._classes.of_target[tokens]
        missed = odds.sigmoid()
        of_odds = missed * (weights * (1 - smoothing) if smoothing else weights)
        if not (smoothing or z_loss):
            return Statistics(-of_odds, of_odds)
        of_total = self._upstream[tokens] * (-smoothing / self._classes.vocab)
        of_logsumexp = 2 * z_loss * weights * statistics.logsumexp()
        of_logsumexp -= of_total * self._classes.total_weight
        return Statistics(
            of_logsumexp * (-odds).sigmoid() - of_odds,
            of_logsumexp * missed + of_odds,
            of_total if smoothing else None,
        )

    @functools.cached_property
    def _upstream(self) -> Tensor:
        if self._divisor is None:
            return self._of_token
        return (self._of_token / self._divisor).masked_fill_(self._is_left_out, 0)
