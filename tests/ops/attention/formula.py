"""Attention as a textbook has it, and the comparison with that."""

import math

import torch

from tests.helpers import BF16


def heads_of(device, queries, keys, heads=(4, 2), sizes=(128, 128), batch=2, dtype=BF16):
    shapes = (heads[0], queries, sizes[0]), (heads[1], keys, sizes[0]), (heads[1], keys, sizes[1])
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def band(query, key, left=None, right=None, diagonal=0):
    """Which keys each query sees."""
    rows, cols = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
    ahead = cols - rows[:, None] - diagonal
    left, right = (math.inf if side is None else side for side in (left, right))
    return (-left <= ahead) & (ahead <= right)


def formula(query, key, value, sinks=None, sees=None, bias=None, scale=None, softcap=None):
    """The result and the log-sum-exp, with each product rounded to the inputs' dtype."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query @ key.mT).to(wide) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if sees is not None:
        scores = scores.masked_fill(~sees, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    weights = scores.softmax(-1).masked_fill(is_blind, 0)[..., : key.shape[-2]]
    lse = scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)
    return weights.to(value.dtype) @ value, lse


def results_of(function, tensors, dtype=None, uses_lse=False):
    """The log-sum-exp, the result, and each tensor's gradient."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out, lse = results = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    used = results[: 1 + uses_lse]
    upstream = [torch.randint(-2, 3, x.shape, generator=generator).to(x) for x in used]
    return lse.detach(), out.detach(), *torch.autograd.grad(used, leaves, upstream)


def assert_matches(ours, meant, tensors, uses_lse=False, lse_tolerance=3e-4):
    """Ours is at most twice as far from float64 as the formula in its own dtype.

    The log-sum-exp is so close that one key too many, in a thousand, would show.
    """
    (lse, *got), (_, *peers), (want_lse, *exact) = (
        results_of(function, tensors, dtype, uses_lse)
        for function, dtype in ((ours, None), (meant, None), (meant, torch.float64))
    )
    torch.testing.assert_close(lse, want_lse.float(), rtol=1e-5, atol=lse_tolerance)
    for index, (own, peer, want) in enumerate(zip(got, peers, exact, strict=True)):
        assert (own.shape, own.dtype) == (peer.shape, peer.dtype), index
        for order in (2, math.inf) if want.numel() else ():
            size, error, allowed = (
                float(torch.linalg.vector_norm(x, order)) for x in (want, own - want, peer - want)
            )
            rounding = torch.finfo(tensors[0].dtype).eps * size * (0.5 if order == 2 else 2)
            assert error <= max(2 * allowed, rounding, 1e-3), (index, order, error, allowed)
