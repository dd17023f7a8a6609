"""What the quantize kernel is compiled for, and how it covers a matrix.

All of it is in the orientation in which the source lies in memory: its rows are contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SHORT_NAMES
from hopper_gemm.plan.float8.blocks import WHOLE, Block, scales_shape
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout, Matrix, access_name

THREADS = 256
SIDE = 8  # of the fragment that a thread holds
_SQUARE_TILE = (128, 128)
_ROW_TILES = ((32, 512), (8, 2048))  # a cluster of these holds whole rows
_MAX_CLUSTER = 8


class Target(NamedTuple):
    """One result of the kernel: its blocks, and whether it is the source's transpose."""

    block: Block
    transposes: bool


@dataclass(frozen=True)
class QuantizeSpec:
    """All that the quantize kernel is compiled for."""

    source_dtype: str
    dtype: str
    targets: tuple[Target, ...]
    tile: tuple[int, int]
    is_clustered: bool
    # A block too large for a cluster takes two launches: one measures it, and the next converts.
    measures: bool
    converts: bool
    vector_loads: bool
    vector_stores: bool

    @property
    def resident_ctas(self) -> int:
        """The fewest CTAs on an SM: while some wait for their absmax, others keep DRAM busy."""
        if self.source_dtype == "float32" or not self.vector_loads:
            return 2
        return 4 if len(self.targets) == 1 else 3

    @property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        words = ["quantize" if self.converts else "absmax"]
        words += [SHORT_NAMES[self.source_dtype], SHORT_NAMES[self.dtype]]
        for block, transposes in self.targets:
            sides = "x".join("all" if side == WHOLE else str(side) for side in block)
            words.append(sides + "t" if transposes else sides)
        return "_".join([*words, access_name(self.vector_loads, self.vector_stores)])


class QuantizeArguments(NamedTuple):
    """All of a call that stays the same from call to call."""

    source: Layout
    data: Sequence[Layout]  # of each target, in its own orientation
    scales: Sequence[Layout]  # of each target, and of its absmax between two launches
    cluster_rows: int
    cluster_cols: int
    clusters_across: int
    clusters: int


def plan_quantize(
    x: Matrix, source_dtype: str, dtype: str, block: Block, transposed: bool
) -> tuple[list[QuantizeSpec], QuantizeArguments]:
    """The launches that quantize `x` and, on request, its transpose. Scales are column-major."""
    layout = x.layout
    source = x.transposed() if layout.is_column_major else x
    targets, data, scales = [], [], []
    for flips in [False, True] if transposed else [False]:
        rows, cols = (layout.cols, layout.rows) if flips else (layout.rows, layout.cols)
        down, across = scales_shape((rows, cols), block)
        own_scales, transposes = Layout(down, across, 1, down), flips != layout.is_column_major
        targets.append(Target((block[1], block[0]) if transposes else block, transposes))
        data.append(Layout(rows, cols, cols, 1))
        scales.append(own_scales.transposed() if transposes else own_scales)

    rows, cols = source.layout.rows, source.layout.cols
    tile, cluster = _SQUARE_TILE, (1, 1)
    passes = [(True, True)]  # whether each launch measures, and whether it converts
    row_tile = next((tile for tile in _ROW_TILES if cols <= tile[1] * _MAX_CLUSTER), None)
    if targets == [Target((1, WHOLE), False)] and row_tile:
        tile, cluster = row_tile, (1, ceil_div(cols, row_tile[1]))
    elif WHOLE in block:
        passes = [(True, False), (False, True)]
    else:
        cluster = ceil_div(block[0], tile[0]), ceil_div(block[1], tile[1])
    vector_loads = source.is_row_major(ITEM_BYTES[source_dtype]) and cols % SIDE == 0
    vector_stores = all(x.cols % SIDE == 0 for x in data)
    specs = [
        QuantizeSpec(
            source_dtype,
            dtype,
            tuple(targets),
            tile,
            is_clustered=cluster != (1, 1),
            measures=measures,
            converts=converts,
            vector_loads=vector_loads,
            vector_stores=vector_stores,
        )
        for measures, converts in passes
    ]
    down, across = ceil_div(rows, tile[0] * cluster[0]), ceil_div(cols, tile[1] * cluster[1])
    return specs, QuantizeArguments(source.layout, data, scales, *cluster, across, down * across)
