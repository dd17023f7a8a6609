"""What attention's kernels are compiled for, and what they are then called with."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hopper_gemm.plan.attention.schedule import BackwardSchedule, ForwardSchedule
from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.hardware import SMEM_BYTES, WARPGROUP, WGMMA_ROWS
from hopper_gemm.plan.integers import Divisor
from hopper_gemm.plan.tiles import OperandTile

# Where the sequences are: in a batch; in one whose keys' bounds are on the device; or packed.
DENSE, BOUNDED, PACKED = "", "bounded", "packed"
RECORD_BYTES = 64  # of a work tile in shared memory, or of a packed sequence in their table
MAX_HEAD_SIZE = 256
MAX_SPLITS = 64
COMBINE_WARPS = 4  # of a CTA. Each takes a row.
_SMALL_BYTES = 1024  # barriers and records


class Scores(NamedTuple):
    """What is done to the products of queries and keys, beside a scale."""

    is_capped: bool = False
    mask_dtype: str = ""  # "bool" for a mask that hides, and a float's for one that is added
    is_signed: bool = False  # the scale may be zero or less

    @property
    def are_scaled(self) -> bool:
        """Whether the scale is applied at once. Otherwise it joins the exponential's own factor."""
        return self.is_capped or self.is_signed or self.mask_dtype not in ("", "bool")

    def __str__(self) -> str:
        mask = self.mask_dtype and f"mask{SHORT_NAMES.get(self.mask_dtype, '')}"
        return _joined("capped" * self.is_capped, mask, "signed" * self.is_signed)


class Lengths(NamedTuple):
    """Of a batch; or of all packed sequences together, with one before them and one after."""

    sequences: int
    queries: int
    keys: int
    diagonal: int


class Scale(NamedTuple):
    """A score is `scale * product`; or, where it is capped, `cap * tanh(scale * product / cap)`."""

    scale: float
    cap: float


@dataclass(frozen=True)
class ForwardSpec:
    """Each consumer has 64 queries of a tile, and takes `tile_keys` keys in a step."""

    dtype: str
    key_size: int  # of a head, rounded up
    value_size: int
    consumers: int
    tile_keys: int
    query_stages: int
    sequences: str
    scores: Scores
    has_sinks: bool = False
    is_split: bool = False  # its results are partial, and in fp32
    holds_queries: bool = False  # in registers, so each step reads less of shared memory

    @cached_property
    def name(self) -> str:
        sizes = f"{self.key_size}x{self.value_size}_{self.query.extent}x{self.tile_keys}"
        features = (
            self.sequences,
            str(self.scores),
            "sinks" * self.has_sinks,
            "split" * self.is_split,
            "held" * self.holds_queries,
        )
        return _joined("attention", SHORT_NAMES[self.dtype], sizes, *features)

    @cached_property
    def query(self) -> OperandTile:
        return OperandTile(self.consumers * WGMMA_ROWS, self.key_size, self.dtype, True)

    @cached_property
    def key(self) -> OperandTile:
        return OperandTile(self.tile_keys, self.key_size, self.dtype, True)

    @cached_property
    def value(self) -> OperandTile:
        return OperandTile(self.tile_keys, self.value_size, self.dtype, True)

    @cached_property
    def stages(self) -> int:
        """Of the keys, and of the values."""
        room = SMEM_BYTES - _SMALL_BYTES - self.query_stages * self.query.bytes
        return min(4, room // (self.key.bytes + self.value.bytes))

    @property
    def register_split(self) -> tuple[int, int] | None:
        return {1: None, 2: (40, 232), 3: (32, 160)}[self.consumers]

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP


class ForwardSizes(NamedTuple):
    schedule: ForwardSchedule
    lengths: Lengths
    scale: Scale
    workers: int
    cluster: int
    lets_next_start: int  # as in the GEMM's `Launch`


@dataclass(frozen=True)
class BackwardSpec:
    """Two consumers hold the gradients of a tile of keys, and take some queries in each step.

    Each has 64 keys of its own. With *wide* heads those would not fit: both then have the same
    keys, half of a step's queries in its first two products, and half of a head in the others.
    """

    dtype: str
    key_size: int
    value_size: int
    sequences: str
    scores: Scores
    has_parts: bool = False  # the gradients of the keys and values are partial, and in fp32

    consumers = 2
    threads = (1 + consumers) * WARPGROUP
    register_split = (24, 240)

    @cached_property
    def name(self) -> str:
        sizes = f"{self.key_size}x{self.value_size}"
        features = self.sequences, str(self.scores), "parts" * self.has_parts
        return _joined("attention_backward", SHORT_NAMES[self.dtype], sizes, *features)

    @property
    def is_wide(self) -> bool:
        return self.key_size + self.value_size > 256

    @property
    def sharers(self) -> int:
        """The consumers that have the same keys."""
        return self.consumers if self.is_wide else 1

    @property
    def tile_keys(self) -> int:
        return WGMMA_ROWS * self.consumers // self.sharers

    @property
    def starts_values_early(self) -> bool:
        """Whether registers allow the values' gradient to run while the scores' is worked out."""
        return not self.is_wide and self.step_queries == WGMMA_ROWS

    @property
    def copies_bytes(self) -> int:
        return self.weights.bytes * self.sharers

    @property
    def step_queries(self) -> int:
        return self.query_tiles.rows

    @property
    def overlaps_steps(self) -> bool:
        """Whether registers allow a step to start before the last one's products have ended."""
        return self.starts_values_early

    @property
    def stages(self) -> int:
        return 3 if self.overlaps_steps else 2

    @property
    def key_stages(self) -> int:
        return 1 if self.is_wide or self.overlaps_steps else 2

    @cached_property
    def query_tiles(self) -> "QueryTiles":
        rows = WGMMA_ROWS * (2 if self.key_size == 64 else 1)
        return QueryTiles(self.dtype, rows, self.key_size, self.sequences)

    @cached_property
    def query(self) -> OperandTile:
        return OperandTile(self.step_queries, self.key_size, self.dtype, True)

    @cached_property
    def grad(self) -> OperandTile:
        """Of the result's gradient."""
        return OperandTile(self.step_queries, self.value_size, self.dtype, True)

    @cached_property
    def key(self) -> OperandTile:
        return OperandTile(self.tile_keys, self.key_size, self.dtype, True)

    @cached_property
    def value(self) -> OperandTile:
        return OperandTile(self.tile_keys, self.value_size, self.dtype, True)

    @cached_property
    def weights(self) -> OperandTile:
        """A step's softmax, or its scores' gradient, with a line for each key."""
        return OperandTile(self.tile_keys, self.step_queries, self.dtype, True)


class QueryTiles(NamedTuple):
    """What backward keeps for each tile of queries and head, in three arrays.

    One has *marks*, which say whose turn it is. One has the *statistics*: each row's log-sum-exp,
    and then each one's delta. One has the sums of its gradient, as the consumers' registers lie.
    """

    dtype: str
    rows: int
    cols: int
    sequences: str

    @property
    def marks_bytes(self) -> int:
        return 4 * BackwardSpec.consumers

    @property
    def statistics_bytes(self) -> int:
        return 2 * 4 * self.rows

    @property
    def sums_bytes(self) -> int:
        return 4 * self.rows * self.cols

    @property
    def own_cols(self) -> int:
        """Those of a consumer's 64 rows of the sums."""
        return self.rows * self.cols // (BackwardSpec.consumers * WGMMA_ROWS)

    def place_of(self, row: int) -> int:
        """Of a row among the statistics. Those that a lane needs lie together, in fours."""
        return row // 16 * 16 + row % 8 // 2 * 4 + row % 16 // 8 * 2 + row % 2

    def corner(self, consumer: int) -> tuple[int, int]:
        """The first row and column of a consumer's sums."""
        by_rows = int(self.own_cols == self.cols)
        return consumer * WGMMA_ROWS * by_rows, consumer * self.own_cols * (1 - by_rows)

    def __str__(self) -> str:
        return _joined(SHORT_NAMES[self.dtype], f"{self.rows}x{self.cols}", self.sequences)


class Slots(NamedTuple):
    """How those arrays are indexed."""

    heads: Divisor  # of the queries
    of_entry: Divisor  # the slots of a batch entry
    rows: Divisor  # of a slot
    tiles: int  # of all slots and heads


class QueryTileSizes(NamedTuple):
    """Of the kernels before and after the backward one."""

    lengths: Lengths
    slots: Slots
    scale: Scale


class BackwardSizes(NamedTuple):
    schedule: BackwardSchedule
    lengths: Lengths
    slots: Slots
    scale: Scale
    workers: int
    lets_next_start: int


@dataclass(frozen=True)
class StatisticsSpec:
    """All that the kernel which runs ahead of the backward one is compiled for."""

    tiles: QueryTiles
    are_scaled: bool
    has_lse_grad: bool

    @property
    def name(self) -> str:
        features = "scaled" * self.are_scaled, "lse" * self.has_lse_grad
        return _joined("attention_statistics", str(self.tiles), *features)


@dataclass(frozen=True)
class QueryGradSpec:
    """All that the kernel which rounds the queries' gradient is compiled for."""

    tiles: QueryTiles

    @property
    def name(self) -> str:
        return f"attention_query_grad_{self.tiles}"


@dataclass(frozen=True)
class CombineSpec:
    """All that the kernel which adds a forward pass's splits is compiled for."""

    dtype: str

    @property
    def name(self) -> str:
        return f"attention_combine_{SHORT_NAMES[self.dtype]}"


@dataclass(frozen=True)
class SequenceTableSpec:
    """All that the kernel which checks packed sequences is compiled for."""

    has_used_keys: bool

    @property
    def name(self) -> str:
        return _joined("attention_sequences", "used" * self.has_used_keys)


def _joined(*words: str) -> str:
    return "_".join(filter(None, words))
