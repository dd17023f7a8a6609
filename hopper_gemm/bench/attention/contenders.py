"""Attention as each library runs it. All read the same tensors where they lie, with no copy."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import hopper_gemm as hg
from hopper_gemm.bench import op_commands
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.meter import Contender, refusing
from hopper_gemm.bench.text import print_message
from hopper_gemm.bench.workloads import Tensors

CUDNN, FLASH, OURS = "cuDNN", "FlashAttention 4", op_commands.OURS


def contenders_of(work: Attention) -> dict[str, Contender]:
    """The peers that are installed and have a kernel for it, and then ours."""
    peers = {}
    if suits_torch(work):
        peers[CUDNN] = pytorch(work, SDPBackend.CUDNN_ATTENTION)
    if module := flash_module():
        peers[FLASH] = _flash(work, module)
    return {name: refusing(run) for name, run in peers.items()} | {OURS: ours(work)}


def suits_torch(work: Attention) -> bool:
    """Otherwise PyTorch's function needs a dense mask, which would be no fair race."""
    return not (work.window or work.shortest or _is_lower_right(work))


@functools.cache
def flash_module() -> Any:
    """None, and a line that says so, where FlashAttention 4 does not import."""
    try:
        return importlib.import_module("flash_attn.cute")
    except Exception as error:  # under a DSL that it does not know, this may be anything
        print_message(f"{FLASH} is skipped: {error}. Run: pip install --pre flash-attn-4")
        return None


def ours(work: Attention) -> Contender:
    options: dict[str, Any] = {"enable_gqa": True, "window": work.window}
    if _is_lower_right(work):
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        options["attn_mask"] = causal_lower_right(work.shape.m, work.shape.n)
    else:
        options["is_causal"] = _is_masked(work)

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Any:
        ends, longest = work.ends, work.shape.m
        return hg.varlen_attention(query, key, value, ends, ends, longest, longest, **options)

    dense = _heads_first(functools.partial(hg.scaled_dot_product_attention, **options))
    return _step(work, packed if work.shortest else dense)


def pytorch(work: Attention, backend: SDPBackend) -> Contender:
    """With this one backend allowed, it raises where it would have fallen back on another."""
    options: dict[str, Any] = {
        "is_causal": _is_masked(work),
        "enable_gqa": work.heads != work.key_heads,
    }

    def attend(*tensors: Any) -> Any:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*tensors, **options)

    return _step(work, _heads_first(attend))


def _flash(work: Attention, module: Any) -> Contender:
    """Its backward is the default one, which is its fastest, and whose bits may vary."""
    options: dict[str, Any] = {"causal": _is_masked(work)}
    if work.window:
        options["window_size"] = (work.window - 1, 0)
    if work.shape.m < work.shape.n and not work.has_backward:
        options["num_splits"] = 0  # its own choice; the default forbids it to split the keys

    def attend(*tensors: Tensor) -> Any:
        if not work.shortest:
            return module.flash_attn_func(*tensors, **options)[0]
        return module.flash_attn_varlen_func(
            *tensors,
            cu_seqlens_q=work.ends,
            cu_seqlens_k=work.ends,
            max_seqlen_q=work.shape.m,
            max_seqlen_k=work.shape.n,
            **options,
        )[0]

    return _step(work, attend)


def _is_masked(work: Attention) -> bool:
    """A lone causal query sees every key, but for a window."""
    return work.is_causal and (work.shape.m > 1 or work.window is not None)


def _is_lower_right(work: Attention) -> bool:
    return _is_masked(work) and work.shape.m != work.shape.n


def _heads_first(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def _step(work: Attention, attend: Callable[..., Tensor]) -> Contender:
    def with_backward(*tensors: Tensor) -> Tensors:
        leaves = [x.detach().requires_grad_() for x in tensors[:3]]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, tensors[3])

    return with_backward if work.has_backward else lambda *tensors: (attend(*tensors),)
