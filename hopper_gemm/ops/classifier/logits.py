"""`linear_cross_entropy` for a layer that must be called, in plain PyTorch from its logits on."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.ops.classifier.arguments import (
    check_shaping,
    checked_settings,
    flat_target,
    flat_weights,
)
from hopper_gemm.ops.classifier.head import Measured, Wanted
from hopper_gemm.ops.classifier.linear_cross_entropy import results_of
from hopper_gemm.ops.classifier.objective import Statistics
from hopper_gemm.ops.classifier.shards import Shards, shared_input

Tensor = torch.Tensor


def layer_cross_entropy(
    layer: Callable[[Tensor], Tensor],
    input: Tensor,
    target: Tensor,
    classes: tuple[int, ...],
    weight: Tensor | None,
    *,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    softcap: float | None,
    temperature: float,
    z_loss: float,
    workspace_bytes: int | None,
    options: object = None,
    token_weight: Tensor | None = None,
    return_log_probs: bool = False,
    return_entropy: bool = False,
    return_argmax: bool = False,
    group: Any = None,
) -> Any:
    """The loss of `layer(input)`. `classes` is their number, then any positions' sizes."""
    ignore_index = -100 if ignore_index is None else ignore_index
    settings = checked_settings(reduction, ignore_index, label_smoothing, z_loss)
    check_shaping(softcap, temperature, workspace_bytes)
    check_tensor("input", input)
    shape = (*input.shape[:-1], *classes[1:])
    target = flat_target(target, shape, input.device)
    token_weight = flat_weights("token_weight", token_weight, shape, input.device)

    # The layer knows best: its weight may have been tied to one of another size.
    shared = input if group is None else shared_input(input, group)
    logits = layer(shared).unflatten(-1, (-1, math.prod(classes[1:]))).mT
    vocab = logits.shape[-1]
    weight = flat_weights("weight", weight, (vocab,), input.device)
    logits = logits.reshape(-1, vocab).to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    if temperature != 1:
        logits = logits / temperature

    shards = None if group is None else Shards(group, vocab, input.device)
    want = Wanted(settings.label_smoothing > 0, return_entropy, return_argmax)
    measured = _measure(logits, shards.own(target) if shards else target, weight, want)
    objective = target, weight, token_weight, settings
    return results_of(measured, shards, vocab, shape, *objective, return_log_probs, return_entropy)


def _measure(logits: Tensor, target: Tensor, weight: Tensor | None, want: Wanted) -> Measured:
    nearest = target.clamp(0, logits.shape[1] - 1)
    places = torch.arange(logits.shape[0], device=logits.device), nearest
    own, is_here = logits[places], nearest == target
    rest = logits.index_put(places, own.masked_fill(is_here, torch.finfo(logits.dtype).min))
    others = rest.logsumexp(1, keepdim=True)
    total = entropy = largest = argmax = None
    if want.total:
        total = (logits if weight is None else logits * weight).sum(1)
    if want.entropy:
        entropy = ((rest - others).exp() * (others - logits)).sum(1)
    if want.argmax:
        largest, column = logits.detach().max(1)
        argmax = column.float()
    statistics = Statistics(own.masked_fill(~is_here, -math.inf), others[:, 0], total, entropy)
    return Measured(statistics, target.float(), torch.zeros_like(own), largest, argmax)
