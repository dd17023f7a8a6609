"""From an attention problem to its kernels and their schedules."""

import dataclasses
from typing import NamedTuple

from hopper_gemm.plan.attention.mask import UNBOUNDED, Window
from hopper_gemm.plan.attention.schedule import BackwardSchedule, ForwardSchedule, Order
from hopper_gemm.plan.attention.spec import (
    DENSE,
    MAX_SPLITS,
    PACKED,
    BackwardSizes,
    BackwardSpec,
    ForwardSizes,
    ForwardSpec,
    Lengths,
    Scale,
    Scores,
    Slots,
)
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.gemm.grid import resident_workers
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.integers import Divisor, ceil_div, round_up

_L2_SHARE = 0.35  # that a section's keys and values may take
_LONG, _LONG_CAUSAL = 4096, 12288  # queries and keys
_SPLIT_STEPS = 2  # the fewest that repay a split
_STAGGER = 1.2  # steps, by which a backward work tile should follow the one that it waits for
_LEAST_WAVES = 1.5  # of backward work tiles. With fewer, a group's heads are parted.


class Problem(NamedTuple):
    """Attention without its tensors."""

    dtype: str
    sequences: str
    lengths: Lengths
    longest: tuple[int, int]  # the queries and keys of a sequence. Only speed depends on these.
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: Window
    scale: Scale
    scores: Scores
    has_sinks: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def batch(self) -> int:
        return 1 if self.sequences == PACKED else self.lengths.sequences

    @property
    def has_left_edge(self) -> bool:
        return self.window.left < self.longest[1]

    @property
    def is_causal(self) -> bool:
        return self.window.right < UNBOUNDED and not self.has_left_edge

    @property
    def is_triangular(self) -> bool:
        """Whether a sequence's work tiles differ much in length."""
        return self.is_causal and self.sequences != PACKED

    @property
    def is_plain(self) -> bool:
        return self.sequences == DENSE and self.scores == Scores() and not self.has_sinks

    @property
    def is_long(self) -> bool:
        """Whether a taller tile, which loads less, repays what it wastes at the edges."""
        least = _LONG_CAUSAL if self.is_causal else _LONG
        return min(self.longest) >= least and not self.has_left_edge

    def slots(self, lines: int, size: int) -> int:
        """Of a batch entry, with so many lines in all, and `size` in a slot."""
        if self.sequences == PACKED:
            return lines // size + self.lengths.sequences
        return ceil_div(lines, size)

    def reach(self, lines: int, size: int) -> int:
        """How many of so many lines a tile of this size meets at most."""
        return max(1, min(lines, self.window.left + self.window.right + size))


class Tiling(NamedTuple):
    """Of a forward kernel."""

    consumers: int
    tile_keys: int
    query_stages: int = 2
    cluster: int = 2  # the largest
    holds_queries: bool = False


def tiling_for(problem: Problem) -> Tiling:
    key_size, value_size = round_up(problem.key_size, 64), round_up(problem.value_size, 64)
    is_wide, is_masked = key_size + value_size > 256, bool(problem.scores.mask_dtype)
    if problem.longest[0] * problem.group <= WGMMA_ROWS:
        return Tiling(1, 64 if is_wide else 128, query_stages=1, cluster=1)
    if is_wide:
        tile_keys = 64 if is_masked else 80 if value_size > 128 or key_size > 192 else 128
        return Tiling(2, tile_keys, query_stages=1)
    if key_size == value_size == 64 and not is_masked:
        return Tiling(3, 128)
    if key_size == value_size == 128 and problem.is_long and problem.is_plain:
        return Tiling(3, 80)
    return Tiling(
        2, 128 if value_size <= 128 else 96, holds_queries=key_size <= 128 and not is_masked
    )


def forward(
    problem: Problem,
    card: Card,
    max_sms: int | None = None,
    may_split: bool = True,
) -> tuple[ForwardSpec, ForwardSizes]:
    consumers, tile_keys, query_stages, cluster, holds_queries = tiling_for(problem)
    (queries, keys), group, height = problem.longest, problem.group, consumers * WGMMA_ROWS
    rows = max(1, min(queries, height))
    heads = max(n for n in range(1, min(group, height // rows) + 1) if group % n == 0)
    # A cluster's tiles are those of several heads, or else neighbours where no window parts them.
    by_heads = group // heads % cluster == 0
    by_rows = problem.window == Window() and ceil_div(queries, rows) >= 4 * cluster
    if not ((by_heads or by_rows) and resident_workers(card, max_sms, cluster, hybrid=False)[0]):
        cluster = 1
    cluster_rows, cluster_heads = (rows, heads * cluster) if by_heads else (rows * cluster, heads)
    workers = resident_workers(card, max_sms, cluster, hybrid=False)[0]

    slots, head_blocks = (
        problem.slots(problem.lengths.queries, cluster_rows),
        problem.heads // cluster_heads,
    )
    filled = ceil_div(problem.lengths.queries, cluster_rows) * head_blocks * problem.batch
    steps = ceil_div(problem.reach(keys, rows), tile_keys)
    splits = max(1, min(workers // filled, steps // _SPLIT_STEPS, MAX_SPLITS)) if may_split else 1
    head_bytes = 2 * problem.reach(keys, workers * rows) * (problem.key_size + problem.value_size)
    key_heads = max(1, int(_L2_SHARE * card.l2_bytes / head_bytes))
    section = key_heads * ceil_div(group, cluster_heads) * splits
    order = Order.of(slots, problem.batch * head_blocks * splits, section, problem.is_triangular)
    schedule = ForwardSchedule(
        order=order,
        window=problem.window,
        slots=slots,
        rows=Divisor.of(rows),
        heads=heads,
        rank_rows=0 if by_heads else rows,
        rank_heads=heads if by_heads else 0,
        cluster_rows=Divisor.of(cluster_rows),
        cluster_heads=cluster_heads,
        head_blocks=Divisor.of(head_blocks),
        group=Divisor.of(group),
        splits=Divisor.of(splits),
        step_keys=Divisor.of(tile_keys),
    )
    sizes = round_up(problem.key_size, 64), round_up(problem.value_size, 64)
    spec = ForwardSpec(
        problem.dtype,
        *sizes,
        consumers,
        tile_keys,
        query_stages,
        problem.sequences,
        problem.scores,
        problem.has_sinks,
        splits > 1,
        holds_queries,
    )
    workers = min(workers, order.tickets)
    return spec, ForwardSizes(
        schedule, problem.lengths, problem.scale, workers, cluster, _is_uncapped(card, max_sms)
    )


def backward(
    problem: Problem, card: Card, max_sms: int | None = None, may_split: bool = True
) -> tuple[BackwardSpec, BackwardSizes]:
    is_narrow = max(problem.key_size, problem.value_size) <= 64
    sizes = (round_up(x, 64 if is_narrow else 128) for x in (problem.key_size, problem.value_size))
    spec = BackwardSpec(problem.dtype, next(sizes), next(sizes), problem.sequences, problem.scores)
    workers, group = resident_workers(card, max_sms, 1, hybrid=False)[0], problem.group
    filled = ceil_div(problem.lengths.keys, spec.tile_keys) * problem.key_heads * problem.batch
    divisors = [n for n in range(1, group + 1) if group % n == 0] if may_split else [1]
    parts = next((n for n in divisors if filled * n >= _LEAST_WAVES * workers), divisors[-1])

    steps = ceil_div(problem.reach(problem.longest[0], spec.tile_keys), spec.step_queries)
    steps = steps * group // parts
    # Work tiles must follow one another closely, or the queries' sums leave L2 in between. A left
    # edge already sets each behind the one before, and heads abreast would multiply that distance.
    if problem.has_left_edge:
        abreast = section = 1
    else:
        abreast = group // parts
        section = round(_STAGGER * workers / (steps * (0.6 if problem.is_causal else 1)))
    slots, heads = problem.slots(problem.lengths.keys, spec.tile_keys), problem.key_heads * parts
    order = Order.of(slots, problem.batch * heads, section, problem.is_triangular)
    schedule = BackwardSchedule(
        order=order,
        window=problem.window,
        heads=Divisor.of(heads),
        parts=Divisor.of(parts),
        group=group // parts,
        abreast=Divisor.of(abreast),
        tile_keys=Divisor.of(spec.tile_keys),
        step_queries=Divisor.of(spec.step_queries),
    )
    of_entry = problem.slots(problem.lengths.queries, spec.step_queries)
    query_slots = Slots(
        Divisor.of(problem.heads),
        Divisor.of(of_entry),
        schedule.step_queries,
        of_entry * problem.batch * problem.heads,
    )
    workers = min(workers, order.tickets)
    spec = dataclasses.replace(spec, has_parts=parts > 1)
    return spec, BackwardSizes(
        schedule, problem.lengths, query_slots, problem.scale, workers, _is_uncapped(card, max_sms)
    )


def _is_uncapped(card: Card, max_sms: int | None) -> int:
    return int((max_sms or card.sms) >= card.sms)
