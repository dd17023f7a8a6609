"""A reduced loss that takes its tokens a chunk at a time, and gives their gradients as it goes."""

from typing import Protocol

import torch

from hopper_gemm.ops.classifier.head import join_fields
from hopper_gemm.ops.classifier.objective import Classes, Objective, Settings, Statistics
from hopper_gemm.plan.classifier.softmax import PlainLossSpec
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.call import addresses, launch_on

Tensor = torch.Tensor


class RunningLoss(Protocol):
    def add(self, statistics: Statistics, chunk: slice) -> Statistics:
        """Takes the next chunk in, and returns the whole loss's gradient for its statistics."""

    def result(self) -> Tensor:
        """The loss, once every chunk has been added."""


def running_loss(
    target: Tensor,
    vocab: int,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    settings: Settings,
) -> RunningLoss:
    has_weights = class_weight is not None or token_weight is not None
    is_plain = not (has_weights or settings.label_smoothing or settings.z_loss)
    if is_plain and (target.is_cuda or rehearsal.covers(target)):
        return PlainLoss(target, vocab, settings)
    classes = Classes.of(target, vocab, class_weight)
    return GeneralLoss(Objective(target, classes, token_weight, settings))


class GeneralLoss:
    """Any objective, in PyTorch."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._chunks: list[Statistics] = []

    def add(self, statistics: Statistics, chunk: slice) -> Statistics:
        self._chunks.append(statistics)
        return self._objective.slopes(statistics, chunk)

    def result(self) -> Tensor:
        return self._objective.loss(Statistics(*join_fields(self._chunks, torch.cat)))


class PlainLoss:
    """The objective without weights or further terms, in one launch for each chunk."""

    def __init__(self, target: Tensor, vocab: int, settings: Settings) -> None:
        self._target = target
        self._settings = vocab, settings.ignore_index, int(settings.reduction == "mean")
        self._carried, self._loss = (target.new_empty(x, dtype=torch.float32) for x in (2, ()))

    def add(self, statistics: Statistics, chunk: slice) -> Statistics:
        slopes = torch.empty_like(statistics.target), torch.empty_like(statistics.others)
        sizes = self._target.shape[0], chunk.start, chunk.stop
        tensors = addresses(self._target, *statistics[:2], *slopes, self._carried, self._loss)
        launch_on(self._target.get_device(), PlainLossSpec(), *sizes, *self._settings, *tensors)
        return Statistics(*slopes)

    def result(self) -> Tensor:
        return self._loss
