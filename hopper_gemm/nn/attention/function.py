"""The function that the registry of `transformers` has under our name."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from hopper_gemm.nn.attention import rules
from hopper_gemm.nn.attention.mask import Mask
from hopper_gemm.nn.attention.masking import registered_mask
from hopper_gemm.nn.attention.view import OURS, ConfigView, refusal
from hopper_gemm.nn.obstacles import is_ordinary, plain_obstacle
from hopper_gemm.ops.attention import checks
from hopper_gemm.ops.attention.operators import attend
from hopper_gemm.ops.attention.request import Inputs, Options
from hopper_gemm.ops.pytorch.autocast import dtype_under_autocast
from hopper_gemm.ops.pytorch.dispatch import needs_grad


def register() -> None:
    AttentionInterface.register(OURS, registered_attention)
    AttentionMaskInterface.register(OURS, registered_mask)


def registered_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What the family's default function would return, by our kernels wherever they can."""
    view, mask = getattr(module, "config", None), attention_mask
    if not isinstance(view, ConfigView):
        raise refusal()
    is_sdpa = view._layer.default == "sdpa"
    if isinstance(mask, Mask) and (
        mask.may_be_edited() or mask.shape != (query.shape[0], 1, query.shape[2], key.shape[2])
    ):
        mask = mask.tensor()
    if (
        args
        or not _takes_keywords(view, kwargs)
        or (not is_sdpa and rules.eager_obstacle(module, view._layer))
        or not _takes_operands(query, key, value)
        or not _takes_mask(mask, query, key, value, is_sdpa)
    ):
        own = ALL_ATTENTION_FUNCTIONS["sdpa"] if is_sdpa else rules.current(view._layer.eager)
        mask = mask.tensor() if isinstance(mask, Mask) else mask
        return own(module, query, key, value, mask, *args, **kwargs)

    # Given no mask, sdpa goes by the module, and an eager function lets every query see every key.
    is_causal = False
    if is_sdpa and mask is None and query.shape[2] > 1:
        asked = kwargs.get("is_causal")
        is_causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    scale, cap = kwargs.get("scaling"), kwargs.get("softcap")
    options = checks.options_of(query.shape[3], scale, cap, None, is_causal)
    sinks = checks.sinks_of(kwargs.get("s_aux"), query.shape[1], query.device)
    inputs = Inputs(*checks.operands(query, key, value), sinks)
    return attend_under(mask, inputs, options), None


def attend_under(mask: Mask | Tensor | None, inputs: Inputs, options: Options) -> Tensor:
    """The result, as (batch, queries, heads, size)."""
    batch, heads, queries, _ = inputs.query.shape
    if isinstance(mask, Mask):
        inputs, options = mask.applied(inputs, options)
    else:
        inputs = inputs._replace(mask=mask)
    out = attend(inputs, options)[0].transpose(1, 2).contiguous()
    return out.view(batch, queries, heads, out.shape[3])


def _takes_keywords(view: ConfigView, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("dropout") or kwargs.get("position_bias") is not None:
        return False
    if kwargs.get("output_attentions", getattr(view._config, "output_attentions", False)):
        return False
    if isinstance(kwargs.get("scaling"), Tensor):
        return False
    sinks = kwargs.get("s_aux")
    if view._layer.default == "sdpa":  # which has neither a cap nor sinks
        return kwargs.get("softcap") is None and sinks is None and not rules.sdpa_obstacle()
    return kwargs.get("scaling") is not None and (sinks is None or is_ordinary(sinks))


def _takes_operands(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if plain_obstacle(query) or rules.operand_obstacle(query):
        return False
    dtype = dtype_under_autocast(query)
    for x in (query, key, value):
        if not is_ordinary(x) or x.dim() != 4 or dtype_under_autocast(x) is not dtype:
            return False
    return (
        key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and query.shape[1] % key.shape[1] == 0
        and not rules.size_obstacle(key.shape[3], value.shape[3])
    )


def _takes_mask(mask: Any, query: Tensor, key: Tensor, value: Tensor, is_sdpa: bool) -> bool:
    if mask is None or isinstance(mask, Mask):
        return True
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.device != query.device:
        return False
    if mask.requires_grad and torch.is_grad_enabled():
        return False
    # For a row that is hidden wholly by a finite number, our gradients are sdpa's and not eager's.
    if not is_sdpa and needs_grad(query, key, value):
        return False
    for size, whole in zip(mask.shape, (*query.shape[:3], key.shape[2]), strict=True):
        if size != 1 and size != whole:
            return False
    if mask.dtype is torch.bool:
        return is_sdpa  # an eager function adds it to the scores, as ones and zeros
    return mask.dtype in (torch.float32, dtype_under_autocast(query))
