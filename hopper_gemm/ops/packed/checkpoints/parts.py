"""What checkpoints have in common: codes in words, groups, and an activation order."""

from collections.abc import Callable

import torch
from torch import Tensor

from hopper_gemm.formats import FORMATS
from hopper_gemm.formats.base import Rounded
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed.checks import check_shape, check_stored, is_within, packing_for
from hopper_gemm.ops.packed.chunks import Rows, pack_in_chunks
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.packed.packing import GROUP_STEP, Packing


def fields(words: Tensor, bits: int) -> Tensor:
    """Each word's fields of 4 or 8 bits, from the lowest, as uint8 along the last axis."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def words_for(count: int, bits: int) -> int:
    """The int32s that hold so many codes."""
    return ceil_div(count * bits, 32)


def check_bits(name: str, bits: int) -> None:
    if not isinstance(bits, int) or bits not in (4, 8):
        raise ValueError(f"{name} is {bits!r}. Use a checkpoint of 4 or 8 bits.")


def grouping(
    format: str, depth: int, groups: int, group_size: int | None, name: str, g_idx: Tensor | None
) -> Packing:
    """The packing of a weight whose scales, `name`, have so many groups."""
    if group_size is None:
        group_size = _inferred_size(depth, groups, name, g_idx)
        if group_size < depth and group_size % GROUP_STEP:
            raise ValueError(
                f"{name} is for groups of {group_size}, with K = {depth}. Use a checkpoint in "
                f"groups of a multiple of {GROUP_STEP}, or in whole rows."
            )
    packing = packing_for(format, group_size, depth)
    if packing.groups != groups:
        raise ValueError(
            f"{name} has {groups} groups for each row, and K = {depth} in groups of "
            f"{packing.group_size} makes {packing.groups}. Pass the tensors of one layer, and the "
            "group_size of the checkpoint's config."
        )
    return packing


def _inferred_size(depth: int, groups: int, name: str, g_idx: Tensor | None) -> int:
    """Without `g_idx`, groups either divide a row, or are a power of two with a short one last."""
    if groups <= 1 or depth == 0:
        return max(depth, 1)
    if g_idx is not None and not g_idx.is_meta:
        first = int((g_idx == 0).sum())
        if first > 0 and first % GROUP_STEP == 0 and ceil_div(depth, first) == groups:
            return first
    even, power = ceil_div(depth, groups), 1 << (ceil_div(depth, groups) - 1).bit_length()
    sizes = {power} if ceil_div(depth, power) == groups else set()
    if depth % groups == 0 and (even % 16 == 0 or not sizes):  # nobody prefers 100 to 128
        sizes.add(even)
    if len(sizes) != 1:
        raise ValueError(
            f"{name} has {groups} groups for each row, which does not tell their size with K = "
            f"{depth}. Pass the group_size of the checkpoint's config."
        )
    return sizes.pop()


def check_group_indices(
    name: str, g_idx: Tensor, weight_name: str, depth: int, device: torch.device
) -> None:
    check_stored(name, g_idx, (torch.int32, torch.int64), device)
    check_shape(name, g_idx, (depth,), f"a {weight_name} with K = {depth}")


def order_of(name: str, g_idx: Tensor | None, scales_name: str, packing: Packing) -> Tensor | None:
    """The order of the columns that makes each group contiguous. None if they are already."""
    if g_idx is None:
        return None
    in_order = torch.arange(packing.depth, device=g_idx.device) // packing.group_size
    groups, order = g_idx.sort(stable=True)
    if not is_within(groups - in_order, 0, 0):
        raise ValueError(
            f"{name} does not put {packing.group_size} columns in each of the {packing.groups} "
            f"groups of {scales_name}. Pass the tensors of one layer, and the group_size of the "
            "checkpoint's config."
        )
    return None if not g_idx.is_meta and torch.equal(g_idx, groups) else order.int()


def repack(
    codes_of: Callable[[Rows], Tensor],
    scales: Tensor,
    packing: Packing,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
) -> Packed:
    """A weight from some rows' codes, in its own order, and N x groups of the other tensors."""
    scales, usual = scales.detach(), FORMATS[packing.format].zero or 0
    if zeros is not None and not zeros.is_meta and is_within(zeros, usual, usual):
        zeros = None  # a symmetric checkpoint's: the weight is smaller and faster without them

    def read(rows: Rows) -> Rounded:
        codes = codes_of(rows)[..., : packing.depth]
        in_order = codes if order is None else codes.index_select(-1, order)
        return Rounded(in_order, scales[rows], None if zeros is None else zeros[rows])

    dtype = scales.dtype if scales.is_floating_point() else torch.bfloat16
    shape = (*scales.shape[:-1], packing.depth)
    return pack_in_chunks(shape, packing, dtype, read)._replace(order=order)
