"""A vocabulary that is spread over a process group, in the order of its ranks.

Each process measures its own classes. Only a few numbers for each token, and the input's gradient,
pass between them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from hopper_gemm.ops.classifier.head import Measured, join_fields
from hopper_gemm.ops.classifier.objective import Classes, Statistics

Tensor = torch.Tensor


class Shards:
    """Their sizes stay on the device, so that they may differ and nothing is read back."""

    def __init__(self, group: Any, own_classes: int, device: torch.device) -> None:
        self._group, self._rank = group, distributed.get_rank(group)
        self._sizes = torch.cat(self._gathered(torch.full((1,), own_classes, device=device)))
        self._firsts = self._sizes.cumsum(0) - self._sizes

    def own(self, target: Tensor) -> Tensor:
        return target - self._firsts[self._rank]

    def classes(self, own: Classes) -> Classes:
        vocab = self._sizes.sum().double()  # dividing by an integer would give the default dtype
        if own.of_target is None:
            return Classes(vocab, None, vocab)
        assert isinstance(own.total_weight, Tensor)
        weights = torch.cat([own.of_target, own.total_weight[None]])
        distributed.all_reduce(weights, group=self._group)
        return Classes(vocab, weights[:-1], weights[-1])

    def merged(self, own: Measured) -> tuple[Statistics, Tensor | None]:
        vectors = [*own.statistics, own.largest, own.argmax]
        gathered = self._gathered(torch.stack([x.detach() for x in vectors if x is not None]))
        parts = [own] * len(gathered)  # the loss is the same everywhere, so `own` has the gradient
        for rank, rows in enumerate(map(iter, gathered)):
            if rank != self._rank:
                theirs: list[Any] = [None if x is None else next(rows) for x in vectors]
                parts[rank] = Measured(
                    Statistics(*theirs[:4]), own.columns, own.shifts, *theirs[4:]
                )
        return merge(parts, self._firsts)

    def _gathered(self, own: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(own) for _ in range(distributed.get_world_size(self._group))]
        distributed.all_gather(tensors, own, group=self._group)
        return tensors


def shared_input(x: Tensor, group: Any) -> Tensor:
    """The input that every process has. Its gradient is the sum of theirs."""
    shared: Tensor = _SumGradient.apply(x, group)
    return shared


def merge(parts: Sequence[Measured], firsts: Tensor) -> tuple[Statistics, Tensor | None]:
    """The whole vocabulary's statistics and any argmax, from shards that start at `firsts`."""
    records = [(*part.statistics, part.largest, part.argmax) for part in parts]
    target, others, total, entropy, largest, argmax = join_fields(records, torch.stack)
    whole = others.logsumexp(0)
    if entropy is not None:
        log_shares = others - whole
        entropy = (log_shares.exp() * (entropy - log_shares)).sum(0)
    if argmax is not None:
        argmax = (argmax.long() + firsts[:, None]).gather(0, largest.argmax(0, keepdim=True))[0]
    total = None if total is None else total.sum(0)
    return Statistics(target.amax(0), whole, total, entropy), argmax


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.contiguous()
        distributed.all_reduce(total, group=ctx.group)
        return total, None
