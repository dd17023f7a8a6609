"""Which CTA multiplies which tile, over which range of K.

A *block* is a small rectangle of tiles, and a *worker* is the set of CTAs that multiplies one
block: a cluster, or several pairs of a hybrid launch. Blocks are numbered in traversal order.
Workers take the first `whole_blocks` in turn, and the rest are cut along K (Stream-K).

The kernel traces these functions with `Uint32`, and the tests run them with `int`. So they have no
branches, and no value that they use is negative or past 2^32, nor past 2^31 where they divide it.
"""

from typing import NamedTuple

from hopper_gemm.plan.integers import Divisor, ceil_div, select


class Seat(NamedTuple):
    """A CTA's worker, and the tile that it takes in each of that worker's blocks."""

    worker: int
    row: int
    col: int


class Share(NamedTuple):
    """All that one worker does: `whole` blocks, then pieces of cut ones, `items` in all."""

    worker: int
    whole: int
    items: int
    cutter: int  # its rank among the workers that take pieces
    first_cut: int  # the cut block of its first piece
    first_step: int  # where its first piece begins
    last_step: int  # where its last piece ends


class Work(NamedTuple):
    """One item of a share."""

    block: int
    begin: int
    steps: int
    backwards: int
    is_piece: bool
    unpromoted: int  # of its steps, which come first

    def k_step(self, step: int) -> int:
        return self.begin + select(self.backwards == 1, self.steps - 1 - step, step)


class Tile(NamedTuple):
    """A tile of the output. At a ragged edge it may lie wholly outside the matrix."""

    row: int
    col: int
    inner_batch: int
    outer_batch: int


class Meeting(NamedTuple):
    """Where the pieces of one cut tile are summed."""

    counter: int  # counts the pieces that have arrived, and names the tile
    pieces: int
    own: int  # this CTA's piece
    first_slot: int  # piece i waits in the workspace at `first_slot + i * slot_stride`
    slot_stride: int


class Launch(NamedTuple):
    """One launch of the kernel, on a grid of `workers x block_m x block_n` CTAs."""

    first_worker: int  # above 0 in the second launch of a hybrid pair
    workers: int
    cluster_m: int
    cluster_n: int
    a_lines: int  # of each tile of A, that one CTA loads
    b_lines: int
    leads_pair: int  # 1 in the first launch of a hybrid pair
    lets_next_start: int  # 1: the stream's next launch may take free SMs while this one runs


class Schedule(NamedTuple):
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
    reverse_k: int  # 1: every other item of a worker is walked from the end of K
    workers: Divisor
    whole_blocks: int
    cut_blocks: int
    cutters: Divisor  # the workers that share the cut blocks
    first_cutter: int

    def share(self, worker: int) -> Share:
        whole = self.workers.floor(self.whole_blocks + self.workers.value - 1 - worker)
        cuts = (worker >= self.first_cutter) & (worker < self.first_cutter + self.cutters.value)
        cutter = select(cuts, worker, self.first_cutter) - self.first_cutter
        # Counted in 1/cutters of a block, every cutter takes `cut_blocks` units.
        first_cut, first_unit = self.cutters.divmod(cutter * self.cut_blocks)
        end = (cutter + 1) * self.cut_blocks
        end_cut, last_unit = self.cutters.divmod(end + self.cutters.value - 1)
        return Share(
            worker=worker,
            whole=whole,
            items=whole + (end_cut - first_cut) * cuts,
            cutter=cutter,
            first_cut=first_cut,
            first_step=self.cutters.floor(first_unit * self.k_steps),
            last_step=self.cutters.floor((last_unit + 1) * self.k_steps),
        )

    def work(self, share: Share, item: int) -> Work:
        is_piece = item >= share.whole
        begin = share.first_step * (item == share.whole)
        end = select(is_piece & (item + 1 == share.items), share.last_step, self.k_steps)
        switch = select(self.first_promoted < end, self.first_promoted, end)
        return Work(
            block=select(
                is_piece,
                self.whole_blocks + share.first_cut + item - share.whole,
                share.worker + item * self.workers.value,
            ),
            begin=begin,
            steps=end - begin,
            backwards=item & self.reverse_k,
            is_piece=is_piece,
            unpromoted=select(switch > begin, switch, begin) - begin,
        )

    def tile(self, block: int, seat: Seat) -> Tile:
        batch, in_matrix = self.matrix_blocks.divmod(block)
        outer_batch, inner_batch = self.inner_batches.divmod(batch)
        band, in_band = self.band_blocks.divmod(in_matrix)
        col, row = self.band_height.divmod(in_band)
        last_col, last_row = self.last_height.divmod(in_band)
        row = band * self.band_height.value + select(band == self.last_band, last_row, row)
        col = select(band == self.last_band, last_col, col)
        col = select(band & self.serpentine == 1, self.blocks_n - 1 - col, col)
        return Tile(
            row * self.block_m + seat.row, col * self.block_n + seat.col, inner_batch, outer_batch
        )

    def meeting(self, share: Share, block: int, seat: Seat) -> Meeting:
        cut = block - self.whole_blocks
        first = cut * self.cutters.value // self.cut_blocks
        worker_size = self.block_m * self.block_n
        counter = cut * worker_size + seat.col * self.block_m + seat.row
        # From one piece to the next the cutter or the block moves on, so their sum is unique.
        return Meeting(
            counter=counter,
            pieces=ceil_div((cut + 1) * self.cutters.value, self.cut_blocks) - first,
            own=share.cutter - first,
            first_slot=first * worker_size + counter,
            slot_stride=worker_size,
        )
