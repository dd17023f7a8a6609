"""A plan, in words."""

import string
from collections.abc import Iterator, Mapping, Sequence

from hopper_gemm.plan.config import width_of
from hopper_gemm.plan.dtypes import SHORT_NAMES, dtype_name
from hopper_gemm.plan.gemm.groups import COLUMNS, DEPTH, ROWS
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.schedule import CtaCoord
from hopper_gemm.plan.integers import ceil_div

_PICTURE_ROWS, _PICTURE_COLS = 32, 24
_SPLIT_MARK = "*"


def describe(plan: Plan) -> str:
    """The table that `explain` prints."""
    return table(sections_of(plan))


def table(sections: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(
        f"{title if index == 0 else '':<15}{line}"
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def sections_of(plan: Plan) -> dict[str, list[str]]:
    """The table's titles, each with its lines."""
    problem, spec, schedule = plan.problem, plan.spec, plan.schedule
    given = problem.swapped() if plan.config.swap_ab else problem
    dtypes = dtype_name(given.dtype, given.b_dtype or given.dtype)
    size = schedule.block_m * schedule.block_n
    ctas = schedule.workers.value * size
    blocks = schedule.whole_blocks + schedule.split_blocks
    slots = plan.card.sms * (spec.ctas_per_sm if ctas > plan.card.sms else 1)
    resident = min(schedule.workers.value, max(1, slots // size))
    last_wave = schedule.split_blocks / schedule.split_workers.value
    waves = ceil_div(schedule.whole_blocks, resident) + last_wave
    tiles = ceil_div(problem.m, spec.out_rows) * ceil_div(problem.n, plan.out_cols) * problem.batch
    batch = f"{problem.batch} x " if problem.batch > 1 else ""
    grouping, at_most, at_least = "", "", ""
    if spec.grouping:
        axis = "K" if spec.group_axis == DEPTH else "M"
        batch, grouping = "", f", in {problem.batch} groups along {axis}"
    if spec.group_axis in (ROWS, COLUMNS):  # every group may end just inside a block
        tiles, at_most, at_least = tiles // problem.batch, "at most ", "at least "
    names = "b" * len(problem.a) + "a" if plan.config.swap_ab else "abb"
    return {
        "problem": [
            f"{batch}({given.m} x {given.k}) @ ({given.k} x {given.n}){grouping}, "
            f"{dtypes} -> {SHORT_NAMES[problem.out_dtype]}"
            + (f", decoding {spec.decoding.format}" if spec.decoding else "")
            + (", computed transposed" if plan.config.swap_ab else "")
        ],
        "card": [f"{plan.card.name}, {plan.card.sms} SMs"],
        "config": [str(plan.config)],
        "kernel": [spec.name],
        "launches": [
            f"{launch.workers * size} CTAs in clusters of {launch.cluster_m}x{launch.cluster_n}"
            + (f", times {launch.cluster_k.value} along K" if launch.cluster_k.value > 1 else "")
            + f", {spec.threads} threads each"
            for launch in plan.launches
        ],
        "loop nest": list(_loop_nest(plan)),
        "waves": [
            f"{at_most}{waves:.2f}, "
            f"for {blocks} blocks of {schedule.block_m}x{schedule.block_n} tiles"
        ],
        "SM use": [
            f"{min(ctas, plan.card.sms)} of {plan.card.sms} SMs; "
            f"{at_least}{tiles / (waves * slots):.0%} of the card's time goes to real tiles"
        ],
        "shared memory": [f"{spec.smem_bytes:,} bytes a CTA, with {plan.stages} stages"],
        "workspace": [f"{plan.workspace_bytes:,} bytes" if plan.workspace_bytes else "none"],
        "copies": [
            f"{name}: {copy.bytes:,} bytes, by {copy.spec.name}"
            for name, copy in zip(names, plan.operands.copies, strict=False)
            if copy
        ]
        or ["none"],
    }


def picture(plan: Plan) -> str:
    """The output's top left corner, with the CTA that takes each tile and the wave it comes in."""
    schedule = plan.schedule
    rows = ceil_div(plan.problem.m, plan.spec.out_rows)
    cols = ceil_div(plan.problem.n, plan.out_cols)
    cells = [[""] * min(cols, _PICTURE_COLS) for _ in range(min(rows, _PICTURE_ROWS))]
    for row, line in enumerate(cells):
        for col in range(len(line)):
            line[col] = _cell(plan, row, col)
    legend = (
        "Each tile shows its CTA and its wave (a, b, ...)."
        + (
            f" {_SPLIT_MARK} marks the first CTA of a tile cut along K."
            if schedule.split_blocks
            else ""
        )
        + f" Shown: {len(cells)} x {len(cells[0])} of {rows} x {cols} tiles."
    )
    width = max(len(cell) for line in cells for cell in line)
    return "\n".join([legend, *(" ".join(cell.rjust(width) for cell in line) for line in cells)])


def _cell(plan: Plan, row: int, col: int) -> str:
    """One tile's entry in the picture. This inverts `Schedule.tile`."""
    schedule = plan.schedule
    (block_row, cta_row), (block_col, cta_col) = (
        divmod(row, schedule.block_m),
        divmod(col, schedule.block_n),
    )
    band, row_in_band = schedule.band_height.divmod(block_row)
    height = schedule.last_height if band == schedule.last_band else schedule.band_height
    if band & schedule.serpentine:
        block_col = schedule.blocks_n - 1 - block_col
    block = band * schedule.band_blocks.value + block_col * height.value + row_in_band
    assert schedule.tile(block, CtaCoord(0, cta_row, cta_col))[:2] == (row, col)
    wave, worker = schedule.workers.divmod(block)
    mark = string.ascii_lowercase[wave % len(string.ascii_lowercase)]
    if block >= schedule.whole_blocks:
        split_rank = (
            (block - schedule.whole_blocks) * schedule.split_workers.value // schedule.split_blocks
        )
        worker, mark = schedule.first_split_worker + split_rank, _SPLIT_MARK
    return f"{(worker * schedule.block_n + cta_col) * schedule.block_m + cta_row}{mark}"


def _loop_nest(plan: Plan) -> Iterator[str]:
    """The schedule as lines of pseudocode."""
    spec, schedule = plan.spec, plan.schedule
    rows, cols = schedule.block_m * spec.out_rows, schedule.block_n * plan.out_cols
    unit = cols if spec.group_axis == COLUMNS else rows
    yield f"for worker in 0..{schedule.workers.value}, all at once:"
    if schedule.whole_blocks:
        traversal = "group by group" if spec.grouping else plan.config.traversal
        order = f"{traversal}, in bands of {schedule.band_height.value * unit} rows"
        yield (
            f"  for block in worker..{schedule.whole_blocks} step {schedule.workers.value}:"
            f"  # {rows}x{cols}, {order}"
        )
        backwards = "  # backwards in every other block" if schedule.reverse_k else ""
        depth = "the group's K" if spec.group_axis == DEPTH else f"0..{plan.operands.k}"
        yield f"    for k in {depth} step {spec.tile_k}:{backwards}"
        yield f"      each CTA: {spec.tile_m}x{width_of(plan.config)} += A @ B"
    if schedule.split_blocks:
        yield (
            f"  then {schedule.split_workers.value} workers share the {schedule.k_steps} K steps "
            f"of each of {schedule.split_blocks} blocks "
            f"(Stream-K, {'atomic' if spec.atomic else 'ordered'})"
        )
