"""The operator that gives each token's statistics, and takes any gradient of them."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from hopper_gemm.ops.classifier.head import Gradients, Head, Measured, Wanted, new_gradients
from hopper_gemm.ops.classifier.objective import Statistics
from hopper_gemm.ops.pytorch.dispatch import (
    custom_op,
    is_plain,
    operator,
    refuse_second_derivatives,
    wanted,
)
from hopper_gemm.plan.classifier.route import pitch_of

Tensor = torch.Tensor
# The vectors of a `Measured`, and the exponentials. What is not there is empty.
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def measure(
    x: Tensor, head: Head, target: Tensor, want: Wanted, keeps: bool, budget: int
) -> Measured:
    """Its statistics are differentiable. With `keeps`, backward need not recompute the logits."""
    outputs = _measure(x, *head[:3], target, *head[3:], *want, keeps, budget)
    return _measured(outputs, want)


def _are_there(want: Wanted) -> tuple[bool, ...]:
    """For each of a `Measured`'s vectors."""
    return True, True, want.total, want.entropy, True, True, want.argmax, want.argmax


def _measured(outputs: Sequence[Tensor], want: Wanted) -> Measured:
    pairs = zip(outputs[:-1], _are_there(want), strict=True)
    return Measured.of([x if is_there else None for x, is_there in pairs])


def _measure_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    target: Tensor,
    cap: float,
    scale: float,
    total: bool,
    entropy: bool,
    argmax: bool,
    keeps: bool,
    budget: int,
) -> _Outputs:
    head, want = Head(weight, bias, class_weight, cap, scale), Wanted(total, entropy, argmax)
    if len(x) == 0:
        return _measure_fake(x, weight, None, None, target, cap, scale, *want, keeps, budget)
    kept = _new_exponentials(x, weight, keeps)
    if keeps:
        parts = [head.measure(x, target, want, kept[:, : len(weight)])]
    else:
        chunks = head.sizes(x, budget).tokens_to_measure(reductions=2 + sum(want))
        parts = [head.measure(x[chunk], target[chunk], want) for chunk in chunks]
    vectors = Measured.joined(parts).vectors
    filled = (x.new_empty(0, dtype=torch.float32) if y is None else y for y in vectors)
    return cast(_Outputs, (*filled, kept))


def _new_exponentials(x: Tensor, weight: Tensor, keeps: bool) -> Tensor:
    return x.new_empty((x.shape[0], pitch_of(weight.shape[0], x.element_size())) if keeps else 0)


def _measure_fake(x: Tensor, weight: Tensor, *arguments: Any) -> _Outputs:
    *want, keeps, _ = arguments[-5:]
    are_there = _are_there(Wanted(*want))
    vectors = (x.new_empty(x.shape[0] if y else 0, dtype=torch.float32) for y in are_there)
    return cast(_Outputs, (*vectors, _new_exponentials(x, weight, keeps)))


def _measure_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(*output[4:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)


def _measure_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("linear_cross_entropy")
    x, weight, bias, class_weight, *outputs = ctx.saved_tensors
    cap, scale, total, entropy, _, keeps, budget = ctx.options
    of_target, of_others = (torch.zeros_like(outputs[0]) if x is None else x for x in grads[:2])
    slopes = of_target, of_others, grads[2] if total else None, grads[3] if entropy else None
    needed = wanted(ctx)[:3]
    arguments = x, weight, bias, class_weight, outputs, *slopes, cap, scale, keeps, budget, needed
    run = _gradients if is_plain(x, weight, bias, class_weight, *slopes) else _gradients_operator
    results = zip(run(*arguments), needed, strict=True)
    return *(grad if is_needed else None for grad, is_needed in results), *[None] * 9


def _gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    outputs: list[Tensor],
    of_target: Tensor,
    of_others: Tensor,
    of_total: Tensor | None,
    of_entropy: Tensor | None,
    cap: float,
    scale: float,
    keeps: bool,
    budget: int,
    needed: list[bool],
) -> list[Tensor]:
    """Of x, the weight and the bias; empty where not `needed`."""
    head = Head(weight, bias, class_weight, cap, scale)
    measured = _measured(outputs, Wanted(entropy=of_entropy is not None))
    slopes = Statistics(of_target, of_others, of_total, of_entropy)
    if len(x) == 0:
        return [grad.zero_() for grad in new_gradients(x, weight, needed)]
    if keeps:
        grads = new_gradients(x, weight, needed, bias_dtype=torch.float32)
        exponentials = outputs[-1][:, : len(weight)]
        head.differentiate(x, exponentials, measured, slopes, Gradients.of(grads, needed))
    else:
        slices = head.sizes(x, budget).classes_to_recompute(needed[2])
        x_dtype = torch.float32 if len(slices) > 1 else None
        grads = new_gradients(x, weight, needed, x_dtype, bias_dtype=torch.float32)
        head.recompute(x, measured, slopes, Gradients.of(grads, needed), slices)
    return [grad.to(x.dtype) for grad in grads]


_gradients_operator = custom_op("head_gradients")(_gradients)
_gradients_operator.register_fake(lambda x, weight, *rest: new_gradients(x, weight, rest[-1]))
_measure = operator(
    "head_statistics", _measure_forward, _measure_fake, _measure_save, _measure_backward, tensors=5
)
