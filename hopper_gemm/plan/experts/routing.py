"""The specs of the two kernels, and their sizes."""

from dataclasses import dataclass

from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.hardware import WARP

MOST_SORT_READS = 1 << 25  # each expert's CTA reads every id, so more are left to a radix sort
SUM_THREADS = 128  # of a CTA. Each takes 16 bytes of a token.


@dataclass(frozen=True)
class SortSpec:
    """All that the kernel which sorts tokens by expert is compiled for."""

    id_bytes: int
    turn: int  # pairs that a warp loads at once

    @staticmethod
    def of(id_bytes: int, pairs: int) -> "SortSpec":
        """With a thread for each pair, short code ends soonest."""
        return SortSpec(id_bytes, WARP if pairs <= WARP * WARP else 8 * WARP)

    @property
    def name(self) -> str:
        return f"sort_by_expert_i{8 * self.id_bytes}_{self.turn}"


@dataclass(frozen=True)
class SumSpec:
    """All that the kernel which sums each token's experts is compiled for."""

    dtype: str
    weight_dtype: str  # "" where every weight is 1
    is_aligned: bool  # a token is whole 16 bytes

    @property
    def name(self) -> str:
        weights = f"_{SHORT_NAMES[self.weight_dtype]}" if self.weight_dtype else ""
        return f"sum_experts_{SHORT_NAMES[self.dtype]}{weights}" + "_items" * (not self.is_aligned)
