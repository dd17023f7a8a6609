"""The softmax kernel's three passes over a matrix of logits, each with its CPU reference.

A row's *summary* is four floats: the maximum of the logits other than the target's, the sum of
their exponentials below that maximum, the weighted total of all logits, each less the row's
largest, and the target's logit.
"""

import torch
from torch.nn import functional

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.plan.classifier.softmax import (
    SMALLEST_SUM,
    VECTOR_BYTES,
    RowPartition,
    SoftmaxSpec,
)
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.call import addresses, launch_on
from hopper_gemm.torch_private import copy_each

Tensor = torch.Tensor


def summarize(logits: Tensor, target: Tensor, weights: Tensor | None, has_total: bool) -> Tensor:
    if not (logits.is_cuda or rehearsal.covers(logits)):
        return _summary(logits, target, weights, has_total)
    summary = logits.new_empty((len(logits), 4), dtype=torch.float32)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    _launch([logits], target, weights, has_total, summary)
    return summary


def differentiate(
    logits: Tensor,
    target: Tensor,
    weights: Tensor | None,
    has_total: bool,
    summary: Tensor,
    of_summary: Tensor,
    in_place: bool = False,
) -> Tensor:
    """The logits' gradient, from their summary's. It is contiguous, unless it took their place."""
    grad = logits if in_place and has_own_rows(logits) else logits.new_empty(logits.shape)
    if not (logits.is_cuda or rehearsal.covers(logits)):
        return grad.copy_(_gradient(logits, target, weights, has_total, summary, of_summary))
    if not _are_alike(logits, grad):
        logits = grad.copy_(logits)
    _launch([logits, grad], target, weights, has_total, summary, of_summary.contiguous())
    return grad


def classify(
    logits: Tensor,
    target: Tensor,
    upstream: Tensor | None,
    probabilities: Tensor | None,
    vocab: int,
    ignore_index: int,
) -> Tensor:
    """Returns the losses, and writes their gradient over `logits`."""
    outputs = [logits] if probabilities is None else [logits, probabilities]
    if not (logits.is_cuda or rehearsal.covers(logits)):
        losses, *results = _classified(logits[:, :vocab], target, upstream, ignore_index)
        for output, result in zip(outputs, results, strict=False):
            output.copy_(functional.pad(result, (0, logits.shape[1] - vocab)))
        return losses
    written = outputs
    if not _are_alike(*outputs):
        written = [x.clone(memory_format=torch.contiguous_format) for x in outputs]
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _launch([written[0], *written], target, None, False, losses, upstream, vocab, ignore_index)
    if written is not outputs:
        copy_each(outputs, written)
    return losses


def has_own_rows(matrix: Tensor) -> bool:
    """Whether each is contiguous, and shares no memory with another."""
    (rows, cols), (pitch, step) = matrix.shape, matrix.stride()
    return (step == 1 or cols == 1) and (pitch >= cols or rows == 1)


def _are_alike(*matrices: Tensor) -> bool:
    """Whether the kernel can cut a row of each into the same vectors."""
    starts = {
        (x.data_ptr() % VECTOR_BYTES, x.stride(0) * x.element_size() % VECTOR_BYTES)
        for x in matrices
    }
    return len(starts) == 1 and all(map(has_own_rows, matrices))


def _launch(
    matrices: list[Tensor],
    target: Tensor,
    weights: Tensor | None,
    has_total: bool,
    results: Tensor,
    upstream: Tensor | None = None,
    vocab: int = 0,
    ignore_index: int = 0,
) -> None:
    """`matrices` are the logits, any gradient and any probabilities. Only a loss has a `vocab`."""
    logits = matrices[0]
    (rows, padded), dtype = logits.shape, DTYPE_NAMES[logits.dtype]
    partition = RowPartition.of(vocab or padded, dtype)
    summarizes = len(matrices) == 1 or vocab > 0
    spec = SoftmaxSpec(
        dtype,
        summarizes,
        differentiates=len(matrices) > 1,
        is_clustered=summarizes and partition.ctas > 1,
        has_total=has_total,
        has_weights=has_total and weights is not None,
        writes_probabilities=len(matrices) > 2,
    )
    if rows:
        places = [*((x.data_ptr(), x.stride(0)) for x in matrices), (0, 0), (0, 0)][:3]
        vectors = addresses(target, weights, results, upstream)
        arguments = (rows, vocab or padded, padded, *places, *vectors, 1 / rows, ignore_index)
        launch_on(logits.get_device(), spec, *arguments, partition)


def _is_target(logits: Tensor, target: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == target[:, None]


def _summary(logits: Tensor, target: Tensor, weights: Tensor | None, has_total: bool) -> Tensor:
    logits, is_target = logits.float(), _is_target(logits, target)
    others = logits.masked_fill(is_target, -torch.inf)
    maximum = others.amax(1).clamp(min=torch.finfo(torch.float32).min)
    powers = (others - maximum[:, None]).exp().sum(1).clamp(min=SMALLEST_SUM)
    own = logits.masked_fill(~is_target, -torch.inf).amax(1)
    below = logits - torch.maximum(maximum, own)[:, None]
    total = (below if weights is None else below * weights).sum(1)
    return torch.stack([maximum, powers, total if has_total else torch.zeros_like(total), own], 1)


def _gradient(
    logits: Tensor,
    target: Tensor,
    weights: Tensor | None,
    has_total: bool,
    summary: Tensor,
    of_summary: Tensor,
) -> Tensor:
    _, of_sum, of_total, of_target = of_summary.split(1, dim=1)
    of_others = of_sum * (logits.float() - summary[:, :1]).exp()
    grad = torch.where(_is_target(logits, target), of_target, of_others)
    return grad + of_total * (1 if weights is None else weights) if has_total else grad


def _classified(
    logits: Tensor, target: Tensor, upstream: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    is_target, counts = _is_target(logits, target), target != ignore_index
    validity = torch.where(is_target.any(1), 1.0, torch.nan).double().where(counts, 0)
    logarithms = logits.double().log_softmax(1)  # fp32 would lose a small loss
    losses = (-logarithms.where(is_target, 0).sum(1) * validity).where(counts, 0)
    upstream = validity / max(1, len(logits)) if upstream is None else validity * upstream
    probabilities = logarithms.exp()
    return losses.float(), upstream[:, None] * (probabilities - is_target.double()), probabilities
