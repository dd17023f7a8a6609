"""Stand-ins for attention's peers, which work on the CPU."""

import sys
import types

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hopper_gemm.bench.attention import contenders


def flash_attn_func(q, k, v, *, causal=False, window_size=(None, None), num_splits=1):
    """As in FlashAttention 4: lengths before heads, the last query at the last key, and a pair."""
    behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    mask = behind >= 0 if causal else None
    if window_size[0] is not None:
        mask &= behind <= window_size[0]
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*tensors, mask, enable_gqa=True).transpose(1, 2), None


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options
):
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == (max(queries), max(keys))
    sequences = zip(
        q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True
    )
    return torch.cat([flash_attn_func(*x, **options)[0][0] for x in sequences]), None


def install(monkeypatch):
    """Returns the module that stands for `flash_attn.cute`. PyTorch's CPU kernel plays cuDNN."""
    module = types.SimpleNamespace(
        flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", module)
    monkeypatch.setattr(contenders, "flash_module", contenders.flash_module.__wrapped__)
    monkeypatch.setattr(
        contenders, "sdpa_kernel", lambda _: sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    )
    return module
