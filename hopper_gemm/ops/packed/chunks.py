"""Packing a weight a few rows at a time, so that temporary tensors stay small beside it."""

import itertools
from collections.abc import Callable, Sequence

import torch

from hopper_gemm.formats.base import Rounded
from hopper_gemm.gemm.packed import Packed, padded_count
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.packed.packing import Packing

CHUNK_ELEMENTS = 1 << 20

Rows = tuple[slice, ...]  # an index: of the experts, if there are any, and of N


def pack_in_chunks(
    shape: Sequence[int], packing: Packing, dtype: torch.dtype, read: Callable[[Rows], Rounded]
) -> Packed:
    """A new weight. `read` gives some rows' codes, and their scales as rows x groups.

    Each chunk starts at a multiple of 16 rows.
    """
    *experts, count, depth = shape
    none = Packed.of(*read((slice(0, 0),) * (len(shape) - 1)), packing, dtype)  # for its dtypes
    by_group = (*experts, packing.groups, padded_count(count))
    whole = none._replace(
        codes=none.codes.new_empty(*experts, count, none.codes.shape[-1]),
        scales=none.scales.new_zeros(by_group),
        zeros=None if none.zeros is None else none.zeros.new_zeros(by_group),
    )
    if whole.codes.is_meta or depth == 0:
        return whole
    step = padded_count(ceil_div(CHUNK_ELEMENTS, depth))
    for *indices, begin in itertools.product(*map(range, experts), range(0, count, step)):
        expert, rows = [slice(index, index + 1) for index in indices], slice(begin, begin + step)
        chunk = Packed.of(*read((*expert, rows)), packing, dtype)
        whole.codes[*expert, rows] = chunk.codes
        whole.scales[*expert, :, rows] = chunk.scales
        if whole.zeros is not None and chunk.zeros is not None:
            whole.zeros[*expert, :, rows] = chunk.zeros
    return whole
