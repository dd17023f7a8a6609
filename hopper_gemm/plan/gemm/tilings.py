"""The tilings that the planner chooses from, and which of them can run a problem."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import FLOAT8_MAX, ITEM_BYTES
from hopper_gemm.plan.gemm import cost
from hopper_gemm.plan.gemm.outputs import epilogue_spec
from hopper_gemm.plan.gemm.plan import check_sizes, spec_maker
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import Operands, stage
from hopper_gemm.plan.hardware import CORE_LINES
from hopper_gemm.plan.integers import ceil_div, round_up
from hopper_gemm.plan.layout import MAX_SIZE
from hopper_gemm.plan.program import PLAIN

# Each is one kernel to compile, so the lists are short, and each is offered only where it can win.
TILINGS = [
    Config(tile_m=128, tile_n=256),
    Config(tile_m=128, tile_n=192, pingpong=True),
    Config(tile_m=256, tile_n=192),
    Config(tile_m=64, tile_n=64, tile_k=128),
]
_LARGEST_TILING = Config(tile_m=256, tile_n=208)  # it loads the least, and fits powers of two
# For a server's rows, which seldom fill whole tiles and waves. Each serves every width.
_ELASTIC_TILINGS = [
    Config(tile_m=128, tile_n=192, width=192, pingpong=True),
    Config(tile_m=64, tile_n=128, width=128, tile_k=128),
]
_TALL_ELASTIC_TILING = Config(tile_m=192, tile_n=192, width=192)
FILLING_TILINGS = [  # in their place, for the other problems
    Config(tile_m=128, tile_n=128, pingpong=True),
    Config(tile_m=128, tile_n=96),
    Config(tile_m=128, tile_n=224),
    Config(tile_m=192, tile_n=192),
    Config(tile_m=64, tile_n=128),
]
# Two CTAs of each of these fit on an SM: of one call, or of this call and the next.
_NARROW_TILING = Config(tile_m=64, tile_n=16, tile_k=128, stages=5)
_SMALL_TILING = Config(tile_m=64, tile_n=64, stages=6)
_SPLITTING_TILINGS = [  # for fp32 that is too small or too thin to repay a pass of its own
    Config(tile_m=64, tile_n=16, stages=4, presplit=False),
    Config(tile_m=64, tile_n=32, tile_k=32, stages=6, presplit=False),
    Config(tile_m=128, tile_n=64, tile_k=32, presplit=False),
    Config(tile_m=128, tile_n=128, tile_k=32, presplit=False),
]

# A convolution often has few filters, or a multiple of 160.
_TILING_OF_160 = Config(tile_m=128, tile_n=160, pingpong=True)
_CONVOLUTION_TILINGS = [
    *TILINGS[:2],
    _TILING_OF_160,
    Config(tile_m=128, tile_n=128, pingpong=True),
    Config(tile_m=192, tile_n=128),
    Config(tile_m=256, tile_n=64),
    Config(tile_m=256, tile_n=16),
    Config(tile_m=64, tile_n=192),
    Config(tile_m=64, tile_n=64),
]

_SERVING_ROWS = 2560
_NARROW_ROWS = 2 * _NARROW_TILING.tile_n
_SHORT_K = 1024  # up to here the stores count, and TMA's are the fastest
_HEAVY_EPILOGUES_SUMS = 128  # the most that a thread can hold beside one


def models(
    problem: Problem, card: Card, whole_k: bool = False
) -> Iterator[tuple[cost.Model, Config]]:
    """Each tiling that can run the problem, with a cost model for each width that is worth one."""
    operands = stage(problem)
    check_sizes(problem)
    for swaps, group in _groups(problem, operands, card).items():
        if group:
            b_dtype = problem.b_dtype or operands.dtype
            staged = Operands(b_dtype, operands.b, operands.a) if swaps else operands
            yield from _models_of(group, problem, staged, swaps, card)
    # Split in the kernel, fp32 is summed in another order.
    if problem.dtype == "float32" and not (whole_k or problem.program.is_gated):
        unsplit = problem._replace(presplit=False)
        for swaps in {False, problem.can_swap and problem.m < 2 * problem.n}:
            staged = stage(unsplit.swapped() if swaps else unsplit)
            yield from _models_of(_SPLITTING_TILINGS, unsplit, staged, swaps, card)


def _models_of(
    group: list[Config], problem: Problem, staged: Operands, swaps: bool, card: Card
) -> Iterator[tuple[cost.Model, Config]]:
    """`models`, for tilings that take the operands in one way."""
    oriented, run = problem.swapped() if swaps else problem, problem.run
    job, spec_for = cost.Job.of(oriented, staged), spec_maker(oriented, staged)
    dtype, promotes = problem.dtype, problem.promotes
    for tiling in group:
        if tiling is _LARGEST_TILING and not _suits_largest_tiling(problem, staged):
            continue
        tiling = adapted(tiling, swaps, dtype, promotes)
        spec = spec_for(tiling)
        if not has_room(spec):
            continue
        for width in _widths(job, spec, run, card) if spec.is_elastic else [spec.tile_n]:
            if (run == 1 and not problem.stack) or problem.fits_tiles(width // len(problem.b)):
                model = cost.Model(job, spec, card, width)
                if model.tiles <= MAX_SIZE or spec.tile_n == TILINGS[0].tile_n:
                    yield model, tiling


def has_room(spec: GemmSpec) -> bool:
    """Whether a kernel's sums and epilogue fit into registers, and two stages into an SM."""
    if spec.sums > _HEAVY_EPILOGUES_SUMS and spec.epilogue.is_heavy:
        return False
    return spec.accumulator_registers <= spec.max_accumulator_registers and spec.stages >= 2


def _groups(problem: Problem, operands: Operands, card: Card) -> dict[bool, list[Config]]:
    """The tilings to try, by whether they swap the operands."""
    if problem.convolution:
        return _convolution_groups(problem, problem.convolution.im2col.run.value)
    groups, item_bytes = _elastic_groups(problem, operands, card), ITEM_BYTES[problem.dtype]
    is_gated, shortest = problem.program.is_gated, min(problem.m, problem.n)
    fixed = list(TILINGS)
    # A stack rules out most widths, and a heavy epilogue the larger elastic tiles.
    if problem.stack or not any(groups.values()) or epilogue_spec(problem).is_heavy:
        fixed += FILLING_TILINGS
    elif item_bytes == 1:  # a fixed tile is promoted faster
        fixed += FILLING_TILINGS[:3]
    elif problem.k <= _SHORT_K:
        fixed += FILLING_TILINGS[:2]
    if problem.k <= _SHORT_K and item_bytes == 2:
        fixed.append(_SMALL_TILING)
    if not problem.can_swap or is_gated:
        groups[False] += fixed
        return groups
    # Wide tiles lie so that the output's rows are contiguous, and narrow ones along its short side.
    layout = problem.out.layout
    groups[layout.row_stride < layout.col_stride and shortest > 1] += [*fixed, _LARGEST_TILING]
    if shortest <= _NARROW_ROWS:
        groups[problem.m < problem.n].append(_NARROW_TILING)
    return groups


def _convolution_groups(problem: Problem, run: int) -> dict[bool, list[Config]]:
    """`_groups` for a convolution. No K step may take in two taps."""
    tilings, layout = _at_depth(math.gcd(run, TILINGS[0].tile_k)), problem.out.layout
    is_column_major = problem.can_swap and layout.row_stride < layout.col_stride
    if problem.n <= _NARROW_TILING.tile_n and not is_column_major:
        return {False: [x for x in tilings if x.tile_n == _NARROW_TILING.tile_n]}
    if problem.can_swap and not epilogue_spec(problem).matrix_inputs:
        return {False: tilings, True: tilings}
    return {is_column_major: tilings}


@functools.cache
def _at_depth(tile_k: int) -> list[Config]:
    """In short steps, TMA cannot keep up with the tile of 160, and the wider ones are faster."""
    kept = (x for x in _CONVOLUTION_TILINGS if x is not _TILING_OF_160 or tile_k == x.tile_k)
    return [dataclasses.replace(tiling, tile_k=tile_k) for tiling in kept]


def _elastic_groups(problem: Problem, operands: Operands, card: Card) -> dict[bool, list[Config]]:
    """Those of `_groups` that are elastic."""
    groups: dict[bool, list[Config]] = {False: [], True: []}
    one_wave = card.sms * TILINGS[0].tile_m * TILINGS[0].tile_n
    has_few_tiles = problem.m <= _SERVING_ROWS or problem.m * problem.n * problem.batch <= one_wave
    if not (has_few_tiles and problem.can_be_elastic and ITEM_BYTES[problem.dtype] <= 2):
        return groups
    is_gated = problem.program.is_gated
    if operands.b[0].k_major and not is_gated:
        groups[False] += _ELASTIC_TILINGS
    # Swapped, an epilogue would read its matrices an item at a time.
    if problem.can_swap and operands.a[0].k_major and not epilogue_spec(problem).matrix_inputs:
        if not is_gated:
            groups[True] += [*_ELASTIC_TILINGS, _TALL_ELASTIC_TILING]
        elif not problem.promotes:  # only one consumer with two slabs can pair a gate's halves
            groups[True].append(_ELASTIC_TILINGS[0])
    return groups


def _widths(job: cost.Job, spec: GemmSpec, run: int, card: Card) -> list[int]:
    """Widths that part N evenly: into the fewest tiles, or into as many as fill whole waves."""
    down, step = ceil_div(job.m, spec.tile_m) * job.batch, math.lcm(CORE_LINES, run)
    fewest = ceil_div(job.n, max(step, spec.tile_n // step * step))
    most = ceil_div(down * fewest, card.sms) * card.sms // down
    # Clusters need a multiple of their own width, and Stream-K can halve each tile of half a wave.
    counts = {fewest, most, most // 2 * 2, most // 4 * 4, card.sms // (2 * down)}
    widths = {round_up(ceil_div(job.n, count), step) for count in counts if count >= fewest}
    return sorted(width for width in widths if width <= spec.tile_n)


def _suits_largest_tiling(problem: Problem, operands: Operands) -> bool:
    """Whether the largest tiling is worth a model.

    It has no registers for an epilogue or a wider result, and would load a B that is not K-major 32
    bytes at a time.
    """
    is_16_bit = ITEM_BYTES[problem.dtype] == ITEM_BYTES[problem.out_dtype] == 2
    return is_16_bit and problem.program == PLAIN and operands.b[0].k_major


@functools.cache
def adapted(tiling: Config, swaps: bool, dtype: str, promotes: bool) -> Config:
    """A tiling for 16-bit types, adapted to this dtype and orientation."""
    if not tiling.presplit:
        return dataclasses.replace(tiling, swap_ab=swaps)
    if dtype in FLOAT8_MAX:
        # One consumer's additions hide behind the other's WGMMAs, which taking turns would spoil.
        stages = None if tiling.stages is None else 2 * tiling.stages
        pingpong = tiling.pingpong and not promotes
        return dataclasses.replace(
            tiling, swap_ab=swaps, tile_k=128, stages=stages, pingpong=pingpong
        )
    # Split fp32 rounds once a K step. With one step size, its bits do not depend on the tiling.
    depths = {"float32": 64, "tfloat32": tiling.tile_k // 2}
    return dataclasses.replace(tiling, swap_ab=swaps, tile_k=depths.get(dtype, tiling.tile_k))
