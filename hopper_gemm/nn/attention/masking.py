"""Makes a `Mask` where `transformers` would make a dense one.

The stock `create_*_mask` still asks the cache for the sizes and offsets. It is shown a stand-in of
the config, which sends it to `registered_mask`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from hopper_gemm.nn.attention import rules
from hopper_gemm.nn.attention.mask import Mask, Pattern
from hopper_gemm.nn.attention.view import IMPLEMENTATION, OURS, refusal
from hopper_gemm.nn.lazy.stand_in import StandIn
from hopper_gemm.nn.obstacles import plain_obstacle
from hopper_gemm.nn.probing import code
from hopper_gemm.plan.attention.mask import UNBOUNDED

Function = Callable[..., Any]

_NAMES = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
)
_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")
_TABLE = "LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING"

# Early releases describe the queries by a tensor of positions. They keep their own masks.
_HAS_OFFSETS = "q_offset" in inspect.signature(masking_utils.sdpa_mask).parameters
CREATORS = {name: getattr(masking_utils, name) for name in _NAMES if _HAS_OFFSETS}


@functools.cache
def creators(default: str, has_own_positions: bool = False) -> dict[str, Function]:
    """Ours for each of `CREATORS`. A model's own positions count up, so they are never packed."""
    return {name: _creator(stock, default, has_own_positions) for name, stock in CREATORS.items()}


@functools.cache
def creator_for_generate(default: str) -> Function:
    """Ours for `create_masks_for_generate`, which runs ahead of a step with a static cache."""
    ours = creators(default)
    by_stock = {CREATORS[name]: creator for name, creator in ours.items()}
    table = {
        kind: by_stock.get(stock, stock) if callable(stock) else stock
        for kind, stock in getattr(masking_utils, _TABLE).items()
    }
    return code.with_globals(masking_utils.create_masks_for_generate, {**ours, _TABLE: table})


def _creator(stock: Function, default: str, has_own_positions: bool) -> Function:
    names = list(inspect.signature(stock).parameters)

    def create(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        config, x, padding = given["config"], given["inputs_embeds"], given.get("attention_mask")
        if isinstance(padding, Mask):
            return padding
        if (
            config._attn_implementation != default
            or any([given.get(name) is not None for name in _OVERLAYS])  # noqa: C419
            or (padding is not None and padding.ndim != 2)
            or plain_obstacle(x)
            or rules.operand_obstacle(x)
        ):
            return stock(*args, **kwargs)
        cache = given.get("cache", given.get("past_key_values"))
        # As in `transformers`, only these may be packed; and not where the config lifts causality.
        may_pack = padding is None and cache is None
        may_pack = may_pack and (
            "causal" not in stock.__name__ or getattr(config, "is_causal", True)
        )
        positions = given.get("position_ids") if may_pack else None
        parts = {
            IMPLEMENTATION: OURS,
            "default_attention": default,
            "packed_positions": positions,
            "has_own_positions": has_own_positions,
        }
        return stock(**given | {"config": StandIn(config, parts)})

    return create


def registered_mask(*, config: Any = None, **call: Any) -> Any:
    """The function that the registry of masks has under our name."""
    if not isinstance(config, StandIn):
        raise refusal()
    is_sdpa, device = config.default_attention == "sdpa", torch.device(call["device"])
    batch, queries, keys = call["batch_size"], call["q_length"], call["kv_length"]
    is_causal = "allow_is_bidirectional_skip" not in call
    may_skip = call["allow_is_causal_skip" if is_causal else "allow_is_bidirectional_skip"]
    padding, positions = call["attention_mask"], config.packed_positions
    if positions is not None and config.has_own_positions and is_tracing(positions):
        positions, may_skip = None, True  # while it is traced, `transformers` expects the worst
    if may_skip:  # which it never may for packed sequences
        positions = None
    # The number of packed sequences is a shape, so a graph cannot depend on it.
    cannot_pack = positions is not None and (not _is_readable(positions) or queries != keys)
    if cannot_pack or not keys or (padding is not None and padding.shape[0] != batch):
        stock = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[config.default_attention]
        return stock(config=config._module, **call)

    pattern = _window(call.get("local_size"), is_causal)
    diagonal = call["q_offset"] - call["kv_offset"]
    kept, has_gaps = _kept_keys(padding, keys, call["kv_offset"], may_skip)
    is_level = not isinstance(diagonal, Tensor) and diagonal == keys - queries
    sees_all = pattern == Pattern()
    ends = None if positions is None else _ends(positions.to(device).expand(batch, -1))
    if ends is not None and len(ends) > batch + 1:
        pattern = pattern._replace(ends=ends, longest=int(ends.diff().max()))
    elif kept is not None or not (may_skip and (is_level or sees_all)):
        every = torch.ones(batch, keys, dtype=torch.bool, device=device)
        pattern = pattern._replace(
            bounds=_bounds(every if kept is None else kept, diagonal, queries, is_causal),
            kept=kept[:, None, None] if kept is not None and has_gaps else None,
        )
    elif sees_all or (pattern.left == UNBOUNDED or keys < call["local_size"]):
        # Where the stock function is given no mask, it must be given none if it has to step in.
        is_plain = is_sdpa and (queries == 1 or queries == keys) if is_causal else True
        if is_plain:
            return None
    return Mask(
        pattern, (batch, 1, queries, keys), torch.bool if is_sdpa else call["dtype"], device
    )


def _window(size: int | None, is_causal: bool) -> Pattern:
    if is_causal:
        return Pattern(UNBOUNDED if size is None else min(size - 1, UNBOUNDED), 0)
    return Pattern() if size is None else Pattern(min(size, UNBOUNDED), min(size, UNBOUNDED))


def _is_readable(x: Tensor) -> bool:
    """Whether the host may wait for its values."""
    return not is_tracing(x) and not x.is_meta


def _kept_keys(
    padding: Tensor | None, keys: int, offset: int, may_skip: bool
) -> tuple[Tensor | None, bool]:
    """Which keys are not padding, or None for all; and whether there may be gaps among them."""
    if padding is None:
        return None, False
    kept = masking_utils.prepare_padding_mask(padding, keys, offset)[:, offset : offset + keys]
    if not _is_readable(kept):
        return kept, True
    # One wait in a forward pass, as sdpa's mask has, spares every layer from reading the mask.
    runs = kept[:, 0] + (kept[:, 1:] & ~kept[:, :-1]).sum(1)
    is_whole, has_gaps = torch.stack([kept.all(), (runs > 1).any()]).tolist()
    return None if is_whole and may_skip else kept, has_gaps


def _bounds(kept: Tensor, diagonal: Tensor | int, queries: int, is_causal: bool) -> Tensor:
    keys = kept.shape[1]
    columns = torch.arange(keys, device=kept.device)
    # Not a view: a static cache adds to its length in place.
    level = columns.new_zeros(kept.shape[0]) + diagonal
    end = torch.where(kept, columns + 1, 0).amax(1)
    if is_causal:  # so the empty part of a static cache is not read
        end = end.minimum(level + queries)
    first = torch.where(kept, columns, keys).amin(1).minimum(end)
    return torch.stack([first, end, level], 1).int()


def _ends(positions: Tensor) -> Tensor:
    """A sequence begins with each row, and wherever the positions do not go up by one."""
    begins = functional.pad(positions.diff() != 1, (1, 0), value=True).flatten()
    return functional.pad(begins, (0, 1), value=True).nonzero().flatten().int()
