"""How each operator may be split over a device mesh, for DTensor and tensor parallelism.

A rule lists, for one axis of the mesh, the placements of the outputs and then of the arguments.
"""

from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from hopper_gemm.ops.linear.activations import GATED

Rule = tuple[list[Any], list[Any]]
_operators = torch.ops.hopper_gemm


def _following(addend: Any, result: Any, rank: int) -> Any:
    """The placement of a tensor that is broadcast and added to a result of `rank` axes."""
    if addend is None:
        return None
    if not isinstance(result, Shard):
        return result  # a partial sum takes a share of the addend, so that it counts once
    axis = result.dim - rank + addend.ndim
    return Shard(axis) if axis >= 0 and addend.shape[axis] > 1 else Replicate()


def _products(a: Any, b: Any) -> list[tuple[Any, Any, Any]]:
    """The placements of `a @ b`, `a` and `b`."""
    batch = max(a.ndim, b.ndim, 2) - 2
    rules = [
        (Replicate(), Replicate(), Replicate()),
        (Partial(), Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))),
    ]
    if a.ndim > 1:
        rules.append((Shard(batch), Shard(a.ndim - 2), Replicate()))
    if b.ndim > 1:
        rules.append((Shard(batch + (a.ndim > 1)), Replicate(), Shard(b.ndim - 1)))
    for axis in map(Shard, range(batch)):
        operands = _following(a, axis, batch + 2), _following(b, axis, batch + 2)
        if any(isinstance(operand, Shard) for operand in operands):
            rules.append((axis, *operands))
    return rules


def _layers(x: Any) -> list[tuple[Any, Any, Any]]:
    """The placements of a linear layer's result, input and weight."""
    last = Shard(x.ndim - 1)
    rules: list[tuple[Any, Any, Any]] = [(Replicate(), Replicate(), Replicate())]
    rules += [(Shard(axis), Shard(axis), Replicate()) for axis in range(x.ndim - 1)]
    return [*rules, (last, Replicate(), Shard(0)), (Partial(), last, Shard(1))]


def _refuse_buffer(weight_grad: Any) -> None:
    if weight_grad is not None:
        raise NotImplementedError("weight_grad does not take a DTensor. Pass local tensors.")


@register_sharding(_operators.matmul.default)
def _matmul(a: Any, b: Any, *_: Any) -> list[Rule]:
    return [([result], [*operands, None, None, None]) for result, *operands in _products(a, b)]


@register_sharding(_operators.addmm.default)
def _addmm(input: Any, a: Any, b: Any, *_: Any) -> list[Rule]:
    return [
        ([result], [_following(input, result, 2), *operands, *[None] * 4])
        for result, *operands in _products(a, b)
    ]


@register_sharding(_operators.linear.default)
def _linear(x: Any, weight: Any, bias: Any, weight_grad: Any, *_: Any) -> list[Rule]:
    _refuse_buffer(weight_grad)
    return [
        ([result], [*operands, _following(bias, result, x.ndim), *[None] * 3])
        for result, *operands in _layers(x)
    ]


@register_sharding(_operators.activated_linear.default)
def _activated_linear(
    x: Any,
    weight: Any,
    up: Any,
    bias: Any,
    weight_grad: Any,
    _: Any,
    activation: str,
    keeps: bool,
    float8: str,
) -> list[Rule]:
    _refuse_buffer(weight_grad)
    # An activation needs whole sums. A gate needs its partner, which is lost where a concatenated
    # weight, bias or `pre` is cut.
    concatenates = activation in GATED and (up is None or bias is not None or keeps)
    return [
        (
            [result, result if keeps else Replicate()],
            [of_x, of_weight, up and of_weight, _following(bias, result, x.ndim), *[None] * 5],
        )
        for result, of_x, of_weight in _layers(x)[: -2 if concatenates else -1]
    ]


@register_sharding(_operators.transpose.default)
def _transpose(x: Any) -> list[Rule]:
    axes = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    shards: list[Rule] = [([Shard(axes[axis])], [Shard(axis)]) for axis in range(x.ndim)]
    return [([Replicate()], [Replicate()]), ([Partial()], [Partial()]), *shards]
