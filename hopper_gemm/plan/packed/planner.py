"""Chooses the config of a product with a packed weight, which is always swapped."""

import dataclasses
import operator
from collections.abc import Iterator

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.grid import resident_workers
from hopper_gemm.plan.gemm.outputs import epilogue_spec
from hopper_gemm.plan.gemm.plan import check_sizes, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.plan.gemm.tilings import has_room
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.packed import cost

# Rows of the weight, tokens, and K. Tiles with one consumer share an SM in twos.
_TILES = [(64, 16, 256), (64, 32, 256), (64, 64, 128), (128, 16, 256), (128, 32, 256)]
_TILES += [(128, 64, 256), (256, 64, 256), (128, 96, 128), (128, 128, 128)]
_TILES += [(128, 192, 128), (128, 256, 128)]
_GATED_TILES = [(128, 16, 256), (128, 32, 128), (256, 32, 256), (256, 64, 256), (256, 128, 128)]
_CLUSTER_ROWS = (2, 4, 8)
_WIDE_TILE = 64  # from so many tokens on, a call reaches the power limit
_STREAM_K_WAVES = 3  # past that, idle SMs in the last wave save as much energy as they cost time
_SPLITS = (2, 3, 4, 6, 8)
_MANY_TOKENS = 1024
_FEWEST_STAGES = 3  # of a CTA. A tile that leaves room for fewer gets a shorter K.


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
    return is_light or problem.m <= _MANY_TOKENS * problem.batch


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
            timed.append((cost.time(problem, spec, config, card), config))
    _, lone = min(timed, key=operator.itemgetter(0))
    for config in _clusters(problem, spec_for(lone), lone, card):
        timed.append((cost.time(problem, spec_for(lone), config, card), config))
    return [config for _, config in sorted(timed, key=operator.itemgetter(0))]


def tilings(problem: Problem) -> Iterator[Config]:
    """Those that are neither far too wide for a swapped problem's tokens, nor far too narrow."""
    spec_for, tokens = spec_maker(problem, stage(problem)), problem.n / cost.used_weights(problem)
    for tile_m, tile_n, tile_k in _GATED_TILES if problem.program.is_gated else _TILES:
        if not min(tokens / 4, 64) <= tile_n < 4 * max(tokens, 9):
            continue
        tiling = Config(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, swap_ab=True, cluster=None)
        if spec_for(tiling).stages < _FEWEST_STAGES * (3 - spec_for(tiling).consumers):
            tiling = dataclasses.replace(tiling, tile_k=tile_k // 2)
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
    may_split = not (whole_k or problem.grouping) and tiles < _STREAM_K_WAVES * sms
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


def _clusters(problem: Problem, spec: GemmSpec, config: Config, card: Card) -> Iterator[Config]:
    """The config in clusters that share their tokens, which are most of a wide stage's bytes."""
    if spec.consumers == 2 and spec.tile_n >= _WIDE_TILE and not spec.gathered:
        for rows in _CLUSTER_ROWS:
            fits = rows <= min(spec.b.max_multicast, ceil_div(problem.m, spec.out_rows))
            if fits and resident_workers(card, config.sms, rows, hybrid=True)[0]:
                yield dataclasses.replace(config, cluster=(rows, 1))
