"""Rehearsal: running ops on meta tensors, to learn which kernels they would launch on a card.

An op takes its GPU path if `x.is_cuda or rehearsal.covers(x)`. A meta tensor's device is -1, for
which `streams.run_on` gives the rehearsal in the place of a stream. Calls are then checked and
planned as always, but nothing is compiled, remembered or launched. Their results are meta tensors.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hopper_gemm.plan.card import Card
from hopper_gemm.runtime.compiler import Kernel

_STORAGE_SPACING = 1 << 48  # in bytes: more than any tensor takes


class Rehearsal:
    """The kernels that have been asked for so far. It stands in for a stream and its context."""

    def __init__(self, card: Card) -> None:
        self.card, self.context = card, self
        self.kernels: list[Kernel] = []  # one for each launch, in order
        self.calls: list[Any] | None = None  # a list, to be given each `RehearsedCall` too
        self.settings: Any = None  # to plan by, in the place of the process's own


class _Thread(threading.local):
    rehearsal: Rehearsal | None = None


_thread = _Thread()


@contextlib.contextmanager
def rehearsing(card: Card) -> Iterator[list[Kernel]]:
    """Gives a list, to which this thread's ops on meta tensors add the kernels that they need.

    That includes backward passes, since autograd runs those of meta tensors in the calling thread.
    """
    outer = _thread.rehearsal
    _thread.rehearsal = Rehearsal(card)
    try:
        yield _thread.rehearsal.kernels
    finally:
        _thread.rehearsal = outer


def is_active() -> bool:
    return _thread.rehearsal is not None


def current() -> Rehearsal:
    assert _thread.rehearsal is not None
    return _thread.rehearsal


def covers(tensor: torch.Tensor) -> bool:
    """Whether the tensor stands for one on a GPU, in a rehearsal."""
    return tensor.is_meta and not torch.compiler.is_dynamo_compiling() and is_active()


def made_up_addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Of those that are not None. They overlap only where the tensors do."""
    bases: dict[torch.UntypedStorage, int] = {}
    return [
        bases.setdefault(x.untyped_storage(), len(bases) * _STORAGE_SPACING) + x.data_ptr()
        for x in tensors
        if x is not None
    ]
