"""What attention means, in plain PyTorch: for the CPU, and for second derivatives."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.ops.attention.request import Inputs, Options, new_gradients, new_results

_SCORES_AT_ONCE = 1 << 24

Multiply = Callable[[Tensor, Tensor], Tensor]


class _Block(NamedTuple):
    """Some queries of a sequence, and all of its keys."""

    queries: slice
    keys: slice
    query: Tensor  # in fp32, like the next two, which have a head for each of its own
    key: Tensor
    value: Tensor
    slope: Tensor | float  # of the scores, by the products
    scores: Tensor


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    out, lse = new_results(inputs)
    sinks = lse.new_full((), -torch.inf) if inputs.sinks is None else inputs.sinks[:, None]
    out.zero_(), lse.copy_(sinks)
    for block in _blocks(inputs, options, torch.matmul):
        own = lse[:, :, block.queries]
        own.copy_(torch.logaddexp(block.scores.logsumexp(-1), sinks))
        of_sinks = sinks[..., None].expand(*block.scores.shape[:-1], 1)
        weights = torch.cat([block.scores, of_sinks], -1).softmax(-1)[..., :-1]
        out[:, :, block.queries] = weights.masked_fill(own.isneginf()[..., None], 0) @ block.value
    return out, lse


def backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    lse_grad: Tensor | None,
    multiply: Multiply = torch.matmul,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    of_query, of_key, of_value, delta = new_gradients(inputs)
    delta.copy_((out.float() * grad).sum(-1) - (0 if lse_grad is None else lse_grad))
    key_sums, value_sums = (torch.zeros_like(x, dtype=torch.float32) for x in (of_key, of_value))
    of_query.zero_()
    for block in _blocks(inputs, options, multiply):
        own_lse, own_grad = lse[:, :, block.queries, None], grad[:, :, block.queries].float()
        weights = weights_of(block.scores, own_lse)
        of_weights = multiply(own_grad, block.value.mT) - delta[:, :, block.queries, None]
        of_products = weights * of_weights * block.slope
        of_query[:, :, block.queries] = multiply(of_products, block.key)
        for sums, part in (
            (key_sums, multiply(of_products.mT, block.query)),
            (value_sums, multiply(weights.mT, own_grad)),
        ):
            sums[:, :, block.keys] += torch.unflatten(part, 1, (sums.shape[1], -1)).sum(2)
    return of_query, of_key.copy_(key_sums), of_value.copy_(value_sums), delta


def weights_of(scores: Tensor, lse: Tensor) -> Tensor:
    """Zeros for a row that sees nothing, with no NaN in their gradient."""
    return (scores - lse.masked_fill(lse.isneginf(), torch.inf)).exp()


def _blocks(inputs: Inputs, options: Options, multiply: Multiply) -> Iterator[_Block]:
    if not (inputs.query.numel() and inputs.key.numel()) or inputs.query.is_meta:
        return
    batch, heads = inputs.query.shape[:2]
    arange = functools.partial(torch.arange, device=inputs.query.device)
    for queries, keys in _sequences(inputs):
        key, value = (
            x[:, :, keys].float().repeat_interleave(heads // x.shape[1], 1)
            for x in (inputs.key, inputs.value)
        )
        count, columns = queries.stop - queries.start, arange(keys.stop - keys.start)
        first, end, diagonal = 0, len(columns), (len(columns) - count) * options.is_lower_right
        if inputs.bounds is not None:
            first, end, diagonal = inputs.bounds.T[..., None, None, None]
        step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * len(columns)))
        for top in range(0, count, step):
            rows = slice(queries.start + top, min(queries.start + top + step, queries.stop))
            query = inputs.query[:, :, rows].float()
            slope: Tensor | float = options.scale
            scores = multiply(query, key.mT) * options.scale
            if options.cap:
                squashed = (scores / options.cap).tanh()
                scores, slope = options.cap * squashed, slope * (1 - squashed.square())
            ahead = columns - (top + arange(query.shape[2])[:, None] + diagonal)
            sees = (-options.left <= ahead) & (ahead <= options.right)
            sees = sees & (first <= columns) & (columns < end)
            if inputs.mask is not None:
                mask = inputs.mask[:, :, rows] if inputs.mask.shape[2] > 1 else inputs.mask
                sees, scores = (
                    (sees & mask, scores) if mask.dtype is torch.bool else (sees, scores + mask)
                )
            yield _Block(
                rows, keys, query, key, value, slope, scores.masked_fill(~sees, -torch.inf)
            )


def _sequences(inputs: Inputs) -> Iterator[tuple[slice, slice]]:
    """Each one's queries, and those of its keys that count."""
    if inputs.query_ends is None or inputs.key_ends is None:
        yield slice(0, inputs.query.shape[2]), slice(0, inputs.key.shape[2])
        return
    queries = _spans("cu_seq_q", inputs.query_ends, inputs.query.shape[2])
    keys = _spans("cu_seq_k", inputs.key_ends, inputs.key.shape[2])
    if inputs.used_keys is not None:
        pairs = list(zip(keys, inputs.used_keys.tolist(), strict=True))
        if not all(0 <= used <= span.stop - span.start for span, used in pairs):
            raise ValueError(
                f"seqused_k is {inputs.used_keys.tolist()}. Pass numbers from 0 to each sequence's "
                "keys."
            )
        keys = [slice(span.start, span.start + used) for span, used in pairs]
    yield from zip(queries, keys, strict=True)


def _spans(name: str, ends: Tensor, rows: int) -> list[slice]:
    edges = [0, *ends.tolist(), rows]
    if edges != sorted(edges):
        raise ValueError(
            f"{name} is {edges[1:-1]}. Pass where each sequence begins, and then the last one's "
            f"end: they never fall, and are from 0 to {rows}."
        )
    return list(itertools.starmap(slice, itertools.pairwise(edges[1:-1])))
