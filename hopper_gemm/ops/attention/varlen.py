"""`varlen_attention`."""

from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.checks import check_flag, check_tensor
from hopper_gemm.ops.attention import checks
from hopper_gemm.ops.attention.operators import attend
from hopper_gemm.ops.attention.request import Inputs


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    is_causal: bool = False,
    window: checks.WindowArgument = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """PyTorch's `varlen_attn`: attention within each of several sequences that lie end to end.

    A sequence's last query is level with its last key. Rows that belong to no sequence give zeros.

    Args:
        query, key, value: (rows, heads, size), in bf16 or fp16.
        cu_seq_q, cu_seq_k: int32. Where each sequence begins, and then the last one's end. They
            stay on the device. If they fall, or pass the rows, a GPU gives NaN everywhere.
        max_q, max_k: the longest sequence's queries and keys. Only the speed depends on them.
        return_aux: PyTorch's `AuxRequest(lse=True)` is `return_lse`.
        window_size: PyTorch's name for a `window` that is a pair. (-1, 0) is causal.
        seqused_k: int32. How many of each sequence's keys count, as in a cache that is not full.
        is_causal, window, softcap, sinks: as for `scaled_dot_product_attention`.
        return_lse: also return the log-sum-exp, as (heads, rows).
    """
    query, key, value = checks.operands(query, key, value)
    check_flag("enable_gqa", enable_gqa)
    check_flag("return_lse", return_lse)
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise TypeError(f"return_aux is {return_aux!r}. Pass an AuxRequest, or return_lse=True.")
    _check_shapes(query, key, value, enable_gqa)
    _check_lengths(query.device, cu_seq_q, cu_seq_k, seqused_k)
    for name, longest in (("max_q", max_q), ("max_k", max_k)):
        if not isinstance(longest, int | torch.SymInt):
            raise TypeError(f"{name} is a {type(longest).__name__}. Pass a Python integer.")
    if checks.sides_of("window_size", window_size) != checks.sides_of("window", None):
        if window is not None:
            raise ValueError("window and window_size are the same thing. Drop one.")
        window = window_size
    options = checks.options_of(query.shape[2], scale, softcap, window, is_causal)
    out, lse = attend(
        Inputs(
            query.transpose(0, 1).unsqueeze(0),
            key.transpose(0, 1).unsqueeze(0),
            value.transpose(0, 1).unsqueeze(0),
            checks.sinks_of(sinks, query.shape[1], query.device),
            query_ends=cu_seq_q,
            key_ends=cu_seq_k,
            used_keys=seqused_k,
        ),
        options._replace(is_lower_right=True, longest_queries=max_q, longest_keys=max_k),
    )
    out = out.squeeze(0).transpose(0, 1)
    return (
        (out, lse.squeeze(0)) if return_lse or (return_aux is not None and return_aux.lse) else out
    )


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if not query.dim() == key.dim() == value.dim() == 3 or key.shape[1] != value.shape[1]:
        raise RuntimeError(
            f"{checks.shapes(query, key, value)}. Pass (rows, heads, size), with as many heads in "
            "value as in key."
        )
    checks.check_sizes(query, key, value, 0)
    heads, key_heads = query.shape[1], key.shape[1]
    if heads != key_heads and not (enable_gqa and key_heads and heads % key_heads == 0):
        raise ValueError(
            f"query has {heads} heads and key has {key_heads}. Make them equal; or pass "
            "enable_gqa=True, with a multiple of the key's heads in query."
        )


def _check_lengths(
    device: torch.device, cu_seq_q: Tensor, cu_seq_k: Tensor, seqused_k: Tensor | None
) -> None:
    named = [("cu_seq_q", cu_seq_q, 0), ("cu_seq_k", cu_seq_k, 0)]
    for name, tensor, fewer in (
        named if seqused_k is None else [*named, ("seqused_k", seqused_k, 1)]
    ):
        check_tensor(name, tensor)
        if tensor.dtype is not torch.int32 or tensor.device != device:
            raise RuntimeError(
                f"{name} is {tensor.dtype} on {tensor.device}. Pass torch.int32, on {device}."
            )
        if tensor.dim() != 1 or not cu_seq_q.numel() or len(tensor) != len(cu_seq_q) - fewer:
            raise RuntimeError(
                f"{name} is {tuple(tensor.shape)}. For N sequences, give cu_seq_q and cu_seq_k "
                "N + 1 entries, and seqused_k N."
            )
