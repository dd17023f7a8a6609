"""What a kernel is compiled for, and what it is then called with.

Sizes, strides, the cluster and the schedule are all arguments, so one binary serves every shape
and both halves of a hybrid launch.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hopper_gemm.plan.config import MAX_STAGES
from hopper_gemm.plan.convolution.im2col import Im2col, Unfolding
from hopper_gemm.plan.dtypes import FLOAT8_MAX, ITEM_BYTES, SHORT_NAMES, SPLIT_TERMS, dtype_name
from hopper_gemm.plan.gemm.elastic import Elastic
from hopper_gemm.plan.gemm.groups import Grouping, Groups
from hopper_gemm.plan.gemm.schedule import Launch, Schedule
from hopper_gemm.plan.hardware import (
    BARRIER_BYTES,
    CORE_LINES,
    CTA_SMEM_BYTES,
    LINE_BYTES,
    SMEM_BYTES,
    WARPGROUP,
    WARPGROUP_WARPS,
    WGMMA_ROWS,
    swizzle_span,
)
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.layout import Gap, Layout
from hopper_gemm.plan.packed.decoding import Decoding, FactorBox, factor_boxes
from hopper_gemm.plan.program import DISCARD, PLAIN, SCALES, Program
from hopper_gemm.plan.tiles import OperandTile, Subtile

MAX_TILE_WARPS = 12  # consumer warps on one tile; each has a Stream-K counter
MAX_SPLIT_TILES = 256  # sizes a set of Stream-K counters
BLOCK_WARPS = 16  # that finish a 256x256 block of the output, and exchange their absmax
EXCHANGE_BYTES = 2 * (BARRIER_BYTES + 4 * BLOCK_WARPS)  # two, which alternate
_BYTES_AHEAD = 64 << 10

# How a result gets from shared to global memory: by TMA; or by threads, which store 16 bytes of a
# row at a time, or 16 bytes of a column, or single items.
BY_TMA, BY_ROWS, BY_COLUMNS, BY_ITEMS = "tma", "rows", "columns", "items"


class Input(NamedTuple):
    """How an epilogue reads a tensor that broadcasts to the output's shape."""

    dtype: str
    by_row: bool  # whether it differs from row to row
    by_col: bool
    is_paired: bool  # two columns come in one load
    period: int = 0  # it has so many columns, and repeats

    @property
    def is_matrix(self) -> bool:
        return self.by_row and self.by_col


class EpilogueSpec(NamedTuple):
    """An epilogue as the kernel is compiled for it: its program, and the form of each input."""

    program: Program = PLAIN
    inputs: tuple[Input, ...] = ()
    is_transposed: bool = False  # the kernel's rows are the program's columns

    @property
    def parts(self) -> int:
        """How many sums make one element of the result: a gate takes two."""
        return 2 if self.program.is_gated else 1

    @property
    def matrix_inputs(self) -> int:
        return sum(form.is_matrix for form in self.inputs)

    @property
    def is_light(self) -> bool:
        """Whether it needs few registers. A reduction along the kernel's rows takes two."""
        kinds = [kind for _, kind in self.program.results[1:] if kind != SCALES]
        return self.matrix_inputs == 0 and all(map(self.keeps_rows, kinds))

    @property
    def is_heavy(self) -> bool:
        """Whether it holds too much for each column to run beside the sums of the largest tiles.

        A sum along the rows does not count. It spills a little there, but smaller tiles lose more.
        """
        reductions = sum(not self.keeps_rows(kind) for _, kind in self.program.reductions)
        held = max(sum(x.by_col for x in self.inputs) + reductions, len(self.program.matrices))
        return self.matrix_inputs > 0 and held > 2

    def keeps_rows(self, kind: str) -> bool:
        """Whether this output has one value for each of the kernel's rows."""
        return kind.startswith("column" if self.is_transposed else "row")

    @property
    def exchanges(self) -> bool:
        """Whether a block of the result, which shares a scale, spans several warps."""
        return self.program.block is not None and self.program.block[0] > 1


@dataclass(frozen=True)
class GemmSpec:
    """All that the GEMM kernel is compiled for, and the sizes that follow from it."""

    dtype: str
    b_dtype: str  # differs only where the two kinds of FP8 are mixed
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    tile_m: int
    tile_n: int
    tile_k: int
    max_stages: int
    pingpong: bool  # each consumer takes every other tile, rather than a part of each
    store: str
    promotes: bool  # can add each K step to the accumulator itself, rounding where WGMMA truncates
    scale_runs: tuple[int, ...]  # with block scales: how many rows of A, and of B, share one
    atomic: bool  # Stream-K adds its splits as they come, rather than in order
    epilogue: EpilogueSpec
    stacked: int = 0  # further matrices of B, whose rows follow the first's
    terms: int = 0  # further products, which follow the first along K
    is_elastic: bool = False  # each call says how many of a tile's columns it uses
    grouping: Grouping | None = None
    scans_offsets: bool = False  # it finds its work in the groups' offsets, without a table
    decoding: Decoding | None = None  # of a packed A
    group_depth: int = 0  # the K of a stage that shares one of its scales
    unfolding: Unfolding | None = None  # of a convolution
    gaps: int = 0  # the kinds of gap between the result's rows

    @cached_property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        # As in `a @ b`: n is row-major, and t its transpose.
        layout = ("n" if self.a_k_major else "t") + ("t" if self.b_k_major else "n")
        features = {
            str(self.grouping): self.grouping,
            "scanning": self.scans_offsets,
            f"{self.decoding}g{self.group_depth}": self.decoding,
            str(self.unfolding): self.unfolding,
            f"gaps{self.gaps}": self.gaps,
            "elastic": self.is_elastic,
            "pingpong": self.pingpong,
            "promoted": self.promotes,
            "scaled" + "x".join(map(str, self.scale_lines)): self.scale_runs,
            "threadstore": self.store == BY_ITEMS and self.epilogue.program.delivery != DISCARD,
            "columnstore": self.store == BY_COLUMNS,
            "atomic": self.atomic,
            f"stack{1 + self.stacked}": self.stacked,
            f"terms{1 + self.terms}": self.terms,
            self.epilogue.program.name: self.epilogue.program != PLAIN,
        }
        return "_".join(
            ["gemm", dtype_name(self.dtype, self.b_dtype), SHORT_NAMES[self.out_dtype], layout]
            + [f"{self.tile_m}x{self.tile_n}x{self.tile_k}x{self.stages}"]
            + [feature for feature, present in features.items() if present]
        )

    @property
    def tma_store(self) -> bool:
        return self.store == BY_TMA

    @property
    def group_axis(self) -> str:
        """What the groups cut, if there are any."""
        return self.grouping.axis if self.grouping else ""

    @property
    def gathered(self) -> str:
        """The operand, "a" or "b", that the producer's threads load instead of TMA, if any."""
        return self.grouping.gathered if self.grouping else ""

    @property
    def unfolded(self) -> str:
        """The operand, "a" or "b", that TMA unfolds from images, if any."""
        return self.unfolding.operand if self.unfolding else ""

    @cached_property
    def a(self) -> OperandTile:
        parts = self.epilogue.parts if self.epilogue.is_transposed else 1
        if self.decoding:
            depth = self.tile_k * self.decoding.bits // 8
            return OperandTile(self.tile_m, depth, "uint8", True, parts)
        return OperandTile(self.tile_m, self.tile_k, self.dtype, self.a_k_major, parts)

    @cached_property
    def factor_boxes(self) -> tuple[FactorBox, ...]:
        """Where a stage has the scales and the zero points of a packed A."""
        if not self.decoding:
            return ()
        groups = self.tile_k // self.group_depth
        return factor_boxes(self.decoding, self.a.parts, self.out_rows, groups)

    @cached_property
    def steps_ahead(self) -> int:
        """How many stages of a packed A go to L2 early. With 8 bits, DRAM has no time to spare."""
        is_known = self.decoding is not None and self.decoding.bits == 4 and not self.grouping
        return _BYTES_AHEAD // self.a.bytes if is_known else 0

    @cached_property
    def factor_bytes(self) -> int:
        return self.factor_boxes[-1].end if self.decoding else 0

    @cached_property
    def b(self) -> OperandTile:
        parts = 1 if self.epilogue.is_transposed else self.epilogue.parts
        return OperandTile(self.tile_n, self.tile_k, self.b_dtype, self.b_k_major, parts)

    @cached_property
    def further_operands(self) -> int:
        """How many matrices the stack and the further terms have."""
        return self.stacked + self.terms * (1 + self.b.parts)

    @cached_property
    def out_rows(self) -> int:
        """The rows of a tile of the result: half of `tile_m`, if it is gated and swapped."""
        return self.tile_m // self.a.parts

    @cached_property
    def out_cols(self) -> int:
        """The columns of a tile of the result: half of `tile_n`, if it is gated and upright."""
        return self.tile_n // self.b.parts

    @cached_property
    def consumers_per_tile(self) -> int:
        """Consumer warpgroups that work on one tile. A swapped gate gives each two slabs."""
        return 1 if self.pingpong else {64: 1, 128: 2, 192: 3, 256: 2}[self.out_rows]

    @cached_property
    def consumers(self) -> int:
        return 2 if self.pingpong else self.consumers_per_tile

    @cached_property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP

    @cached_property
    def slabs(self) -> int:
        """Slabs of 64 rows that one consumer multiplies."""
        return self.tile_m // (self.consumers_per_tile * WGMMA_ROWS)

    @cached_property
    def out_slabs(self) -> int:
        """Those of the result. A swapped gate takes two slabs for each: gates, and partners."""
        return self.slabs // self.a.parts

    @cached_property
    def sums(self) -> int:
        """How many of a tile's sums a consumer thread holds."""
        return self.slabs * self.tile_n // 2

    @cached_property
    def accumulator_registers(self) -> int:
        """The registers that a consumer thread needs for its sums."""
        product_cols = self.promoted_cols if self.promotes else 0
        # A step of A, as fp32 and as its terms.
        of_a = self.tile_k // 2 + SPLIT_TERMS * self.tile_k // 4 if self.splits_operands else 0
        return self.sums + product_cols // 2 + of_a

    @cached_property
    def promoted_cols(self) -> int:
        """Columns promoted at a time: half of a tile that leaves no room for a second slab."""
        fits = (self.slabs + 1) * self.tile_n // 2 <= self.max_accumulator_registers
        return self.tile_n if fits else self.tile_n // 2

    @cached_property
    def promotes_every_step(self) -> bool:
        return self.promotes and self.dtype in FLOAT8_MAX

    @cached_property
    def splits_operands(self) -> bool:
        """Whether its stages hold fp32, which the consumers split into bf16 terms."""
        return self.dtype == "float32"

    @cached_property
    def b_term(self) -> OperandTile:
        """One of those terms, of a stage of B."""
        return OperandTile(self.tile_n, self.tile_k, "bfloat16", self.b_k_major)

    @cached_property
    def term_buffer_bytes(self) -> int:
        """The shared memory for B's terms, of two stages."""
        return 2 * SPLIT_TERMS * self.b_term.bytes if self.splits_operands else 0

    @cached_property
    def scale_lines(self) -> tuple[int, ...]:
        """Rows and columns of a tile that share a block scale: a long run of them, or one."""
        if not self.scale_runs:
            return ()
        rows, cols = map(math.gcd, self.scale_runs, (self.tile_m, self.out_cols))
        # A thread keeps the scales of all runs of columns in registers.
        are_few = cols % CORE_LINES == 0 and self.tile_n <= 8 * cols
        return rows, (cols if are_few else 1)

    @cached_property
    def scale_counts(self) -> tuple[int, ...]:
        """How many scales a stage has of A and of B. A bulk copy moves multiples of 16 bytes."""
        counts = map(operator.floordiv, (self.tile_m, self.tile_n), self.scale_lines)
        return tuple(round_up(count, 4) for count in counts)

    @cached_property
    def scale_bytes(self) -> int:
        """The bytes of the scales in one stage."""
        return 4 * sum(self.scale_counts)

    @cached_property
    def scales_single_columns(self) -> bool:
        """Whether a stage has a block scale for each column of B."""
        return bool(self.scale_lines) and self.scale_lines[1] == 1

    @cached_property
    def register_split(self) -> tuple[int, int] | None:
        """Registers of a producer thread and a consumer thread, where equal parts are too few."""
        if self.consumers == 1 or self.accumulator_registers <= 64:
            return None
        if self.consumers == 3:
            return 32, 160
        is_producer_busy = self.gathered or self.unfolded
        return (40, 232) if self.accumulator_registers <= 160 or is_producer_busy else (24, 240)

    @cached_property
    def max_accumulator_registers(self) -> int:
        """The most registers that the sums can take before the kernel would spill."""
        if self.consumers < 3:
            return 192 if self.gathered or self.unfolded else 208
        # ptxas fits each WGMMA into the 128 registers that a thread starts with, and needs 26.
        # With promotion, the sums are shared between two sets of registers.
        return 128 if self.promotes else 96

    @cached_property
    def ctas_per_sm(self) -> int:
        """Two, where half of an SM's shared memory and 128 registers will do."""
        is_small = self.consumers == 1 and self.sums <= 32 and self.accumulator_registers <= 96
        return 2 if is_small and 2 * self.smem_bytes + CTA_SMEM_BYTES <= SMEM_BYTES else 1

    @cached_property
    def splits_in_flight(self) -> int:
        """How many splits Stream-K's fixup has the registers to load at once."""
        spare_registers = 128 if self.consumers == self.ctas_per_sm == 1 else 64
        return max(1, min(4, spare_registers // self.sums))

    @cached_property
    def has_spare_registers(self) -> bool:
        """Whether a consumer can keep a dozen more numbers beside its sums."""
        spare = self.max_accumulator_registers - self.accumulator_registers
        return spare >= 64 and self.epilogue.is_light and not self.defers_store

    @cached_property
    def sums_fit_stages(self) -> bool:
        """Whether Stream-K's splits can meet in a cluster, in the memory of their stages."""
        room = self.stages * (self.a.bytes + self.b.bytes)
        return not self.atomic and 4 * self.tile_m * self.tile_n <= room

    @cached_property
    def releases_early(self) -> bool:
        """Whether a consumer that has to wait for a stage first frees the one before."""
        return self.is_elastic and not self.pingpong

    @cached_property
    def defers_store(self) -> bool:
        """Whether a finished tile can wait in registers, in 16 bits, beside the next one's sums."""
        program = self.epilogue.program
        is_simple = self.tma_store and len(program.matrices) == 1 and self.epilogue.is_light
        is_shared = self.consumers == self.consumers_per_tile == 2
        has_room = is_shared and self.slabs == 1 and not self.promotes
        return is_simple and has_room and ITEM_BYTES[self.out_dtype] == 2 and self.tile_n > 128

    @cached_property
    def subtile(self) -> Subtile:
        """The unit in which a warp stores its rows."""
        item_bytes = ITEM_BYTES[self.out_dtype]
        # Further matrices take registers and buffers for each subtile. In a packed product's wide
        # tile, narrow buffers leave room for a third stage.
        is_wide = self.epilogue.is_light and not (self.decoding and self.tile_n > 128)
        widest = (64 if is_wide else 32) * min(item_bytes, 2)
        cols = min(swizzle_span(self.out_cols * item_bytes), widest) // item_bytes
        most = (LINE_BYTES // ITEM_BYTES[dtype] for dtype in self._out_dtypes)
        return Subtile(self.out_dtype, min(cols, *most) * item_bytes)

    @cached_property
    def matrix_subtiles(self) -> tuple[Subtile, ...]:
        """The same columns, in the dtype of each output matrix."""
        return tuple(Subtile(x, self.subtile.cols * ITEM_BYTES[x]) for x in self._out_dtypes)

    @cached_property
    def _out_dtypes(self) -> list[str]:
        return self.epilogue.program.matrix_dtypes(self.out_dtype)

    @cached_property
    def subtile_buffers(self) -> int:
        """How many subtiles a warp can have in flight: what the stages leave room for."""
        room = (self._room - self.stages * self._stage_bytes) // self._buffer_bytes
        return 1 if self.is_elastic else min(room, self.subtiles)

    @cached_property
    def subtiles(self) -> int:
        """How many subtiles one warp stores of one tile."""
        return self.out_slabs * self.row_subtiles

    @cached_property
    def row_subtiles(self) -> int:
        """How many subtiles lie side by side in a tile."""
        return self.out_cols // self.subtile.cols

    @cached_property
    def stages(self) -> int:
        return min(self.max_stages, (self._room - self._buffer_bytes) // self._stage_bytes)

    @cached_property
    def stages_in_half_an_sm(self) -> int:
        """The most that leave room for a second CTA, beside buffers for a whole tile."""
        half = (SMEM_BYTES - CTA_SMEM_BYTES) // 2
        return max(2, (half - self.subtiles * self._buffer_bytes) // self._stage_bytes)

    def stages_at(self, width: int) -> int:
        """How many stages a call has. Narrow ones share out the memory of the widest."""
        if not self.is_elastic:
            return self.stages
        return min(MAX_STAGES, self.ring_bytes // (self.a.bytes + width * self.b.line_bytes))

    @cached_property
    def ring_bytes(self) -> int:
        """The shared memory of all the stages."""
        if self.is_elastic:
            return min(self.max_stages * self._stage_bytes, self._room - self._buffer_bytes)
        return self.stages * self._stage_bytes

    @cached_property
    def smem_bytes(self) -> int:
        used = self.ring_bytes + self.subtile_buffers * self._buffer_bytes
        return used + SMEM_BYTES - self._room

    @cached_property
    def _room(self) -> int:
        """The shared memory that is left for stages and buffers."""
        barriers = 2 * BARRIER_BYTES * MAX_STAGES if self.is_elastic else 0
        exchange = EXCHANGE_BYTES if self.epilogue.exchanges else 0
        return SMEM_BYTES - barriers - exchange - self.term_buffer_bytes

    @cached_property
    def _stage_bytes(self) -> int:
        barriers = 0 if self.is_elastic else 2 * BARRIER_BYTES
        return self.a.bytes + self.b.bytes + self.scale_bytes + self.factor_bytes + barriers

    @cached_property
    def _buffer_bytes(self) -> int:
        """The bytes of one subtile's buffers, for every warp and matrix."""
        warps = self.consumers * WARPGROUP_WARPS
        return warps * len(self.matrix_subtiles) * max(x.bytes for x in self.matrix_subtiles)


class ScaleGrid(NamedTuple):
    """An operand's block scales: that of (row, k) is at `(row >> line_shift, k >> depth_shift)`."""

    layout: Layout
    line_shift: int
    depth_shift: int
    first_line: int  # above 0 for the second half of a gated B


class PackedScales(NamedTuple):
    """Where an operand's records lie, counted in scales."""

    first: int
    pitch: int  # from one block of K to the next
    depth_shift: int


class GemmArguments(NamedTuple):
    """All of a call that stays the same from call to call. Most layouts have two batch sizes."""

    a: Sequence[Layout]  # M x K, for each part
    b: Sequence[Layout]  # N x K
    further: Sequence[Layout]  # the stack, and then each further term's A and B
    factors: Sequence[Layout]  # of a packed A
    group_shift: Sequence[int]  # one, beside any factors
    groups: Sequence[Groups]  # one, for a kernel that scans the offsets
    scales: Sequence[PackedScales]  # of A and of B, or none
    inputs: Sequence[Layout]  # the epilogue's
    matrices: Sequence[Layout]  # its outputs of M x N
    partials: Sequence[Layout]  # of its reductions
    gaps: Sequence[Gap]  # between the rows of its outputs
    im2col: Sequence[Im2col]  # one, for a convolution
    elastic: Elastic
    schedule: Schedule
    launches: int  # two for a hybrid pair
    first: Launch
    second: Launch
