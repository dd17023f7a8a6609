"""A layer of experts as an operator, and its backward pass as another.

Backward needs only `x`, the values before the gate, and the routing. The routing weights are
applied late, so their gradient is a row sum in a GEMM that is needed anyway.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.epilogues.taps import Keep
from hopper_gemm.gemm.packed import Packed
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


class Needed(NamedTuple):
    """Which gradients are wanted, in the order of the operator's tensors."""

    x: bool
    gate_up: bool
    down: bool
    weights: bool
    gate_up_bias: bool
    down_bias: bool


Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]  # empty where not needed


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
    biases, gate = (gate_up_bias, down_bias), Gate(activation, alpha, limit)
    return forward(x, gate_up.mT, down.mT, weights, biases, ids, gate, interleaved, float8, keeps)


def forward(
    x: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    weights: Tensor,
    biases: tuple[Tensor | None, Tensor | None],
    ids: Tensor,
    gate: Gate,
    interleaved: bool,
    float8: bool,
    keeps: bool,
) -> Outputs:
    """The operator's work, on experts as `Rows.times` takes them. Only `keeps` fills `pre`."""
    routing = Routing.of(ids, gate_up.shape[0])
    pieces = [*_adding(biases[0]), Keep()] if keeps else _adding(biases[0])
    pieces.append(gate.interleaved() if interleaved else gate.piece())
    hidden, *kept = Rows(x.contiguous(), routing.tokens).times(
        gate_up, routing.offs, pieces, float8, fills=keeps
    )
    hidden = hidden[:, ::2] if interleaved else hidden
    [rows] = Rows(hidden).times(down, routing.offs, _adding(biases[1]), float8, fills=False)
    return routing.weighted_sum(rows, weights), kept[0] if keeps else x.new_empty(0), *routing


def _adding(bias: Tensor | None) -> list[Epilogue]:
    return [] if bias is None else [Bias(bias.unsqueeze(1))]


def _fake(x: Tensor, gate_up: Tensor, *others: Any) -> Outputs:
    _down, _weights, _gate_up_bias, _down_bias, ids, *_options, keeps = others
    pre = x.new_empty((ids.numel(), gate_up.shape[1]) if keeps else 0)
    return x.new_empty(x.shape), pre, *Routing.empty(ids, gate_up.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    x, gate_up, down, weights, _, down_bias, _, *ctx.options, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    kept_x = x if gate_up.requires_grad else None
    ctx.save_for_backward(kept_x, gate_up, down, weights, down_bias, *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    needed = wanted(ctx)
    found = gradients(grad, ctx.saved_tensors, ctx.options, Needed(*needed[: len(Needed._fields)]))
    return *found, *[None] * (len(needed) - len(found))


def gradients(
    grad: Tensor | None, saved: Sequence[Tensor | None], options: Sequence[Any], needed: Needed
) -> list[Tensor | None]:
    """Those that are needed, from what `_save` keeps."""
    refuse_second_derivatives(
        "moe", 'Use grouped_mm; or, for a model, convert with skip="experts".'
    )
    if grad is None:
        return [None] * len(needed)
    compute: Any = _gradients if is_plain(grad, *saved) else _gradients_operator
    grads = compute(grad, *saved, *options, list(needed))
    return [each if is_needed else None for each, is_needed in zip(grads, needed, strict=True)]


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
) -> Gradients:
    if pre.dim() == 1:
        raise RuntimeError("moe was traced without gradients, so it has none. Trace it with them.")
    routing, gate, wants = (
        Routing(ends, tokens, places),
        Gate(activation, alpha, limit),
        Needed(*needed),
    )
    offs, row_weights = routing.offs, routing.by_row(weights.float())
    of_x, of_gate_up, of_down, of_weights, of_gate_up_bias, of_down_bias = (
        grad.new_empty(0) for _ in wants
    )
    grad_rows, hidden_size = Rows(grad.contiguous(), tokens), down.shape[2]
    if interleaved:  # TMA cannot store every other column
        pre = _regrouped(pre, hidden_size, 2)
    hidden, row_sums, grad_pre = _through_gate(
        grad_rows, down, offs, gate, pre, row_weights, float8
    )
    if wants.down:
        of_down = weight_gradient(grad_rows, Rows(hidden), offs, down)
    del hidden, pre
    pre_rows = Rows(_regrouped(grad_pre, 2, hidden_size) if interleaved else grad_pre)
    del grad_pre

    if wants.x:
        of_x = routing.weighted_sum(pre_rows.times(gate_up, offs, (), float8)[0], None)
    if wants.gate_up:
        assert x is not None
        of_gate_up = weight_gradient(pre_rows, Rows(x.contiguous(), tokens), offs, gate_up)
    if wants.weights:
        of_weights = _weights_gradient(grad, row_sums, down_bias, routing).to(weights.dtype)
    if wants.gate_up_bias:
        ones = Rows(grad.new_ones(len(tokens), 1))
        of_gate_up_bias = outer_products(ones, pre_rows, offs).squeeze(1)
    if wants.down_bias:
        of_down_bias = outer_products(Rows(row_weights.to(grad.dtype)), grad_rows, offs).squeeze(1)
    return of_x, of_gate_up, of_down, of_weights, of_gate_up_bias, of_down_bias


def _through_gate(
    grad: Rows, down: Tensor, offs: Tensor, gate: Gate, pre: Tensor, weights: Tensor, float8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One GEMM: the weighted hidden values, the weights' gradient, and that of `pre`."""
    grad_pre, piece = torch.empty_like(pre), gate.routed_gradient(*pre.tensor_split(2, 1), weights)
    *_, hidden, row_sums = grad.times(down, offs, [piece], float8, grad_pre.tensor_split(2, 1))
    return hidden, row_sums, grad_pre


def _regrouped(matrix: Tensor, runs: int, length: int) -> Tensor:
    """A copy in which each row, taken as so many runs of this length, is transposed."""
    return matrix.view(len(matrix), runs, length).mT.contiguous().flatten(1)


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
) -> tuple[Tensor, ...]:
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
    *_, needed = others
    pairs = zip(grads, needed, strict=True)
    return tuple(each if is_needed else grad.new_empty(0) for each, is_needed in pairs)


experts = operator("moe", _forward, _fake, _save, _backward, tensors=7)
