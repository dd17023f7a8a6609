"""A layer of experts as an operator, and its backward pass as another.

Backward needs only `x`, the values before the gate, and the routing. The routing weights are
applied late, so their gradient is a row sum in a GEMM that is needed anyway.
"""

from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.taps import Keep
from hopper_gemm.ops.experts.gates import Gate
from hopper_gemm.ops.experts.products import Rows, is_transposed, outer_products, weight_gradient
from hopper_gemm.ops.experts.routing import Routing
from hopper_gemm.ops.matmul.plain import mm
from hopper_gemm.ops.pytorch.dispatch import (
    custom_op,
    is_plain,
    operator,
    refuse_second_derivatives,
    wanted,
)

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # the result, `pre`, and the routing


def _forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
    float8: bool,
    keeps: bool,
) -> Outputs:
    """Without `keeps`, `pre` is empty."""
    routing, gate = Routing.of(ids, gate_up.shape[0]), Gate(activation, alpha, limit)
    pieces = [*_adding(gate_up_bias), *[Keep()] * keeps]
    pieces.append(gate.interleaved() if interleaved else gate.piece())
    hidden, *kept = Rows(x, routing.tokens).times(gate_up.mT, routing.offs, pieces, float8)
    hidden = hidden[:, ::2] if interleaved else hidden
    [rows] = Rows(hidden).times(down.mT, routing.offs, _adding(down_bias), float8)
    return routing.weighted_sum(rows, weights), kept[0] if keeps else x.new_empty(0), *routing


def _adding(bias: Tensor | None) -> list[Epilogue]:
    return [] if bias is None else [Bias(bias.unsqueeze(1))]


def _fake(x: Tensor, gate_up: Tensor, *others: Any) -> Outputs:
    ids, keeps = others[4], others[-1]
    pre = x.new_empty((ids.numel(), gate_up.shape[1]) if keeps else 0)
    return x.new_empty(x.shape), pre, *Routing.empty(ids, gate_up.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    x, gate_up, down, weights, _, down_bias, _, *ctx.options, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    kept_x = x if gate_up.requires_grad else None
    ctx.save_for_backward(kept_x, gate_up, down, weights, down_bias, *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivatives("moe")
    needed = wanted(ctx)
    if grad is None:
        return (None,) * len(needed)
    tensors = grad, *ctx.saved_tensors
    compute: Any = _gradients if is_plain(*tensors) else _gradients_operator
    grads = iter(compute(*tensors, *ctx.options, needed[:6]))
    return tuple(next(grads) if is_needed else None for is_needed in needed)


def _gradients(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    down_bias: Tensor | None,
    pre: Tensor,
    ends: Tensor,
    tokens: Tensor,
    places: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
    float8: bool,
    needed: list[bool],
) -> list[Tensor]:
    """Those that are `needed`: of `x`, both weights, the routing weights, and both biases."""
    routing, gate = Routing(ends, tokens, places), Gate(activation, alpha, limit)
    offs, row_weights = routing.offs, routing.by_row(weights.float())
    grad_rows = Rows(grad.contiguous(), tokens)
    hidden, row_sums, grad_pre = _through_gate(
        grad_rows, down, offs, gate, _regrouped(pre, 2) if interleaved else pre, row_weights, float8
    )
    if interleaved:  # TMA cannot store every other column
        grad_pre = _regrouped(grad_pre, pre.shape[1] // 2)
    grad_down = weight_gradient(grad_rows, Rows(hidden), offs, down) if needed[2] else None
    del hidden

    grads = []
    if needed[0]:
        grads.append(routing.weighted_sum(Rows(grad_pre).times(gate_up, offs, (), float8)[0], None))
    if needed[1]:
        assert x is not None
        grads.append(weight_gradient(Rows(grad_pre), Rows(x, tokens), offs, gate_up))
    if grad_down is not None:
        grads.append(grad_down)
    if needed[3]:
        grads.append(_weights_gradient(grad, row_sums, down_bias, routing).to(weights.dtype))
    if needed[4]:
        ones = Rows(pre.new_ones(len(tokens), 1))
        grads.append(outer_products(ones, Rows(grad_pre), offs).squeeze(1))
    if needed[5]:
        grads.append(outer_products(Rows(row_weights.to(pre.dtype)), grad_rows, offs).squeeze(1))
    return grads


def _through_gate(
    grad: Rows, down: Tensor, offs: Tensor, gate: Gate, pre: Tensor, weights: Tensor, float8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One GEMM: the weighted hidden values, the weights' gradient, and that of `pre`."""
    grad_pre, piece = torch.empty_like(pre), gate.routed_gradient(*pre.tensor_split(2, 1), weights)
    *_, hidden, row_sums = grad.times(down, offs, [piece], float8, grad_pre.tensor_split(2, 1))
    return hidden, row_sums, grad_pre


def _regrouped(matrix: Tensor, step: int) -> Tensor:
    """A copy with every `step`-th column first, then the columns after those, and so on."""
    return matrix.view(len(matrix), matrix.shape[1] // step, step).mT.contiguous().flatten(1)


def _weights_gradient(
    grad: Tensor, row_sums: Tensor, down_bias: Tensor | None, routing: Routing
) -> Tensor:
    """`row_sums` has all of it but what comes through the bias."""
    total = row_sums[routing.places]
    if down_bias is None:
        return total
    experts = torch.searchsorted(routing.offs, routing.places, right=True)
    of_each = torch.nn.functional.pad(mm(grad, down_bias.T, torch.float32, "", ""), (0, 1))
    return total + of_each.gather(1, experts)  # a dropped pair takes the padding


_gradients_operator = custom_op("moe_gradients")(_gradients)


@_gradients_operator.register_fake
def _gradients_fake(
    grad: Tensor, x: Any, gate_up: Tensor, down: Tensor, weights: Tensor, *others: Any
) -> list[Tensor]:
    def like(matrices: Tensor) -> Tensor:
        if is_transposed(matrices):
            return matrices.new_empty(matrices.mT.shape).mT
        return matrices.new_empty(matrices.shape)

    grads = [
        grad.new_empty(grad.shape),
        like(gate_up),
        like(down),
        weights.new_empty(weights.shape),
    ]
    grads += [matrices.new_empty(matrices.shape[:2]) for matrices in (gate_up, down)]
    return [each for each, is_needed in zip(grads, others[-1], strict=True) if is_needed]


experts = operator("moe", _forward, _fake, _save, _backward, tensors=7)
