"""What the classifier's kernels are compiled for, and how a row is divided over a cluster."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SHORT_NAMES
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div

VECTOR_BYTES = 16
THREAD_VECTORS = 8  # that a thread keeps in registers: 32 of the 64 that it may have
MAX_WARPS = 32
MAX_CTAS = 8
TOKEN_WARPS = 8  # in a CTA of the kernels that give each token a warp
_FEW_WARPS = 5  # several such CTAs share an SM, so that some load while the others compute
_PREFETCH_BYTES = 3 << 20  # from 1 to 4 MiB it gains 2%; at 12, L2 drops rows before their turn

# The shift of a row's exponentials starts this far above its target's logit. In fp32's range, which
# is bf16's too, that leaves room for logits from 47 below the target's to far above it.
HEADROOM = 40.0
MAX_DISTANCE = 45.0  # from a row's maximum to its shift; past that, the row is computed again
LOWEST_SHIFT = -1e30
SMALLEST_SUM = 2.0**-126  # of a row's exponentials: no less than any that was flushed to zero
SMALLEST_SHARE = 2.0**-24  # of a row's factor, over what its target's gradient needs


@dataclass(frozen=True)
class SoftmaxSpec:
    """A pass over logits. It summarises each row, or writes its gradient, or does both at once."""

    dtype: str
    summarizes: bool
    differentiates: bool
    is_clustered: bool = False
    has_total: bool = False  # for label smoothing
    has_weights: bool = False  # in that total
    writes_probabilities: bool = False

    @property
    def name(self) -> str:
        return "_".join(["softmax", SHORT_NAMES[self.dtype], *_true_fields(self)])

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def vector_items(self) -> int:
        return VECTOR_BYTES // self.item_bytes


@dataclass(frozen=True)
class TargetLogitsSpec:
    """The kernel that computes each token's logit for its target."""

    dtype: str
    is_aligned: bool  # both operands' rows are whole vectors

    @property
    def name(self) -> str:
        return "_".join(["target_logits", SHORT_NAMES[self.dtype], *_true_fields(self)])


@dataclass(frozen=True)
class RowTotalsSpec:
    """The kernel that adds up each row's partial results."""

    name = "row_totals"


@dataclass(frozen=True)
class PlainLossSpec:
    """The kernel that reduces a plain loss, and finds its gradient for each token."""

    name = "plain_loss"


@dataclass(frozen=True)
class ScaleTokensSpec:
    """The kernel that finds each token's factor for the backward GEMMs."""

    dtype: str
    is_aligned: bool

    @property
    def name(self) -> str:
        return "_".join(["scale_tokens", SHORT_NAMES[self.dtype], *_true_fields(self)])


@dataclass(frozen=True)
class RescaleSpec:
    """The kernel that multiplies a tensor by one number on the device."""

    source_dtype: str
    dtype: str

    @property
    def name(self) -> str:
        return f"rescale_{SHORT_NAMES[self.source_dtype]}_{SHORT_NAMES[self.dtype]}"


class RowPartition(NamedTuple):
    """How the softmax kernel divides one row among CTAs, warps and iterations."""

    ctas: int
    warps: int  # of each
    iterations: (
        int  # above 1 only past 1 MiB, where a row no longer fits in its cluster's registers
    )
    ahead: int  # rows, from this one to the one that it prefetches

    @staticmethod
    @functools.lru_cache
    def of(vocab: int, dtype: str) -> "RowPartition":
        """The partition of a row of `vocab` logits."""
        row_bytes = vocab * ITEM_BYTES[dtype]
        warps = ceil_div(row_bytes, VECTOR_BYTES * THREAD_VECTORS * WARP)
        ctas = min(MAX_CTAS, ceil_div(warps, _FEW_WARPS))
        iterations = ceil_div(warps, ctas * MAX_WARPS)
        return RowPartition(
            ctas, ceil_div(warps, ctas * iterations), iterations, _PREFETCH_BYTES // row_bytes
        )


def _true_fields(spec: object) -> list[str]:
    """The last word of each of a spec's flags that is set, for its name."""
    return [name.split("_")[-1] for name, value in vars(spec).items() if value is True]
