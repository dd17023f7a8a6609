"""The ways to run a model's training step. Each gets a twin of the stock model to change."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import hopper_gemm as hg
from hopper_gemm.bench.model import liger

Tensor = torch.Tensor

EAGER, COMPILED, LIGER = "eager", "torch.compile", "Liger"
OURS, OURS_COMPILED = "ours", "ours, compiled"
# By their words on the command line.
NAMES = {
    "eager": EAGER,
    "compile": COMPILED,
    "liger": LIGER,
    "ours": OURS,
    "ours-compile": OURS_COMPILED,
}


@dataclass(frozen=True)
class Step:
    """Forward and backward, with a causal model's own loss. There is no optimizer."""

    model: Any
    forward: Callable[..., Any]
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __call__(self, tokens: Tensor) -> Tensor:
        """The loss. The gradients are dropped, so that they are not in the next contender's way."""
        return self.loss_and_gradients(tokens)[0]

    def loss_and_gradients(self, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        try:
            with self.context():
                loss = self.forward(input_ids=tokens, labels=tokens, use_cache=False).loss
                loss.backward()
            parameters = self.model.named_parameters()
            return loss.detach(), {name: x.grad for name, x in parameters if x.grad is not None}
        finally:
            self.model.zero_grad()


def default_names() -> list[str]:
    return [EAGER, COMPILED, *([LIGER] if liger.is_installed() else []), OURS]


def step_of(name: str, model: Any, float8: str = "") -> Step:
    """Makes `model` into the contender of that name."""
    if name == LIGER:
        return Step(model, model, liger.apply(model))
    if name in (OURS, OURS_COMPILED):
        convert(model, float8)
    if name in (COMPILED, OURS_COMPILED):
        return Step(model, torch.compile(model, dynamic=False), _without_causal_mask)
    return Step(model, model)


def convert(model: Any, float8: str = "", weights: str = "", group_size: int | None = None) -> Any:
    """The one line that a user adds."""
    if weights:
        return hg.nn.convert(model, weights=weights, group_size=group_size)
    return hg.nn.convert(model, float8=float8 or False, fuse_loss=True)


@contextlib.contextmanager
def _without_causal_mask() -> Iterator[None]:
    """Gives compiled code the attention kernel that eager code has.

    While it is traced, `transformers` cannot see that no token is padding. So it makes a mask,
    which rules the fast kernels out. Our batches have no padding.
    """
    from transformers.masking_utils import AttentionMaskInterface

    stock = AttentionMaskInterface()["sdpa"]
    AttentionMaskInterface.register("sdpa", _mask_of_a_window)
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", stock)


def _mask_of_a_window(*, kv_length: int, local_size: int | None = None, **others: Any) -> Any:
    """No mask, unless a sliding window needs one. Eager code decides in the same way."""
    from transformers.masking_utils import sdpa_mask

    if local_size is None or kv_length < local_size:
        return None
    return sdpa_mask(kv_length=kv_length, local_size=local_size, **others)
