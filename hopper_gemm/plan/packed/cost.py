"""How long a product with a packed weight takes, closely enough to rank configs.

Decoding and WGMMA hardly overlap on an SM, so even with few tokens its consumers may bind a call.
The model therefore counts the work of the busiest SM, beside the bytes from DRAM. Its problems are
swapped: M is the weight's rows, and N the tokens.
"""

import math
from typing import NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config, cluster_of
from hopper_gemm.plan.gemm.grid import most_cluster_splits, resident_workers, split_remainder
from hopper_gemm.plan.gemm.groups import used_groups
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.integers import ceil_div


class Rates(NamedTuple):
    """Fitted to timings on an H100. Times are in microseconds."""

    launch: float = 1.7
    overlap: float = 0.695  # saved where the next call's CTAs fit beside this one's
    decoding: float = 0.000901  # of one K of a slab
    of_8_bits: float = 1.49  # times that
    multiplying: float = 1.39e-5  # the same, for each token
    step: float = 0.0395  # of a CTA, whatever its K
    alone: float = 1.38  # times both, where a consumer has no other to fill its gaps
    sharing: float = 0.000515  # more for each token, where two CTAs on an SM each load the tokens
    two_slabs: float = 0.943  # times both, where it has two slabs
    filling: float = 5.06e-5  # TMA's time for each item past the last token
    dram_efficiency: float = 0.814
    # An epilogue. A rate that ends in `sum` is for each sum of a tile.
    tile: float = 0.322
    tile_sum: float = 6.35e-6
    # Stream-K's fixup.
    cluster_fixup: float = 0.496
    cluster_sum: float = 7.49e-5
    workspace_fixup: float = 1.07
    workspace_sum: float = 1.14e-5
    workspace_traffic: float = 1.25e-6  # of each sum of every split
    uneven: float = 0.922  # more, where a worker's share may lie in two tiles
    uneven_sum: float = 0.000142
    split: float = 0.047
    split_sum: float = 2.74e-5
    # For each doubling of a cluster, at the power limit.
    multicast: float = 0.983  # times the whole
    cluster_launch: float = 0.3


RATES = Rates()


def time(
    problem: Problem, spec: GemmSpec, config: Config, card: Card, rates: Rates = RATES
) -> float:
    """The call's time. A cluster has one column."""
    assert spec.decoding is not None
    (rows, _), used, sums = cluster_of(config), used_weights(problem), spec.tile_m * spec.tile_n
    across: float = ceil_div(problem.n, spec.tile_n)
    if problem.grouping:  # a group ends half a tile short, on average
        across = max(1, problem.n / used / spec.tile_n + 0.5)
    blocks = math.ceil(used * across) * ceil_div(problem.m, spec.out_rows * rows)
    workers = config.workers or resident_workers(card, config.sms, rows, hybrid=True)[1]
    steps = ceil_div(problem.k, spec.tile_k)
    most_splits = min(config.max_splits or steps, steps) if config.stream_k else 1
    waves, remainder = divmod(blocks, workers)
    last_workers = split_remainder(blocks, workers, most_splits, steps)[1] or remainder
    splits = last_workers / remainder if remainder else 1.0

    busy = waves * steps * _step(spec, ceil_div(workers * rows, card.sms), rates)
    if remainder:
        sharing = ceil_div(last_workers * rows, card.sms)
        busy += math.ceil(steps / splits) * _step(spec, sharing, rates)
    if problem.grouping is None and across > 1:  # the tiles at the edge hold the call up
        past = min(-problem.n % spec.tile_n, spec.tile_n // rows) * spec.tile_k * rates.filling
        delay = max(0, past - _step(spec, 1, rates))
        busy += delay * steps * max(1 / splits, blocks / workers / across)
    weight_bytes = used * problem.m * spec.a.parts * problem.k * spec.decoding.bits / 8
    reading = weight_bytes / (card.dram_bytes_per_second / 1e6 * rates.dram_efficiency)

    total = rates.launch + (busy**6 + reading**6) ** (1 / 6)
    total += (waves + bool(remainder)) * (rates.tile + sums * rates.tile_sum)
    if spec.ctas_per_sm == 2:
        total -= rates.overlap * min(1, 2 - (workers if waves else last_workers) / card.sms)
    if splits > 1:
        fits = not waves and splits <= most_cluster_splits(spec, card, rows, blocks)
        total += _fixup(sums, splits, last_workers * rows, fits and splits.is_integer(), rates)
    doublings = math.log2(rows)
    return float(total * rates.multicast**doublings + rates.cluster_launch * doublings)


def used_weights(problem: Problem) -> float:
    """One, or the experts that are likely to have a token."""
    return used_groups(problem.batch, problem.n) if problem.grouping else 1


def _step(spec: GemmSpec, ctas: int, rates: Rates) -> float:
    """A K step's time on an SM that has so many CTAs."""
    assert spec.decoding is not None
    each = rates.decoding * (rates.of_8_bits if spec.decoding.bits == 8 else 1)
    each = (each + rates.multiplying * spec.tile_n) * (rates.two_slabs if spec.slabs == 2 else 1)
    step = rates.step + each * spec.tile_k * spec.tile_m / WGMMA_ROWS
    if ctas > 1:
        return step * ctas * (1 + rates.sharing * spec.tile_n)
    return step * (rates.alone if spec.consumers == 1 else 1)


def _fixup(sums: int, splits: float, ctas: int, in_cluster: bool, rates: Rates) -> float:
    adding = splits * (rates.split + sums * rates.split_sum)
    if in_cluster:
        return adding + rates.cluster_fixup + sums * rates.cluster_sum
    moving = rates.workspace_fixup + sums * (rates.workspace_sum + ctas * rates.workspace_traffic)
    return adding + moving + (rates.uneven + sums * rates.uneven_sum) * bool(splits % 1)
