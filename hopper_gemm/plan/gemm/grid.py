"""How blocks of tiles are dealt out over a card. Plans and the cost model both ask this."""

import functools

from hopper_gemm.plan.card import CLUSTER_SIZES, Card
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.integers import ceil_div

_MOST_CLUSTER_SPLITS = 8

# How a kernel is launched: the cluster's shape, real clusters, workers, and the most splits of K.
Grid = tuple[tuple[int, int], int, int, int]


def resident_workers(card: Card, sms: int | None, size: int, hybrid: bool) -> tuple[int, int]:
    """How many workers of `size` CTAs run at once as real clusters, and how many in all."""
    sms = min(sms or card.sms, card.sms)
    clusters = min(card.capacity(size), sms // size)
    if not hybrid or size <= 2:
        return clusters, clusters
    return clusters, max(clusters, min(sms, 2 * card.capacity(2)) // size)


def split_remainder(blocks: int, workers: int, max_splits: int, k_steps: int) -> tuple[int, int]:
    """How many blocks Stream-K splits, and among how many workers."""
    remainder = blocks % workers
    # The kernel divides `split_workers * k_steps`, so a K near the limit gets fewer workers.
    split_workers = min(workers, remainder * max_splits, (2**31 - 1) // k_steps)
    return (remainder, split_workers) if split_workers > remainder else (0, 0)


def most_cluster_splits(spec: GemmSpec, card: Card, size: int, blocks: int) -> int:
    """Into how many equal splits every block can be cut, with all of them in one cluster."""
    if spec.decoding:  # its planner alone puts two CTAs on an SM for the sake of splits
        blocks = ceil_div(blocks, spec.ctas_per_sm)
    largest = _largest_cluster(card.clusters, blocks) if spec.sums_fit_stages else 0
    return min(largest // size, _MOST_CLUSTER_SPLITS) or 1


@functools.lru_cache(maxsize=1024)
def _largest_cluster(capacities: tuple[int, ...], count: int) -> int:
    """The largest size of which so many fit at once. So do as many of any smaller size."""
    fitting = zip(CLUSTER_SIZES, capacities, strict=True)
    return max((size for size, capacity in fitting if capacity >= count), default=0)
