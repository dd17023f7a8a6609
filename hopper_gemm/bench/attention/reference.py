"""What contenders are checked against: attention by its definition, with autograd's gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hopper_gemm.bench.workloads import Tensors

_SCORES_AT_ONCE = 1 << 27


def attend(
    tensors: Sequence[Tensor], lengths: Sequence[tuple[int, int]], reach: int | None
) -> Tensors:
    """The result; and the three gradients, if the result's own follows query, key and value.

    Tensors are (rows, key heads, heads of each, size), with the sequences end to end. With a
    `reach`, attention is causal, and a query sees so many keys at most.
    """
    queries, keys = map(list, zip(*lengths, strict=True))
    cuts = [queries, keys, keys, queries][: len(tensors)]
    sequences = zip(*(x.split(cut) for x, cut in zip(tensors, cuts, strict=True)), strict=True)
    results = (_one_sequence(sequence, reach) for sequence in sequences)
    return tuple(map(torch.cat, zip(*results, strict=True)))


@torch.enable_grad()
def _one_sequence(tensors: Sequence[Tensor], reach: int | None) -> list[Tensor]:
    grad = tensors[3] if len(tensors) > 3 else None
    query, key, value = (x.detach().requires_grad_(grad is not None) for x in tensors[:3])
    out, grads = torch.empty_like(query), [torch.zeros_like(x) for x in (query, key, value)]
    places, diagonal = torch.arange(len(key), device=key.device), len(key) - len(query)
    step = max(1, _SCORES_AT_ONCE // (len(key) * query.shape[1] * query.shape[2]))
    for top in range(0, len(query), step):
        rows, level = slice(top, top + step), slice(top + diagonal, top + diagonal + step)
        seen = slice(max(0, level.start - reach + 1), level.stop) if reach else slice(None)
        q, k, v = parts = query[rows], key[seen], value[seen]
        scores = torch.einsum("qhgd,khd->hgqk", q * q.shape[3] ** -0.5, k.squeeze(2))
        if reach:
            behind = places[level, None] - places[seen]
            scores = scores.masked_fill((behind < 0) | (behind >= reach), -torch.inf)
        result = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v.squeeze(2))
        out[rows] = result.detach()
        if grad is not None:
            terms = torch.autograd.grad(result, parts, grad[rows])
            for total, where, term in zip(grads, (rows, seen, seen), terms, strict=True):
                total[where] += term
    return [out] if grad is None else [out, *grads]
