"""The tile scheduler: which CTA multiplies which tile, over which range of K.

A *block* is a small rectangle of tiles, and a *worker* is the set of CTAs that multiplies one
block: a cluster, or several pairs of a hybrid launch. Blocks are numbered in traversal order.
Workers take the first `whole_blocks` round-robin. The rest are split along K (Stream-K), and a
*fixup* adds each tile's splits up.

The kernel traces these functions with `Uint32`, and the tests run them with `int`. So they have no
branches, and no value that they use is negative or past 2^32, nor past 2^31 where they divide it.
A number times a condition is that number or zero.
"""

from typing import NamedTuple

from hopper_gemm.plan.integers import Divisor, ceil_div, select


class CtaCoord(NamedTuple):
    """A CTA's place in the grid: its worker, and its tile in each of that worker's blocks."""

    worker: int
    row: int
    col: int


class WorkRange(NamedTuple):
    """All of one worker's work tiles: first whole blocks, then splits of further ones."""

    worker: int
    whole: int  # work tiles that cover all of K
    work_tiles: int  # in all
    split_rank: int  # this worker's, among those that take splits
    first_split_block: int  # counted from the first block that is split
    first_step: int  # where its first split begins
    last_step: int  # where its last split ends


class WorkTile(NamedTuple):
    """One unit of a worker's work: a block, and a range of its K steps."""

    block: int
    begin: int
    steps: int
    backwards: int  # 1: K is walked from its end
    is_split: bool
    unpromoted: int  # of its steps, which come first

    def k_step(self, step: int) -> int:
        """The K step that the mainloop takes in its iteration `step`."""
        return self.begin + select(self.backwards == 1, self.steps - 1 - step, step)


class Span(NamedTuple):
    """The rows, or the K, that a tile of a grouped product is counted from and confined to."""

    begin: int
    end: int
    # For groups of rows, the records of block scales that come before this band's, and this B's.
    a_records: int
    b_records: int


class Tile(NamedTuple):
    """A tile of the output. At a ragged edge it may lie wholly outside the matrix."""

    row: int
    col: int
    inner_batch: int
    outer_batch: int
    span: Span | None = None

    @property
    def batch(self) -> tuple[int, int]:
        return self.inner_batch, self.outer_batch


class Fixup(NamedTuple):
    """Where the splits of one tile are summed."""

    counter: int  # counts the splits that have arrived, and names the tile
    splits: int
    own: int  # this CTA's split
    first_slot: int  # split i waits in the workspace at `first_slot + i * slot_stride`
    slot_stride: int


class Launch(NamedTuple):
    """One launch of the kernel, on a grid of `workers x block_m x block_n` CTAs."""

    first_worker: int  # above 0 in the second launch of a hybrid pair
    workers: int
    cluster_m: int
    cluster_n: int
    cluster_k: Divisor  # the workers in a cluster: above 1, they have the splits of one block
    a_lines: int  # of each tile of A, that one CTA loads
    b_lines: int
    lets_next_start: int  # 1: the stream's next launch may take free SMs while this one runs


class Schedule(NamedTuple):
    """The tile scheduler of one call: its parameters, and the functions that read them."""

    block_m: int  # tiles in a block
    block_n: int
    blocks_n: int  # blocks across a matrix
    k_steps: int
    first_promoted: int  # K step
    inner_batches: Divisor
    matrix_blocks: Divisor
    # A band is some rows of blocks, walked column by column. The last band may be shorter.
    band_blocks: Divisor
    band_height: Divisor
    last_band: int
    last_height: Divisor
    serpentine: int  # 1: every other band is walked right to left
    reverse_k: int  # 1: every other work tile of a worker is walked from the end of K
    workers: Divisor
    whole_blocks: int
    split_blocks: int
    split_workers: Divisor  # the workers that divide the split blocks among them
    first_split_worker: int

    def work_range(self, worker: int) -> WorkRange:
        """What this worker has to do."""
        whole = self.workers.floor(self.whole_blocks + self.workers.value - 1 - worker)
        splitting, first = self.split_workers, self.first_split_worker
        takes_splits = (worker >= first) & (worker < first + splitting.value)
        rank = select(takes_splits, worker, first) - first
        # Counted in 1/split_workers of a block, each of those workers takes `split_blocks` units.
        first_block, first_unit = splitting.divmod(rank * self.split_blocks)
        end = (rank + 1) * self.split_blocks
        end_block, last_unit = splitting.divmod(end + splitting.value - 1)
        return WorkRange(
            worker=worker,
            whole=whole,
            work_tiles=whole + (end_block - first_block) * takes_splits,
            split_rank=rank,
            first_split_block=first_block,
            first_step=splitting.floor(first_unit * self.k_steps),
            last_step=splitting.floor((last_unit + 1) * self.k_steps),
        )

    def work_tile(self, work_range: WorkRange, index: int) -> WorkTile:
        """A worker's work tile of this index."""
        is_split = index >= work_range.whole
        begin = work_range.first_step * (index == work_range.whole)
        is_last_split = is_split & (index + 1 == work_range.work_tiles)
        end = select(is_last_split, work_range.last_step, self.k_steps)
        promoted_from = select(self.first_promoted < end, self.first_promoted, end)
        return WorkTile(
            block=select(
                is_split,
                self.whole_blocks + work_range.first_split_block + index - work_range.whole,
                work_range.worker + index * self.workers.value,
            ),
            begin=begin,
            steps=end - begin,
            backwards=index & self.reverse_k,
            is_split=is_split,
            unpromoted=select(promoted_from > begin, promoted_from, begin) - begin,
        )

    def tile(self, block: int, cta: CtaCoord) -> Tile:
        """The tile of this block that this CTA multiplies."""
        batch, in_matrix = self.matrix_blocks.divmod(block)
        outer_batch, inner_batch = self.inner_batches.divmod(batch)
        band, in_band = self.band_blocks.divmod(in_matrix)
        col, row = self.band_height.divmod(in_band)
        last_col, last_row = self.last_height.divmod(in_band)
        row = band * self.band_height.value + select(band == self.last_band, last_row, row)
        col = select(band == self.last_band, last_col, col)
        col = select((band & self.serpentine) == 1, self.blocks_n - 1 - col, col)
        return Tile(
            row * self.block_m + cta.row, col * self.block_n + cta.col, inner_batch, outer_batch
        )

    def fixup(self, work_range: WorkRange, block: int, cta: CtaCoord) -> Fixup:
        """Where this CTA's split of a block joins the others."""
        index = block - self.whole_blocks
        first = index * self.split_workers.value // self.split_blocks
        worker_size = self.block_m * self.block_n
        counter = index * worker_size + cta.col * self.block_m + cta.row
        # From one split to the next the worker or the block moves on, so their sum is unique.
        return Fixup(
            counter=counter,
            splits=ceil_div((index + 1) * self.split_workers.value, self.split_blocks) - first,
            own=work_range.split_rank - first,
            first_slot=first * worker_size + counter,
            slot_stride=worker_size,
        )
