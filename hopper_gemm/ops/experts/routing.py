"""Which rows of the experts' GEMMs belong to which token.

A *pair* is a token and one of its choices of expert. Sorted by expert, and within one by token, the
pairs are the rows. Dropped pairs follow the last expert's, and those with a bad id come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.plan.experts.routing import MOST_SORT_READS, SortSpec, SumSpec
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.call import addresses, launch_on


class Routing(NamedTuple):
    """All three are int32."""

    ends: Tensor  # of each expert's rows, and then of the dropped pairs
    tokens: Tensor  # of each row
    places: Tensor  # (tokens, top_k): each pair's row

    @staticmethod
    def empty(ids: Tensor, experts: int) -> "Routing":
        shapes = (experts + 1,), (ids.numel(),), ids.shape
        return Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))

    @staticmethod
    def of(ids: Tensor, experts: int) -> "Routing":
        """Sorts a matrix of ids. -1, and the number of experts, drop a pair."""
        routing, pairs = Routing.empty(ids, experts), ids.numel()
        if _runs_kernels(ids) and pairs * max(experts, 128) <= MOST_SORT_READS:
            ids, sizes = ids.contiguous(), (pairs, Divisor.of(ids.shape[1]), experts)
            kernel = SortSpec.of(ids.element_size(), pairs)
            launch_on(ids.get_device(), kernel, *sizes, *addresses(ids, *routing))
            return routing
        is_bad = (ids < -1) | (ids > experts)
        if ids.is_cpu and is_bad.any():
            raise IndexError(
                f"expert_ids holds {ids[is_bad][0]}, and there are {experts} experts. Use ids from "
                f"0 to {experts - 1}, and -1 or {experts} to drop one."
            )
        narrow = torch.int16 if experts < 1 << 14 else torch.int32  # fewer passes of a radix sort
        keys = ids.to(narrow).masked_fill(ids == -1, experts).masked_fill_(is_bad, experts + 1)
        keys, order = keys.flatten().sort(stable=True)
        each_key = torch.arange(experts + 1, dtype=narrow, device=ids.device)
        ends = torch.searchsorted(keys, each_key, right=True, out_int32=True)
        rows = torch.arange(pairs, dtype=torch.int32, device=ids.device)
        routing.places.view(-1).scatter_(0, order, rows)
        return Routing(ends, routing.tokens.copy_(order // max(1, ids.shape[1])), routing.places)

    @property
    def offs(self) -> Tensor:
        return self.ends[:-1]

    def by_row(self, of_pairs: Tensor) -> Tensor:
        """A column with each pair's value in its row."""
        rows = of_pairs.new_empty(of_pairs.numel())
        return rows.scatter_(0, self.places.flatten().long(), of_pairs.flatten()).unsqueeze(1)

    def weighted_sum(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Each token's sum of its contiguous `rows`, times their weights. A bad id gives NaN."""
        (tokens, top_k), width = self.places.shape, rows.shape[1]
        if not _runs_kernels(rows):
            terms = rows[self.places].float()
            terms = terms if weights is None else terms * weights.unsqueeze(2)
            return terms.where((self.places < self.ends[-2]).unsqueeze(2), 0).sum(1).to(rows.dtype)
        out = rows.new_empty(tokens, width)
        weights = None if weights is None else weights.contiguous()
        kernel = SumSpec(
            DTYPE_NAMES[rows.dtype],
            "" if weights is None else DTYPE_NAMES[weights.dtype],
            is_aligned=width * rows.element_size() % TMA_ALIGNMENT == 0,
        )
        tensors = addresses(rows, self.places, weights, self.ends[-2:], out)
        launch_on(rows.get_device(), kernel, tokens, top_k, width, *tensors)
        return out


def _runs_kernels(x: Tensor) -> bool:
    return (x.is_cuda or rehearsal.covers(x)) and x.numel() > 0
