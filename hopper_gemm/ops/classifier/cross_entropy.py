"""`cross_entropy` and `fused_classifier`: losses on logits that exist."""

from typing import Any

import torch

from hopper_gemm.gemm.checks import check_values, is_expanded
from hopper_gemm.ops.classifier import rows
from hopper_gemm.ops.classifier.arguments import (
    as_integer,
    check_vocab,
    checked_settings,
    flat_target,
    flat_weights,
)
from hopper_gemm.ops.classifier.objective import Classes, Objective, Statistics
from hopper_gemm.ops.pytorch.checkpointing import has_saved_tensor_hooks
from hopper_gemm.ops.pytorch.dispatch import (
    custom_op,
    is_plain,
    operator,
    refuse_second_derivatives,
    rehearsable,
)
from hopper_gemm.torch_private import legacy_reduction

Tensor = torch.Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    inplace: bool = False,
) -> Tensor:
    """`F.cross_entropy` for class indices. The loss is fp32, and NaN for a target out of range.

    With `inplace`, backward may write the gradient over `logits`, and then allocates none.
    """
    check_values("logits", logits)
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    settings = checked_settings(reduction, ignore_index, label_smoothing)
    if logits.dim() == 0:
        raise RuntimeError("logits has no dimensions. Pass (C), (N, C) or (N, C, ...).")
    logits = logits.movedim(1, -1) if logits.dim() > 2 else logits
    *shape, vocab = logits.shape
    check_vocab("logits", vocab)
    if not shape and getattr(target, "shape", None) == (1,):  # PyTorch takes this too
        target = target[0]
    target = flat_target(target, shape, logits.device)
    weight = flat_weights("weight", weight, (vocab,), logits.device)
    classes = Classes.of(target, vocab, weight)

    has_total = settings.label_smoothing > 0
    summary = _summarize(logits.reshape(-1, vocab), target, weight, has_total, bool(inplace))
    statistics = _statistics(summary, has_total)
    loss = Objective(target, classes, None, settings).loss(statistics)
    return loss.view(shape) if reduction == "none" else loss


def fused_classifier(
    logits: Tensor,
    target: Tensor,
    dlosses: Tensor | None = None,
    *,
    vocab_size: int | None = None,
    probs: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Softmax, loss and gradient in one pass: returns fp32 losses, and `logits` become dlogits.

    Args:
        logits: (..., columns). It is outside autograd: the caller passes the gradient on.
        target: (...), class indices. One out of range makes its row NaN.
        dlosses: (...), the gradient of each loss. By default it is 1 / rows.
        vocab_size: the real number of classes. Columns past it are not read, and become zeros.
        probs: a tensor like `logits`, which gets the probabilities.
        ignore_index: a target whose row has no loss and no gradient.
    """
    _check_writable("logits", logits)
    *shape, columns = logits.shape
    ignore_index = as_integer("ignore_index", ignore_index)
    vocab = columns if vocab_size is None else as_integer("vocab_size", vocab_size)
    if vocab_size is not None and not 0 < vocab <= columns:
        raise ValueError(f"vocab_size is {vocab}. Use 1 to {columns}, logits' columns.")
    check_vocab("logits", vocab)
    target = flat_target(target, shape, logits.device)
    dlosses = flat_weights("dlosses", dlosses, shape, logits.device)
    if probs is not None:
        _check_probs(probs, logits)
    if is_plain(logits, target, dlosses, probs):
        return _classify(logits, target, dlosses, probs, vocab, ignore_index).view(shape)
    # PyTorch resolves an operator's negated inputs, but not those that it writes to.
    own_logits, own_probs = logits.resolve_neg(), None if probs is None else probs.resolve_neg()
    losses: Tensor = _classify_operator(own_logits, target, dlosses, own_probs, vocab, ignore_index)
    for given, own in ((logits, own_logits), (probs, own_probs)):
        if given is not None and own is not None and own is not given:
            given.copy_(own)
    return losses.view(shape)


def _statistics(summary: Tensor, has_total: bool) -> Statistics:
    """Of the logits less their maximum, which changes no loss, and keeps huge logits exact."""
    maximum, powers, total, target = summary.unbind(1)
    maximum = maximum.detach()
    largest = torch.maximum(maximum, target.detach())
    others = maximum - largest + powers.log()
    return Statistics(target - largest, others, total if has_total else None)


def _check_writable(name: str, tensor: Tensor) -> None:
    check_values(name, tensor)
    if tensor.dim() == 0:
        raise RuntimeError(f"{name} has no dimensions. Pass (..., columns).")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires grad, and would be overwritten. Pass {name}.detach(), or use "
            "cross_entropy."
        )
    if is_expanded(tensor):
        raise RuntimeError(f"{name} is expanded, so its elements share memory. Pass a clone.")


def _check_probs(probs: Tensor, logits: Tensor) -> None:
    _check_writable("probs", probs)
    if (probs.shape, probs.dtype, probs.device) != (logits.shape, logits.dtype, logits.device):
        raise RuntimeError(
            f"probs is {tuple(probs.shape)}, {probs.dtype}, on {probs.device}. Pass "
            "torch.empty_like(logits)."
        )
    if is_plain(probs, logits) and logits.numel() and probs.data_ptr() == logits.data_ptr() != 0:
        raise RuntimeError("probs is logits, which gets the gradient. Pass another tensor.")


def _classify(
    logits: Tensor,
    target: Tensor,
    dlosses: Tensor | None,
    probs: Tensor | None,
    vocab: int,
    ignore_index: int,
) -> Tensor:
    outputs = [logits] if probs is None else [logits, probs]
    flat = [x.reshape(-1, x.shape[-1]) for x in outputs]
    losses = rows.classify(flat[0], target, dlosses, [*flat, None][1], vocab, ignore_index)
    for output, matrix in zip(outputs, flat, strict=True):
        if matrix.data_ptr() != output.data_ptr():  # `reshape` had to copy
            output.copy_(matrix.view(output.shape))
    torch.autograd.graph.increment_version(outputs)
    return losses


# Not our own `custom_op`: its short way would skip what PyTorch does for mutated arguments.
_classify_operator = torch.library.custom_op(
    "hopper_gemm::fused_classifier", _classify, mutates_args=("logits", "probs")
)
rehearsable(_classify_operator, _classify)


@_classify_operator.register_fake
def _(logits: Tensor, target: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(target.shape, dtype=torch.float32)


def _forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, has_total: bool, inplace: bool
) -> Tensor:
    return rows.summarize(logits, target, weight, has_total)


def _fake(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((logits.shape[0], 4), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.has_total, inplace = inputs
    # Under hooks, as in checkpointing, autograd would not notice that another node needs them.
    ctx.inplace = inplace and not has_saved_tensor_hooks()
    ctx.save_for_backward(*tensors, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("cross_entropy")
    logits, target, weight, summary = ctx.saved_tensors
    arguments = logits.detach(), target, weight, ctx.has_total, summary, grad
    if not is_plain(logits, target, weight, grad):  # a compiler decides what memory to reuse
        return _gradient_operator(*arguments), None, None, None, None
    if ctx.inplace:
        torch.autograd.graph.increment_version(logits)
    return rows.differentiate(*arguments, ctx.inplace), None, None, None, None


@custom_op("softmax_gradient")
def _gradient_operator(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    has_total: bool,
    summary: Tensor,
    of_summary: Tensor,
) -> Tensor:
    return rows.differentiate(logits, target, weight, has_total, summary, of_summary)


@_gradient_operator.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


_summarize = operator("softmax_summary", _forward, _fake, _save, _backward, tensors=3)
