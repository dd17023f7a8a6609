"""A config applied to a problem on a card: the kernel, its launches and its workspace."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import MAX_STAGES, Config, cluster_of, width_of
from hopper_gemm.plan.dtypes import ITEM_BYTES, SPLIT_PRODUCTS
from hopper_gemm.plan.gemm import outputs, scales
from hopper_gemm.plan.gemm.elastic import Elastic, slice_lines
from hopper_gemm.plan.gemm.grid import most_cluster_splits, resident_workers, split_remainder
from hopper_gemm.plan.gemm.groups import (
    COLUMNS,
    DEPTH,
    MAX_LINES,
    ROWS,
    Grouping,
    Groups,
    TableSpec,
    clippable,
    most_entries,
)
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.schedule import Launch, Schedule
from hopper_gemm.plan.gemm.spec import BY_COLUMNS, BY_ROWS, MAX_SPLIT_TILES, GemmArguments, GemmSpec
from hopper_gemm.plan.gemm.staging import Operand, Operands, stage
from hopper_gemm.plan.hardware import LINE_BYTES, VECTOR_ITEMS, WGMMA_ROWS
from hopper_gemm.plan.integers import Divisor, ceil_div, round_up
from hopper_gemm.plan.layout import MAX_SIZE, Layout
from hopper_gemm.plan.packed.decoding import CHUNK_DEPTH
from hopper_gemm.plan.repack import RepackSpec

MAX_WORKSPACE_BYTES = 64 << 20
_SMALL_SIDE = 64  # such a tile is for a short call, and leaves the producer its registers
_DEEPEST_DENSE_STAGE = 128  # a stage has one block scale along K, and is promoted as a whole


class UnsupportedError(ValueError):
    """The config cannot run this problem on this card."""


class Plan(NamedTuple):
    """All that is decided about a call before its addresses are known."""

    problem: Problem  # with A and B exchanged, where the config says so
    config: Config
    card: Card
    spec: GemmSpec
    operands: Operands
    schedule: Schedule
    launches: tuple[Launch, ...]
    workspace_bytes: int
    packing: scales.Packing | None

    def kernels(self) -> list[GemmSpec | RepackSpec | scales.PackSpec | TableSpec]:
        """The GEMM, and every kernel that runs ahead of it."""
        ahead = [x.spec for x in (*self.operands.copies, self.packing) if x]
        return [self.spec, *ahead, *([self.table_spec] if self.has_table else [])]

    @property
    def has_table(self) -> bool:
        return self.spec.grouping is not None and not self.spec.scans_offsets

    @property
    def table_spec(self) -> TableSpec:
        """The kernel that makes a grouped product's table."""
        return TableSpec(
            DEPTH if self.spec.group_axis == DEPTH else ROWS, len(self.problem.program.results)
        )

    @property
    def groups(self) -> Groups:
        """What that kernel is told."""
        problem, spec, schedule = self.problem, self.spec, self.schedule
        if spec.group_axis == DEPTH:
            return Groups(problem.batch, problem.k, Divisor.of(spec.tile_k), Divisor.of(1))
        if spec.group_axis == COLUMNS:
            unit = Divisor.of(spec.tile_n * schedule.block_n)
            return Groups(problem.batch, problem.n, unit, schedule.band_height)
        unit = Divisor.of(spec.tile_m * schedule.block_m)
        return Groups(problem.batch, problem.m, unit, schedule.band_height)

    @property
    def out_cols(self) -> int:
        """The columns of a tile of the result."""
        return width_of(self.config) // self.spec.b.parts

    @property
    def stages(self) -> int:
        return self.spec.stages_at(width_of(self.config))

    def arguments(self) -> GemmArguments:
        """The kernel's arguments that are not addresses."""
        inputs, matrices, partials = outputs.layouts(self.problem, self.spec)
        packed, parts = self.problem.packed, len(self.operands.a)
        convolution = self.problem.convolution
        of_a = packed.layouts() if packed else [self._layout("a", x) for x in self.operands.a]
        return GemmArguments(
            of_a[:parts],
            [self._layout("b", part) for part in self.operands.b],
            [operand.layout for operand in self.operands.further],
            of_a[parts:],
            [packed.group_shift] if packed else [],
            [self.groups] if self.spec.scans_offsets else [],
            [source.target for source in self.packing.sources[:2]] if self.packing else [],
            inputs,
            matrices,
            partials,
            self.problem.gaps,
            [convolution.im2col] if convolution else [],
            _elastic(self.problem, self.spec, width_of(self.config)),
            self.schedule,
            len(self.launches),
            self.launches[0],
            self.launches[-1],
        )

    def _layout(self, name: str, operand: Operand) -> Layout:
        """An operand's layout, for its tensor map, which must clip it at the end of any group."""
        if convolution := self.problem.convolution:
            return convolution.images if name == convolution.unfolded else convolution.other
        layout, grouping = operand.layout, self.spec.grouping
        if not (grouping and grouping.cuts(name)) or name == grouping.gathered:
            return layout
        return clippable(layout) if operand.k_major else clippable(layout.transposed()).transposed()


def make_plan(problem: Problem, config: Config, card: Card) -> Plan:
    """Plans a problem that is not empty, and that `outputs.can_address`."""
    if problem.grouping:
        _check_groups(problem, config)
    if problem.packed:
        _check_packed(config)
    elif config.tile_k > _DEEPEST_DENSE_STAGE:
        raise UnsupportedError(
            f"config: only a packed weight takes a tile_k of {config.tile_k}. Use at most "
            f"{_DEEPEST_DENSE_STAGE}."
        )
    if problem.convolution and problem.convolution.im2col.run.value % config.tile_k:
        raise UnsupportedError("config: a K step would take in two taps. Use a smaller tile_k.")
    if config.width and not problem.can_be_elastic:
        raise UnsupportedError(
            "config: reductions and block scales need the whole of a tile. Drop width."
        )
    if problem.program.is_gated:
        config = _for_gates(problem, config)
    _check_columns(problem, config)
    problem = problem.swapped() if config.swap_ab else problem
    problem = problem._replace(presplit=config.presplit)
    operands = stage(problem)
    check_sizes(problem)
    schedule = _schedule(problem, operands, config, card)
    spec = spec_maker(problem, operands)(config)
    _check_kernel(spec, config)
    if problem.program.block:
        _check_blocks(problem, spec, schedule)
    launches = _launches(problem, spec, config, card, schedule)
    workspace = 0 if launches[0].cluster_k.value > 1 else _workspace_bytes(spec, schedule)
    packing = scales.plan_packing(problem, spec, schedule)
    if packing and packing.bytes // 4 > MAX_SIZE:
        raise UnsupportedError("a and b have too many block scales. Multiply them in parts.")
    return Plan(problem, config, card, spec, operands, schedule, launches, workspace, packing)


def spec_maker(problem: Problem, operands: Operands) -> Callable[[Config], GemmSpec]:
    """The function from a config to this problem's kernel."""
    return _spec_maker(
        dtype=operands.dtype,
        b_dtype=problem.b_dtype or operands.dtype,
        out_dtype=problem.out_dtype,
        a_k_major=operands.a[0].k_major,
        b_k_major=operands.b[0].k_major,
        stores=outputs.stores_of(problem),
        promotes=problem.promotes,
        scale_runs=scales.runs(problem),
        epilogue=outputs.epilogue_spec(problem),
        stacked=len(problem.stack),
        terms=len(problem.terms),
        grouping=problem.grouping,
        trusts_offsets=problem.trusts_offsets,
        decoding=problem.packed and problem.packed.decoding,
        group_depth=problem.packed.group_depth if problem.packed else 0,
        unfolding=problem.convolution and problem.convolution.unfolding,
        gaps=len(problem.gaps),
    )


@functools.cache
def _spec_maker(
    stores: tuple[str, str], trusts_offsets: bool, group_depth: int, **of_problem: Any
) -> Callable[[Config], GemmSpec]:
    """`spec_maker`, cached. Specs are shared, so that their derived sizes are worked out once."""
    return functools.cache(
        lambda config: GemmSpec(
            **of_problem,
            tile_m=config.tile_m,
            tile_n=config.tile_n,
            tile_k=config.tile_k,
            max_stages=config.stages or MAX_STAGES,
            pingpong=config.pingpong,
            atomic=config.atomic,
            store=stores[config.width is not None],
            is_elastic=config.width is not None,
            scans_offsets=trusts_offsets and min(config.tile_m, config.tile_n) <= _SMALL_SIDE,
            group_depth=min(group_depth, config.tile_k),
        )
    )


def _for_gates(problem: Problem, config: Config) -> Config:
    """The config for a gated program, where a thread must hold both a gate and its partner.

    They are the two halves of a tile's columns; or two slabs of its rows, where it is elastic,
    grouped or packed, and swapped.
    """
    if config.width:
        if not config.swap_ab or config.tile_m != (128 if config.pingpong else 256):
            raise UnsupportedError(
                "config: a gated tile with a width needs swap_ab, and a tile_m of 128 with "
                "pingpong or of 256 without. Drop width, or set those."
            )
        return config
    if config.swap_ab and (problem.grouping or problem.packed):
        if config.tile_m not in (128, 256) or config.pingpong:
            raise UnsupportedError(
                "config: this gated tile needs a tile_m of 128 or 256, without pingpong. Set those."
            )
        return config
    if config.swap_ab:
        return dataclasses.replace(
            config,
            swap_ab=False,
            tile_m=ceil_div(config.tile_n, WGMMA_ROWS) * WGMMA_ROWS,
            tile_n=config.tile_m,
            cluster=cluster_of(config)[::-1],
        )
    if config.tile_n % 32:
        raise UnsupportedError("config: a gated tile has two halves. Make tile_n a multiple of 32.")
    return config


def _check_groups(problem: Problem, config: Config) -> None:
    """Refuses a config that would have to know the groups' sizes."""
    if config.width or config.stream_k or not config.persistent:
        raise UnsupportedError(
            "config: a grouped product takes no width, stream_k or persistent=False. Drop those."
        )
    if config.swap_ab and not (problem.can_swap and problem.dtype != "float32"):
        raise UnsupportedError(
            "config: groups are swapped only along rows, and not in fp32, with block scales, or "
            "with an epilogue that reduces or reads along rows. Drop swap_ab."
        )
    if problem.grouping == Grouping(DEPTH) and problem.dtype == "float32" and config.presplit:
        raise UnsupportedError(
            "config: fp32 with groups along K is split in the kernel. Pass presplit=False."
        )
    if problem.program.block:
        raise UnsupportedError("config: no cluster finishes a whole block of the result.")


def _check_packed(config: Config) -> None:
    """Refuses a config whose consumers could not decode the weight."""
    is_plain = not (config.pingpong or config.width or config.tile_m == 3 * WGMMA_ROWS)
    if not (config.swap_ab and is_plain and config.tile_k >= CHUNK_DEPTH):
        raise UnsupportedError(
            "config: a packed weight needs swap_ab and a tile_k of at least 64. Set those, and "
            "drop pingpong, width and a tile_m of 192."
        )


def _check_columns(problem: Problem, config: Config) -> None:
    """Refuses a config whose tiles part columns that belong together."""
    if config.swap_ab and not problem.can_swap:
        raise UnsupportedError("config: this epilogue reads along rows. Drop swap_ab.")
    if not config.swap_ab and not problem.fits_tiles(width_of(config) // len(problem.b)):
        raise UnsupportedError(
            f"config: this epilogue needs runs of {problem.run} columns in one tile. Make "
            f"{'width' if config.width else 'tile_n'} a multiple of {problem.run * len(problem.b)}."
        )


def check_sizes(problem: Problem) -> None:
    """Refuses a problem with a size that TMA cannot count."""
    # Split fp32 multiplies several products, end to end along K.
    max_k = MAX_SIZE // SPLIT_PRODUCTS if problem.dtype == "float32" else MAX_SIZE
    sizes = {"M": problem.m, "N": problem.n, "K": problem.k, "the batch": problem.batch}
    limits = {"K": max_k}
    if problem.grouping:
        limits |= {"M": MAX_LINES, "K": min(max_k, MAX_LINES)}
        limits |= {"N": MAX_LINES} if problem.is_swapped else {}
    for name, size in sizes.items():
        if size > (limit := limits.get(name, MAX_SIZE)):
            raise UnsupportedError(
                f"a and b are too large: {name} comes to {size:,}, and the limit is {limit:,}. "
                "Multiply them in parts."
            )


def _schedule(problem: Problem, operands: Operands, config: Config, card: Card) -> Schedule:
    """The tile scheduler's parameters."""
    block_m, block_n = cluster_of(config)
    size = block_m * block_n
    _, workers = resident_workers(card, config.sms, size, config.hybrid)
    if workers == 0:
        raise UnsupportedError(
            f"config: no cluster of {size} fits on {config.sms or card.sms} SMs of this card. "
            "Use a smaller cluster."
        )
    if config.workers and config.workers > workers and (config.sms or card.sms) < card.sms:
        raise UnsupportedError(
            f"config: {config.workers} workers need more than {config.sms} SMs. "
            f"Use at most {workers}."
        )
    workers = config.workers or workers
    blocks_m = ceil_div(problem.m * len(problem.a), config.tile_m * block_m)
    blocks_n = ceil_div(problem.n * len(problem.b), width_of(config) * block_n)
    blocks = blocks_m * blocks_n * problem.batch
    if problem.grouping and problem.grouping.axis == ROWS:  # at most; the table has their number
        blocks_m = most_entries(ROWS, problem.batch, problem.m, config.tile_m * block_m)
        blocks = blocks_m * blocks_n
    unit = config.tile_m * block_m  # of a band
    if problem.grouping and problem.grouping.axis == COLUMNS:  # the same, transposed
        unit = config.tile_n * block_n
        blocks_m, blocks_n = most_entries(ROWS, problem.batch, problem.n, unit), blocks_m
        blocks = blocks_m * blocks_n
    k, k_steps = operands.k, operands.k_steps(config.tile_k)
    max_splits = min(config.max_splits or k_steps, k_steps) if config.stream_k else 1
    split_blocks, split_workers = split_remainder(blocks, workers, max_splits, k_steps)
    whole_blocks = blocks - split_blocks
    if config.persistent:
        workers = max(min(workers, whole_blocks), split_workers)
    elif config.sms:
        raise UnsupportedError("config: a launch with persistent=False takes every SM. Drop sms.")
    else:
        workers = whole_blocks + split_workers
    if blocks + 3 * workers >= 2**31:
        raise UnsupportedError(
            "a and b are too large for this config's 32-bit schedule. Multiply them in parts."
        )
    height = max(1, min(config.supertile_m // unit, blocks_m))
    last_band = (blocks_m - 1) // height
    return Schedule(
        block_m=block_m,
        block_n=block_n,
        blocks_n=blocks_n,
        k_steps=k_steps,
        # Only the last of split fp32's products is large enough for truncation to matter.
        first_promoted=(k - k // SPLIT_PRODUCTS) // config.tile_k,
        inner_batches=Divisor.of((*problem.out.layout.batches, 1)[0]),
        matrix_blocks=Divisor.of(blocks_m * blocks_n),
        band_blocks=Divisor.of(height * blocks_n),
        band_height=Divisor.of(height),
        last_band=last_band,
        last_height=Divisor.of(blocks_m - last_band * height),
        serpentine=int(config.traversal == "serpentine"),
        # Split fp32 is accurate because its small terms come first.
        reverse_k=int(config.reverse_k and problem.dtype != "float32"),
        workers=Divisor.of(workers),
        whole_blocks=whole_blocks,
        split_blocks=split_blocks,
        split_workers=Divisor.of(split_workers or 1),
        first_split_worker=0 if config.persistent else whole_blocks,
    )


def _elastic(problem: Problem, spec: GemmSpec, width: int) -> Elastic:
    """An elastic kernel's tiles. Other kernels do not read this."""
    # A tile that moves back must still start on a whole vector, run, or pair of an input's columns.
    row_step = 1 if spec.a_k_major and spec.store != BY_COLUMNS else VECTOR_ITEMS
    col_step = math.lcm(problem.run, VECTOR_ITEMS if spec.store == BY_ROWS else 2)
    last_of_stack = problem.n - (*problem.b, *problem.stack)[-1].layout.rows
    return Elastic(
        width=width,
        stages=Divisor.of(spec.stages_at(width)),
        a_reach=min(problem.m, spec.out_rows) if spec.a_k_major else spec.a.lines,
        b_reach=min(problem.n, width),
        last_top=max(0, round_up(problem.m, row_step) - spec.out_rows),
        last_left=max(last_of_stack, round_up(problem.n, col_step) - width),
    )


def _launches(
    problem: Problem, spec: GemmSpec, config: Config, card: Card, schedule: Schedule
) -> tuple[Launch, ...]:
    """The one launch, or the hybrid pair, that runs the schedule's workers."""
    workers = schedule.workers.value

    def launch(first: int, last: int, rows: int, cols: int, splits: int = 1) -> Launch:
        lines = spec.a.lines_for(problem.m, cols), spec.b.lines_for(problem.n, rows)
        if spec.gathered:  # TMA loads none of it
            lines = (0, lines[1]) if spec.gathered == "a" else (lines[0], 0)
        if config.width:
            elastic = _elastic(problem, spec, config.width)
            lines = slice_lines(elastic.a_reach, cols), slice_lines(elastic.b_reach, rows)
        leads_pair = last < workers
        # Started early, the next kernel would wait on the very SMs that a cap is to keep free.
        lets_next_start = leads_pair or (config.sms or card.sms) >= card.sms
        cluster = rows, cols, Divisor.of(splits)
        return Launch(first, last - first, *cluster, *lines, int(lets_next_start))

    rows, cols = cluster_of(config)
    if not schedule.whole_blocks:
        splits, rest = divmod(workers, schedule.split_blocks)
        most = most_cluster_splits(spec, card, rows * cols, schedule.split_blocks)
        if not rest and splits <= most:
            return (launch(0, workers, rows, cols, splits),)
    clusters, resident = resident_workers(card, config.sms, rows * cols, config.hybrid)
    # A pair shares the larger of the two operand tiles.
    pair = (2, 1) if cols == 1 or (rows > 1 and width_of(config) >= spec.tile_m) else (1, 2)
    if clusters == 0:
        return (launch(0, workers, *pair),)
    # A second launch starts only once all of the first is resident, so both must fit.
    if clusters < workers <= resident:
        return launch(0, clusters, rows, cols), launch(clusters, workers, *pair)
    return (launch(0, workers, rows, cols),)


def _check_kernel(spec: GemmSpec, config: Config) -> None:
    """Refuses a kernel that does not fit an SM, or whose tiles its cluster cannot divide."""
    tile = f"{spec.tile_m}x{spec.tile_n}x{spec.tile_k}"
    if spec.splits_operands and (spec.pingpong or spec.is_elastic or spec.tile_m > 128):
        raise UnsupportedError(
            "config: presplit=False needs a tile_m of 64 or 128, without pingpong or a width. "
            "Drop those, or presplit."
        )
    if spec.splits_operands and spec.epilogue.program.is_gated:
        raise UnsupportedError("config: a gate's operands are split ahead. Drop presplit=False.")
    if spec.accumulator_registers > spec.max_accumulator_registers:
        raise UnsupportedError(
            f"config: a {tile} tile needs {spec.accumulator_registers} accumulator registers here, "
            f"and a thread has {spec.max_accumulator_registers}. Use a smaller tile_m or tile_n."
        )
    if spec.stages < (config.stages or 2):
        raise UnsupportedError(
            f"config: shared memory holds {spec.stages} stages of a {tile} tile, not "
            f"{config.stages or 2}. Use fewer stages or a smaller tile."
        )
    if spec.is_elastic and not spec.b_k_major:
        raise UnsupportedError(
            "config: width needs the operand along N to be contiguous along K. Drop width, or "
            "change swap_ab."
        )
    if spec.is_elastic and (spec.atomic or (spec.promotes and spec.promoted_cols < spec.tile_n)):
        raise UnsupportedError(
            "config: width goes neither with atomic, nor with a tile that is promoted in halves. "
            "Drop atomic, or use a smaller tile_n."
        )
    if spec.gathered and (spec.consumers > 2 or getattr(spec, spec.gathered).span < LINE_BYTES):
        raise UnsupportedError(
            "config: a gathered operand needs lines of whole cache lines, and at most two "
            "consumers. Use sides that are multiples of 64, and no tile_m of 192."
        )
    block_m, block_n = cluster_of(config)
    for name, operand, ctas in (("a", spec.a, block_n), ("b", spec.b, block_m)):
        if ctas > operand.max_multicast and not spec.is_elastic:  # whose slices may overlap
            raise UnsupportedError(
                f"config: {ctas} CTAs cannot split the {operand.lines} lines of {name}'s tile "
                "into multiples of 8. Use a smaller cluster or a larger tile."
            )


def _check_blocks(problem: Problem, spec: GemmSpec, schedule: Schedule) -> None:
    """Refuses FP8 blocks of the result that neither one warp nor one pair of CTAs finishes."""
    fits = problem.program.block == (1, 128) and spec.out_cols % 128 == 0
    if problem.program.block == (256, 256):
        is_half = (spec.tile_m, spec.out_cols, spec.consumers_per_tile) == (128, 256, 2)
        fits = is_half and schedule.block_m > 1 and not schedule.split_blocks
    if not fits or problem.is_swapped or len(problem.program.results) > 2:
        raise UnsupportedError("config: no cluster finishes a whole block of the result.")


def _workspace_bytes(spec: GemmSpec, schedule: Schedule) -> int:
    """The size of Stream-K's workspace: a slot of fp32 for each split, or for each total."""
    if not schedule.split_blocks:
        return 0
    size = schedule.block_m * schedule.block_n
    slots = schedule.split_blocks + (0 if spec.atomic else schedule.split_workers.value - 1)
    workspace = slots * size * spec.tile_m * spec.tile_n * ITEM_BYTES["float32"]
    if workspace > MAX_WORKSPACE_BYTES or schedule.split_blocks * size > MAX_SPLIT_TILES:
        raise UnsupportedError(
            f"config: Stream-K cuts at most {MAX_SPLIT_TILES} tiles, in at most "
            f"{MAX_WORKSPACE_BYTES >> 20} MiB of workspace. Use fewer workers."
        )
    return workspace
