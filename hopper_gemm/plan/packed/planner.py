"""Chooses the config of a product with a packed weight, which is always swapped.

Decoding and WGMMA hardly overlap on an SM, so even with few tokens its consumers may bind a call.
The cost model therefore counts the work of the busiest SM, beside the bytes from DRAM.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config, cluster_of
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.grid import most_cluster_splits, resident_workers, split_remainder
from hopper_gemm.plan.gemm.groups import used_groups
from hopper_gemm.plan.gemm.outputs import epilogue_spec
from hopper_gemm.plan.gemm.plan import check_sizes, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.plan.gemm.tilings import has_room
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.integers import ceil_div

# Rows of the weight, tokens, and K. Tiles with one consumer share an SM in twos.
_TILES = [(64, 16, 256), (64, 32, 256), (64, 64, 128), (128, 16, 256), (128, 32, 256)]
_TILES += [(128, 64, 256), (256, 64, 256), (128, 96, 128), (128, 128, 128)]
_TILES += [(128, 192, 128), (128, 256, 128)]
_GATED_TILES = [(128, 16, 256), (128, 32, 128), (256, 32, 256), (256, 64, 256), (256, 128, 128)]
_CLUSTERS = [(2, 1), (4, 1), (4, 2)]  # for many tokens, to save energy
_SPLITS = (2, 3, 4, 6, 8)
_MANY_TOKENS = 512
_FEWEST_STAGES = 3  # of a CTA. A tile that leaves room for fewer gets a shorter K.


class Rates(NamedTuple):
    """Fitted to timings on an H100. Times are in microseconds."""

    launch: float = 1.17
    overlap: float = 0.141  # saved where the next call's CTAs fit beside this one's
    decoding: float = 0.000863  # of one K of a slab
    of_8_bits: float = 1.49  # times that
    multiplying: float = 1.52e-5  # the same, for each token
    step: float = 0.0168  # of a CTA, whatever its K
    alone: float = 1.48  # times both, where a consumer has no other to fill its gaps
    sharing: float = 0.00223  # more for each token, where two CTAs on an SM each load the tokens
    two_slabs: float = 0.924  # times both, where it has two slabs
    dram_efficiency: float = 0.769
    tile: float = 0.173
    storing: float = 3.44e-5  # of each sum of a tile
    cluster_fixup: float = 0.26
    cluster_sum: float = 3.44e-5
    workspace_fixup: float = 1.02
    workspace_sum: float = 0.000136
    uneven: float = 1.5  # more, where a worker's share may lie in two tiles
    uneven_sum: float = 0.0001
    split: float = 0.0875
    split_sum: float = 2.91e-5
    multicast: float = 0.99  # times the whole, for each doubling of a cluster


RATES = Rates()


def decodes(problem: Problem, config: Config | None) -> bool:
    """Whether the GEMM kernel decodes the weight. Otherwise it is dequantised first."""
    assert problem.packed is not None
    is_one = problem.grouping is not None or problem.batch == 1
    has_form = is_one and problem.can_swap and not problem.program.block
    if not (has_form and ITEM_BYTES[problem.dtype] == 2 and problem.packed.is_readable):
        return False
    if config is not None:
        return config.swap_ab
    # Swapped, an epilogue reads its matrices an item at a time, and has few registers.
    is_light = epilogue_spec(problem.swapped()).is_light
    return is_light or problem.m <= 2 * _MANY_TOKENS * problem.batch


def ranked(
    problem: Problem, card: Card, max_sms: int | None = None, whole_k: bool = False
) -> list[Config]:
    """Every candidate, the most promising first. `whole_k` is as in the dense planner."""
    check_sizes(problem)
    problem = problem.swapped()
    spec_for, timed = spec_maker(problem, stage(problem)), []
    for tiling in tilings(problem):
        spec = spec_for(tiling)
        for config in _grids(problem, spec, tiling, card, max_sms, whole_k):
            timed.append((time(problem, spec, config, card), config))
    return [config for _, config in sorted(timed, key=operator.itemgetter(0))]


def time(
    problem: Problem, spec: GemmSpec, config: Config, card: Card, rates: Rates = RATES
) -> float:
    """Of a swapped problem."""
    assert problem.packed is not None
    bits, (rows, cols) = problem.packed.decoding.bits, cluster_of(config)
    experts, across = _token_tiles(problem, spec.tile_n * cols)
    blocks = math.ceil(experts * across) * ceil_div(problem.m, spec.out_rows * rows)
    workers = config.workers or resident_workers(card, config.sms, rows * cols, hybrid=True)[1]
    steps = ceil_div(problem.k, spec.tile_k)
    most_splits = min(config.max_splits or steps, steps) if config.stream_k else 1
    waves, remainder = divmod(blocks, workers)
    last_workers = split_remainder(blocks, workers, most_splits, steps)[1] or remainder
    splits = last_workers / remainder if remainder else 1.0

    step = rates.decoding * (rates.of_8_bits if bits == 8 else 1) + rates.multiplying * spec.tile_n
    step *= spec.tile_k * spec.tile_m / WGMMA_ROWS * (rates.two_slabs if spec.slabs == 2 else 1)
    step += rates.step

    def on_an_sm(ctas: int) -> float:
        sharing = ceil_div(ctas * rows * cols, card.sms)
        if sharing > 1:
            return step * sharing * (1 + rates.sharing * spec.tile_n)
        return step * (rates.alone if spec.consumers == 1 else 1)

    busy = waves * steps * on_an_sm(workers)
    if remainder:
        busy += math.ceil(steps / splits) * on_an_sm(last_workers)
    weights = experts * problem.m * spec.a.parts * problem.k * bits / 8
    reading = weights / (card.dram_bytes_per_second / 1e6 * rates.dram_efficiency)
    sums = spec.tile_m * spec.tile_n
    total = rates.launch + (busy**6 + reading**6) ** (1 / 6)
    total += (waves + bool(remainder)) * (rates.tile + sums * rates.storing)
    if spec.ctas_per_sm == 2 and (workers if waves else last_workers) <= card.sms:
        total -= rates.overlap
    if splits > 1:
        in_cluster = most_cluster_splits(spec, card, rows * cols, blocks)
        if not waves and splits.is_integer() and splits <= in_cluster:
            total += rates.cluster_fixup + sums * rates.cluster_sum
        else:
            total += rates.workspace_fixup + sums * rates.workspace_sum
            total += (rates.uneven + sums * rates.uneven_sum) * bool(splits % 1)
        total += splits * (rates.split + sums * rates.split_sum)
    return float(total * rates.multicast ** math.log2(rows * cols))


def _token_tiles(problem: Problem, width: int) -> tuple[float, float]:
    """How many weights are in use, and how many tiles of tokens each has, on average."""
    if problem.grouping is None:
        return 1, ceil_div(problem.n, width)
    used = used_groups(problem.batch, problem.n)
    return used, max(1, problem.n / used / width + 0.5)


def tilings(problem: Problem) -> Iterator[Config]:
    """Those that are neither far too wide for a swapped problem's tokens, nor far too narrow."""
    spec_for, tokens = spec_maker(problem, stage(problem)), problem.n / _token_tiles(problem, 1)[0]
    for tile_m, tile_n, tile_k in _GATED_TILES if problem.program.is_gated else _TILES:
        if not min(tokens / 4, 64) <= tile_n < 4 * max(tokens, 9):
            continue
        tiling = Config(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, swap_ab=True, cluster=None)
        if spec_for(tiling).stages < _FEWEST_STAGES * (3 - spec_for(tiling).consumers):
            tiling = dataclasses.replace(tiling, tile_k=128)
        spec = spec_for(tiling)
        if spec.consumers == 1:
            tiling = dataclasses.replace(tiling, stages=spec.stages_in_half_an_sm)
        if has_room(spec):
            yield tiling


def _grids(
    problem: Problem, spec: GemmSpec, tiling: Config, card: Card, max_sms: int | None, whole_k: bool
) -> Iterator[Config]:
    sms = min(max_sms or card.sms, card.sms)
    tiling = dataclasses.replace(tiling, sms=max_sms)
    tiles = ceil_div(problem.m, spec.out_rows) * ceil_div(problem.n, spec.tile_n)
    may_split = not (whole_k or problem.grouping)
    yield tiling
    doubled = dataclasses.replace(tiling, workers=2 * sms)
    may_double = spec.ctas_per_sm == 2 and sms == card.sms
    if may_double:
        yield doubled
    if may_split:
        yield dataclasses.replace(
            tiling, stream_k=True, max_splits=_SPLITS[-1] if tiles > sms else 2
        )
        # Where two CTAs fit, larger clusters crowd onto some SMs and leave others idle.
        room = sms if spec.ctas_per_sm == 1 else 3 * sms // 4
        for splits in _SPLITS[1:]:
            if tiles * splits <= room:
                yield dataclasses.replace(tiling, stream_k=True, max_splits=splits)
        if may_double and sms < 2 * tiles <= 2 * sms:
            yield dataclasses.replace(doubled, stream_k=True, max_splits=2)
    if problem.n >= _MANY_TOKENS * problem.batch and spec.tile_n >= 128 and not spec.gathered:
        for cluster in _CLUSTERS:
            if resident_workers(card, max_sms, math.prod(cluster), hybrid=True)[0]:
                yield dataclasses.replace(tiling, cluster=cluster)
