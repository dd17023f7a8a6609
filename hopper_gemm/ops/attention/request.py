"""One call of attention, as both public functions hand it to the operators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.plan.attention.mask import UNBOUNDED


class Inputs(NamedTuple):
    """They have been checked. Packed sequences are a batch of one."""

    query: Tensor  # (batch, heads, queries, size)
    key: Tensor  # (batch, key heads, keys, size)
    value: Tensor
    sinks: Tensor | None = None  # (heads,), in fp32
    mask: Tensor | None = None  # of four dimensions, which broadcast to those of the scores
    bounds: Tensor | None = None  # int32 (batch, 3): the first key, their end, and the diagonal
    query_ends: Tensor | None = None  # int32: where packed sequences begin, and the last one's end
    key_ends: Tensor | None = None
    used_keys: Tensor | None = None  # int32: how many of each one's keys count


class Options(NamedTuple):
    scale: float
    cap: float = 0.0  # 0 for none
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    is_lower_right: bool = False  # the last query is level with the last key, not first with first
    longest_queries: int = 0  # of packed sequences
    longest_keys: int = 0


class Request(NamedTuple):
    inputs: Inputs
    options: Options
    saved: Sequence[Tensor | None] = ()  # for backward: the result, the lse, and their gradients
    scalars: Sequence[float] = ()


def new_like(like: Tensor, size: int) -> Tensor:
    """A dense tensor with heads of this size, whose heads and rows lie in the order of `like`'s."""
    batch, heads, rows, _ = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty(batch, rows, heads, size).transpose(1, 2)
    return like.new_empty(batch, heads, rows, size)


def new_results(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp."""
    query = inputs.query
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return new_like(query, inputs.value.shape[3]), lse


def new_gradients(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of the query, the key and the value; and each row's delta, for that of the sinks."""
    of_query, of_key, of_value = (
        new_like(x, x.shape[3]) for x in (inputs.query, inputs.key, inputs.value)
    )
    return of_query, of_key, of_value, of_query.new_empty(of_query.shape[:3], dtype=torch.float32)
