"""`linear_cross_entropy`."""

import math
from typing import Any

import torch
from torch.nn import functional

from hopper_gemm.gemm.checks import check_like, check_values
from hopper_gemm.ops.classifier import statistics
from hopper_gemm.ops.classifier.ahead import loss_ahead
from hopper_gemm.ops.classifier.arguments import (
    check_shaping,
    check_vocab,
    checked_settings,
    flat_target,
    flat_weights,
)
from hopper_gemm.ops.classifier.head import Head, Measured, Wanted
from hopper_gemm.ops.classifier.objective import Classes, Objective, Settings
from hopper_gemm.ops.classifier.shards import Shards, shared_input
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import needs_grad
from hopper_gemm.plan.classifier.route import AHEAD, KEEP, RECOMPUTE
from hopper_gemm.torch_private import is_any_autocast_enabled

Tensor = torch.Tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    token_weight: Tensor | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    return_log_probs: bool = False,
    return_entropy: bool = False,
    return_argmax: bool = False,
    workspace_bytes: int | None = None,
    group: Any = None,
) -> Any:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, without the logits.

    The arguments up to `options` are those of `F.linear_cross_entropy`, for class indices, but
    `input` may have more leading dimensions. The loss is fp32, and NaN for a target out of range.
    With any `return_` flag, the result is a tuple: the loss, then what was asked for, in order.

    Args:
        options: PyTorch's hints on chunking, which are not needed and not read.
        token_weight: has `target`'s shape. It multiplies each loss, and its share of a mean.
        softcap: each logit becomes `softcap * tanh(logit / softcap)`.
        temperature: divides each logit, after the cap.
        z_loss: adds this times the square of each token's logsumexp to its loss.
        return_log_probs: each target's log-probability, or 0 if it is ignored. Differentiable.
        return_entropy: each token's entropy. Differentiable.
        return_argmax: each token's likeliest class.
        workspace_bytes: how much memory to take beyond the gradients.
        group: a process group over which the vocabulary is spread. Each rank passes its own rows of
            `linear_weight`, `linear_bias` and `weight`, and all pass the same `input` and `target`.
    """
    ignore_index = -100 if ignore_index is None else ignore_index
    settings = checked_settings(reduction, ignore_index, label_smoothing, z_loss)
    check_shaping(softcap, temperature, workspace_bytes)
    if is_any_autocast_enabled():
        input, linear_weight, linear_bias = map(autocast, (input, linear_weight, linear_bias))
    _check_layer(input, linear_weight, linear_bias)
    vocab, *positions, width = linear_weight.shape
    shape = (*input.shape[:-1], *positions)
    target = flat_target(target, shape, input.device)
    weight = flat_weights("weight", weight, (vocab,), input.device)
    token_weight = flat_weights("token_weight", token_weight, shape, input.device)

    x = input.reshape(math.prod(input.shape[:-1]), width)
    if width == 0:  # every logit is then the bias, and a GEMM needs something to multiply
        x, linear_weight = (functional.pad(each, (0, 1)) for each in (x, linear_weight))
    heads = _heads(Head(linear_weight, linear_bias, weight, float(softcap or 0), 1 / temperature))
    want = Wanted(settings.label_smoothing > 0, bool(return_entropy), bool(return_argmax))
    needed = [needs_grad(each) for each in (x, linear_weight, linear_bias)]
    sizes = heads[0].sizes(x, workspace_bytes and int(workspace_bytes))
    route = RECOMPUTE
    if any(needed) and len(heads) == 1 and heads[0].can_keep(want):
        is_scalar = reduction != "none" and not return_log_probs and group is None
        route = sizes.route(is_scalar, trains_weight=needed[1])

    if route == AHEAD:
        tensors, scalars = (x, *heads[0][:3], target, token_weight), (*heads[0][3:], *settings)
        loss, argmax, *_ = loss_ahead(*tensors, *scalars, sizes.budget, want.argmax, needed)
        return (loss, argmax.long().view(shape)) if want.argmax else loss

    shards = None if group is None else Shards(group, vocab, x.device)
    x, own_target = (shared_input(x, group), shards.own(target)) if shards else (x, target)
    measured = _measure(x, heads, own_target, want, route == KEEP, sizes.budget)
    objective = target, weight, token_weight, settings
    return results_of(measured, shards, vocab, shape, *objective, return_log_probs, return_entropy)


def results_of(
    measured: Measured,
    shards: Shards | None,
    vocab: int,
    shape: tuple[int, ...],
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    settings: Settings,
    return_log_probs: bool,
    return_entropy: bool,
) -> Any:
    """The loss and whatever else was asked for, from the statistics of this rank's logits."""
    own_target = shards.own(target) if shards else target
    whole, best = shards.merged(measured) if shards else (measured.statistics, measured.argmax)
    classes = Classes.of(own_target, vocab, weight)
    classes = shards.classes(classes) if shards else classes
    objective = Objective(target, classes, token_weight, settings)
    loss = objective.loss(whole)
    results = [loss.view(shape) if settings.reduction == "none" else loss]
    if return_log_probs:
        results.append(objective.log_probabilities(whole).view(shape))
    if return_entropy:
        results.append(whole.whole_entropy().view(shape))
    if best is not None:
        results.append(best.long().view(shape))
    return tuple(results) if len(results) > 1 else results[0]


def _heads(head: Head) -> list[Head]:
    """One; or, for PyTorch's K-dimensional loss, one for each position."""
    weight, bias = head.weight, head.bias
    if weight.dim() == 2:
        return [Head(weight, None if bias is None else bias.contiguous(), *head[2:])]
    weights = weight.flatten(1, -2).unbind(1)
    biases = [None] * len(weights) if bias is None else bias.flatten(1).T.contiguous().unbind()
    return [Head(own, own_bias, *head[2:]) for own, own_bias in zip(weights, biases, strict=True)]


def _measure(
    x: Tensor, heads: list[Head], target: Tensor, want: Wanted, keeps: bool, budget: int
) -> Measured:
    targets = target.view(x.shape[0], len(heads)).T.contiguous()
    parts = [
        statistics.measure(x, head, targets[index], want, keeps, budget)
        for index, head in enumerate(heads)
    ]
    return Measured.joined(parts, interleaves=True)


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    named = [("input", input), ("linear_weight", weight)]
    for name, tensor in named if bias is None else [*named, ("linear_bias", bias)]:
        check_values(name, tensor)
        check_like(name, tensor, "input", input)
        if type(tensor).__name__ == "DTensor":
            raise NotImplementedError(
                f"{name} is a DTensor. Under tensor parallelism pass {name}.to_local(), and its "
                "group. Under FSDP, call this within the forward of the module that owns it."
            )
    if input.dim() < 1 or weight.dim() < 2 or input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"input is {tuple(input.shape)} and linear_weight is {tuple(weight.shape)}. Pass input "
            "as (..., features) and linear_weight as (classes, features)."
        )
    check_vocab("linear_weight", weight.shape[0])
    if 0 in weight.shape[1:-1]:
        raise RuntimeError(
            f"linear_weight is {tuple(weight.shape)}. Give it at least one position."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise RuntimeError(
            f"linear_bias is {tuple(bias.shape)}. Give it the shape {tuple(weight.shape[:-1])}."
        )
