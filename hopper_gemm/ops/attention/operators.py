"""Attention as an operator, and its backward pass as another."""

from typing import Any

import torch
from torch import Tensor

from hopper_gemm.ops.attention import calls, reference
from hopper_gemm.ops.attention.request import Inputs, Options, Request, new_gradients, new_results
from hopper_gemm.ops.matmul.matmul import matmul
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain, operator, wanted
from hopper_gemm.runtime import rehearsal

_TENSORS = len(Inputs._fields)


def attend(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each row of scores."""
    results: tuple[Tensor, Tensor] = _operator(*inputs, *options)
    return results


def _has_kernels(inputs: Inputs) -> bool:
    is_empty = not (inputs.query.numel() and inputs.key.numel())
    return (inputs.query.is_cuda or rehearsal.covers(inputs.query)) and not is_empty


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: Tensor | None,
    bounds: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    used_keys: Tensor | None,
    scale: float,
    cap: float,
    left: int,
    right: int,
    is_lower_right: bool,
    longest_queries: int,
    longest_keys: int,
) -> tuple[Tensor, Tensor]:
    inputs = Inputs(query, key, value, sinks, mask, bounds, query_ends, key_ends, used_keys)
    options = Options(scale, cap, left, right, is_lower_right, longest_queries, longest_keys)
    if _has_kernels(inputs):
        return calls.forward(Request(inputs, options))
    with torch.autocast("cpu", enabled=False):
        return reference.forward(inputs, options)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    return new_results(Inputs(*arguments[:_TENSORS]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSORS])


def _backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    if torch.is_grad_enabled():  # `create_graph=True`, and autograd can follow the reference
        with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
            *grads, delta = reference.backward(
                Inputs(*inputs), Options(*ctx.options), out, lse, grad, lse_grad, matmul
            )
    else:
        tensors = grad, lse_grad, out, lse, *inputs
        compute: Any = _gradients if is_plain(*tensors) else _gradients_operator
        *grads, delta = compute(*tensors, *ctx.options)
    needed, sinks = wanted(ctx), Inputs(*inputs).sinks
    if sinks is not None and needed[3]:
        weights = reference.weights_of(sinks[:, None], lse)
        grads.append(-(weights * delta).sum((0, 2)))
    return tuple(grads[index] if is_needed else None for index, is_needed in enumerate(needed))


def _gradients(
    grad: Tensor,
    lse_grad: Tensor | None,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: Tensor | None,
    bounds: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    used_keys: Tensor | None,
    scale: float,
    cap: float,
    left: int,
    right: int,
    is_lower_right: bool,
    longest_queries: int,
    longest_keys: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs(query, key, value, None, mask, bounds, query_ends, key_ends, used_keys)
    options = Options(scale, cap, left, right, is_lower_right, longest_queries, longest_keys)
    if _has_kernels(inputs):
        return calls.backward(Request(inputs, options, (out, lse, grad, lse_grad)))
    with torch.autocast("cpu", enabled=False):
        return reference.backward(inputs, options, out, lse, grad, lse_grad)


_gradients_operator = custom_op("attention_gradients")(_gradients)


@_gradients_operator.register_fake
def _gradients_fake(*arguments: Any) -> tuple[Tensor, ...]:
    return new_gradients(Inputs(*arguments[4 : 4 + _TENSORS]))


_operator = operator("attention", _forward, _fake, _save, _backward, tensors=_TENSORS)
