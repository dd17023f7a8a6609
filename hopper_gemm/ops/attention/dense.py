"""`scaled_dot_product_attention`."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.checks import check_broadcast, check_flag, check_tensor
from hopper_gemm.ops.attention import checks
from hopper_gemm.ops.attention.operators import attend
from hopper_gemm.ops.attention.request import Inputs
from hopper_gemm.ops.pytorch.autocast import autocast


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: checks.WindowArgument = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`F.scaled_dot_product_attention` in bf16 or fp16, with the same bits each time.

    A query that may see no key gives zeros. The arguments past `enable_gqa` are ours.

    Args:
        attn_mask: bool, or added to the scores; or PyTorch's `causal_lower_right` or
            `causal_upper_left`. It may go with `is_causal` and `window`, and takes no gradient.
        dropout_p: must be 0.
        window: a query sees the keys that are fewer than so many places from it. Or a pair: how
            many it sees to its left and to its right, with None or -1 for all.
        softcap: scores become `softcap * tanh(scores / softcap)`, before any mask.
        sinks: (heads,). Each head's softmax has this further score, which has no value.
        return_lse: also return each row's log-sum-exp, in fp32, which has a gradient too.
    """
    query, key, value = checks.operands(query, key, value)
    check_flag("enable_gqa", enable_gqa)
    check_flag("return_lse", return_lse)
    if dropout_p != 0:
        raise NotImplementedError(
            f"dropout_p is {dropout_p!r}. Pass 0, or use PyTorch's attention."
        )
    leading = _leading_shape(query, key, value, enable_gqa)
    options = checks.options_of(query.shape[-1], scale, softcap, window, is_causal)
    scores_shape = (*leading, query.shape[-2], key.shape[-2])
    if attn_mask is not None and (corner := _causal_corner(attn_mask, scores_shape)):
        attn_mask, options = None, options._replace(right=0, is_lower_right=corner == "LOWER_RIGHT")
    batch, heads = leading[:-1], leading[-1] if leading else 1
    key_heads = (
        math.lcm(_heads(key), _heads(value)) if _heads(key) != _heads(value) else _heads(key)
    )
    inputs = Inputs(
        _in_four(query, batch, heads),
        _in_four(key, batch, key_heads),
        _in_four(value, batch, key_heads),
        checks.sinks_of(sinks, heads, query.device),
        None if attn_mask is None else _mask_of(attn_mask, query, scores_shape),
    )
    out, lse = attend(inputs, options)
    if len(leading) != 2:
        out, lse = out.view(*leading, *out.shape[2:]), lse.view(*leading, lse.shape[2])
    return (out, lse) if return_lse else out


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's shape, up to its heads."""
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise RuntimeError(f"{checks.shapes(query, key, value)}. Pass (..., heads, length, size).")
    checks.check_sizes(query, key, value, -2)
    shape = tuple(query.shape[:-2])
    for tensor in (key, value):
        own = tuple(tensor.shape[:-2])
        if enable_gqa and own and own[-1] and _heads(query) % own[-1] == 0:
            own = (*own[:-1], _heads(query))
        if own == shape:
            continue
        rank = max(len(own), len(shape))
        pairs = list(zip(*((1,) * (rank - len(x)) + x for x in (shape, own)), strict=True))
        if any(first != second and first != 1 and second != 1 for first, second in pairs):
            raise RuntimeError(
                f"{checks.shapes(query, key, value)}. Make all but their last two sizes broadcast; "
                "with enable_gqa=True, the heads of key and value need only divide those of query."
            )
        shape = tuple(second if first == 1 else first for first, second in pairs)
    return shape


def _in_four(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """As (batch, heads, length, size)."""
    if tensor.dim() == 4 and tuple(tensor.shape[:2]) == (*batch, heads):
        return tensor
    if _heads(tensor) != 1 and _heads(tensor) != heads:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
    matrix = tensor.shape[-2:]
    return tensor.expand(*batch, heads, *matrix).reshape(math.prod(batch), heads, *matrix)


def _causal_corner(mask: Any, scores_shape: tuple[int, ...]) -> str:
    """The name of its variant, if this is PyTorch's `CausalBias`. That module is slow to import."""
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(mask, module.CausalBias):
        return ""
    if (mask.seq_len_q, mask.seq_len_kv) != scores_shape[-2:]:
        raise RuntimeError(
            f"attn_mask is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys. Make it for "
            f"{scores_shape[-2]} and {scores_shape[-1]}."
        )
    return str(mask.variant.name)


def _mask_of(mask: Tensor, query: Tensor, scores_shape: tuple[int, ...]) -> Tensor:
    mask = autocast(mask)
    check_tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) or mask.device != query.device:
        raise RuntimeError(
            f"attn_mask is {mask.dtype} on {mask.device}. Pass torch.bool, torch.float32 or "
            f"{query.dtype}, on {query.device}."
        )
    if mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "attn_mask requires a gradient, and gets none. Detach it, or use PyTorch's attention."
        )
    check_broadcast("attn_mask", mask, scores_shape)
    if len(scores_shape) > 4 and math.prod(mask.shape[:-3]) != 1:
        return _in_four(mask, scores_shape[:-3], _heads(mask))
    return torch.reshape(mask, (1, 1, 1, 1, *mask.shape)[-4:])
