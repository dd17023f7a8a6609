"""How long a GEMM takes, closely enough to rank configs.

The whole waves run first, then the remainder. Each phase is bound by the consumers, by the
producer, by the way from L2 into a GPC, or by DRAM. A call that would draw more than the power
limit is then slowed down.
"""

import math
from typing import NamedTuple

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm.grid import Grid, most_cluster_splits, split_remainder
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.rates import RATES, Rates
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.gemm.staging import Operands
from hopper_gemm.plan.gemm.tile_cost import tile_cost
from hopper_gemm.plan.hardware import GPC_SMS, LINE_BYTES, TMA_ALIGNMENT
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.tiles import OperandTile

_SUPERTILE_ROWS = Config().supertile_m


class Job(NamedTuple):
    """A problem as the kernel sees it."""

    m: int
    n: int
    k: int
    batch: int
    copies: tuple[int, ...]  # the bytes of each operand that is repacked first
    repeats: tuple[float, float] = (1, 1)  # how often A, and B, hold each element that is stored

    @staticmethod
    def of(problem: Problem, operands: Operands) -> "Job":
        m, n = problem.m * len(problem.a), problem.n * len(problem.b)
        job = Job(m, n, operands.k, problem.batch, tuple(x.bytes for x in operands.copies if x))
        if convolution := problem.convolution:
            repeats = convolution.repeats
            return job._replace(
                repeats=(repeats, 1) if convolution.unfolded == "a" else (1, repeats)
            )
        return job


class Model:
    """The cost of one kernel on one job, however its tiles are dealt out over the card."""

    def __init__(
        self, job: Job, spec: GemmSpec, card: Card, width: int | None = None, rates: Rates = RATES
    ) -> None:
        self.job, self.spec, self._card, self._rates = job, spec, card, rates
        self.width = width = width or spec.tile_n
        self.tiles_m, self.tiles_n = ceil_div(job.m, spec.tile_m), ceil_div(job.n, width)
        self.tiles = self.tiles_m * self.tiles_n * job.batch
        self.k_steps = ceil_div(job.k, spec.tile_k)
        self._tile = tile = tile_cost(spec, width, rates)
        row_bytes, self._height = job.k * spec.a.item_bytes, min(spec.tile_m, job.m)
        self._row_bytes, (a_repeats, b_repeats) = row_bytes, job.repeats
        self._a_bytes, self._b_bytes = job.m * row_bytes / a_repeats, job.n * row_bytes / b_repeats
        self._out_bytes = job.m * job.n * tile.out_bytes
        self._dram_bandwidth = card.dram_bytes_per_second / 1e6 * rates.dram_efficiency
        self._multiplying = self.k_steps * tile.step
        self._stored_bytes = self._height * min(width, job.n) * tile.out_bytes
        self._store = tile.epilogue + self._stored_bytes / tile.store_bandwidth
        self._fixed = tile.launch + self._store  # the last store is never hidden
        # Between tiles, all SMs store at once.
        self._pause = self._store + card.sms * self._stored_bytes / rates.write_bandwidth
        self._pause *= rates.deferred_store if spec.defers_store else 1
        self._copying = len(job.copies) * rates.copy_launch + sum(job.copies) / rates.copy_bandwidth

        full_tiles = job.batch * job.m * job.n / (spec.tile_m * width)
        self.tensor_time = full_tiles * self.k_steps * tile.clocks / rates.clock / card.sms
        # Past the matrix, a fixed tile multiplies TMA's zeros, which draws less.
        self._drawing_tiles = self.tiles if spec.is_elastic else full_tiles
        self._tile_energy = self.k_steps * tile.energy
        loaded = (self._height + min(width, job.n)) * row_bytes
        self._load_energy = self.tiles * loaded * rates.load_energy

    def doubles_up(self, sms: int) -> bool:
        """Whether two CTAs on each SM may pay. Splitting fp32 leaves gaps for the other to fill."""
        return self.spec.splits_operands and self.spec.ctas_per_sm > 1 and self.tiles > sms

    def guess(self, sms: int, splits: float) -> float:
        """A quick `time` for lone CTAs, as if multicast and L2 were perfect. Mostly it is low."""
        sharing = 1 + self.doubles_up(sms)
        waves, remainder = divmod(self.tiles, sms * sharing)
        last_wave = 1 / splits if remainder else 0
        busy = last_wave * self._multiplying * (self._rates.sharing if remainder > sms else 1)
        busy += self._consumers(waves, bool(remainder), sharing)
        dram = self.job.batch * (self._a_bytes + self._b_bytes + self._out_bytes)
        loading = (waves + last_wave) * self.k_steps * self._tile.latency
        time = self._fixed + _bound(busy, loading, dram / self._dram_bandwidth, 0)
        if splits > 1:
            in_cluster = splits <= most_cluster_splits(self.spec, self._card, 1, self.tiles)
            time += self._fixup(splits, remainder * splits, in_cluster)
        if 2 * self.tiles * splits <= sms * self.spec.ctas_per_sm:
            time -= self._rates.overlap
        return self._throttled(time, self.tiles, dram, dram)

    def time(self, grid: Grid) -> float:
        """The call's time, with the price of its workspace."""
        job, spec, rates, sms = self.job, self.spec, self._rates, self._card.sms
        (rows, cols), clusters, workers, max_splits = grid
        size, down, across = rows * cols, ceil_div(self.tiles_m, rows), ceil_div(self.tiles_n, cols)
        band = _SUPERTILE_ROWS // (spec.tile_m * rows) or 1
        blocks = _Blocks(rows, cols, down, across, band if band < down else down)
        count = down * across * job.batch
        waves, remainder = divmod(count, workers)
        last_workers, splits, depth = remainder, 1.0, 1
        if remainder and max_splits > 1:
            last_workers = split_remainder(count, workers, max_splits, self.k_steps)[1] or remainder
            splits, most = (
                last_workers / remainder,
                most_cluster_splits(spec, self._card, size, count),
            )
            depth = int(splits) if not waves and splits.is_integer() and splits <= most else 1
        ctas, sharing = (workers if waves else last_workers) * size, 1 + (workers > sms)

        time = self._fixed + size * depth * rates.cluster_launch
        time += (remainder or workers) * size * self._stored_bytes / rates.write_bandwidth
        if ctas > clusters * size and depth == 1:
            time += rates.hybrid_launch
        if 2 * ctas <= sms * spec.ctas_per_sm:
            time -= rates.overlap

        loading = self._producer(blocks, workers, waves + bool(remainder), sharing)
        dram, reading = self._dram(blocks, workers)
        l2, workspace = 0.0, 0
        if waves:
            busy = self._consumers(waves, bool(remainder), sharing) / waves
            each, fetching = self._from_l2(blocks, workers, waves, 1, 1)
            time += waves * _bound(busy, loading, workers * reading, fetching)
            l2 += waves * workers * each
        if remainder:
            if spec.ctas_per_sm == 1:
                reading *= 1 + (1 - last_workers * size / sms) * rates.imbalance
            each, fetching = self._from_l2(blocks, last_workers, waves + 1, splits, depth)
            busy = self._multiplying * (rates.sharing if last_workers > sms else 1)
            time += _bound(busy, loading, last_workers * reading, fetching) / splits
            l2 += remainder * each
        if splits > 1:
            time += self._fixup(splits, last_workers * size, depth > 1)
            if depth == 1:
                workspace = (remainder + last_workers) * size * spec.tile_m * spec.tile_n * 4
                l2 += 2 * last_workers * size * self._height * self.width * 4
        time = self._throttled(time, count * size, l2, count * dram)
        return time * (1 + workspace * rates.workspace_price)

    def _consumers(self, waves: int, has_remainder: bool, sharing: int) -> float:
        """Their time for the whole waves, where so many CTAs share an SM."""
        pauses = waves - 1 + has_remainder if waves else 0
        multiplying = waves * self._multiplying
        if sharing > 1:  # one CTA's work fills the other's gaps
            return (multiplying + pauses * self._pause) * self._rates.sharing
        if self.spec.pingpong:
            return math.hypot(multiplying + pauses * self._rates.turn, pauses * self._pause / 2)
        return multiplying + pauses * self._pause

    def _producer(self, blocks: "_Blocks", workers: int, waves: int, sharing: int) -> float:
        """Its time for a block. Each CTA asks TMA only for its own slice of a tile."""
        job, spec, rates = self.job, self.spec, self._rates
        of_a, past_a = _requests(spec.a, job.m, spec.tile_m, blocks.cols, rates)
        of_b, past_b = _requests(spec.b, job.n, self.width, blocks.rows, rates)
        step = (of_a + of_b) * rates.request
        if (past_a or past_b) and not spec.is_elastic:
            # The edge's tiles hold the call up. Workers take turns at them, unless they keep a row.
            past_a /= min(waves, blocks.down) if workers % blocks.down else 1
            step += max(past_a, past_b / min(waves, blocks.across)) * rates.filled_line
        row_bytes = job.k * spec.a.item_bytes
        if row_bytes < LINE_BYTES:
            tiny = (TMA_ALIGNMENT / max(row_bytes, TMA_ALIGNMENT)) ** 2
            step += (of_a * spec.a_k_major + of_b * spec.b_k_major) * tiny * rates.tiny_k
        step *= sharing
        return self.k_steps * (step if step > self._tile.latency else self._tile.latency)

    def _from_l2(
        self, blocks: "_Blocks", workers: int, waves: int, splits: float, depth: int
    ) -> tuple[float, float]:
        """The bytes that L2 sends for a block, and their time in the GPC with the most workers.

        L2 serves a GPC's plain loads of one line as one, until the waves have drifted apart. It
        does not do so for multicast loads, so a cluster can cost more than it saves.
        """
        job, rates, (rows, cols, down, across, band) = self.job, self._rates, blocks
        most = GPC_SMS * self.spec.ctas_per_sm // (rows * cols * depth)
        mean = workers / depth * GPC_SMS / self._card.sms + rates.packing
        beside = depth * (most if mean > most else mean if mean > 1 else 1)
        # The different tiles of A and of B that the card is reading. Uneven splits share none.
        running = workers / splits
        others = (beside - 1) * rates.coalescing / splits / waves if splits % 1 == 0 else 0
        if running > down * across:
            others *= down * across / running
        a: float = min(self.spec.tile_m * rows, job.m)
        if cols > 1:
            a *= rates.multicast_load
        else:
            a /= 1 + others / min(down, max(band, running / across))
        b: float = min(self.width * cols, job.n)
        if rows > 1:
            b *= rates.multicast_load
        else:
            b /= 1 + others / min(across, max(1, running / band))
        sent = (a + b) * self._row_bytes
        return sent, beside * sent / rates.gpc_bandwidth

    def _dram(self, blocks: "_Blocks", workers: int) -> tuple[float, float]:
        """The bytes that an average block moves, and their time. What stays in L2 is read once."""
        (_, _, down, across, band), a, b = blocks, self._a_bytes, self._b_bytes
        moved, room = a + b + self._out_bytes, self._card.l2_bytes * self._rates.l2_usable
        if down * across > workers:
            a_passes, b_passes = across * band / workers, down / max(band, workers / across)
            if a_passes > 1:
                moved += a * (a_passes - 1) * min(1, a * band / down / room)
            if b_passes > 1:
                moved += b * (b_passes - 1) * min(1, b / room)
        moved /= down * across
        return moved, moved / self._dram_bandwidth

    def _fixup(self, splits: float, ctas: float, in_cluster: bool) -> float:
        """The time to add a tile's splits up, where so many CTAs have one."""
        spec, rates, partial = self.spec, self._rates, self._height * self.width * 4
        each = spec.is_elastic * spec.sums * rates.elastic_fixup
        time = math.ceil((splits - 1) / spec.splits_in_flight) * rates.fetch
        if in_cluster:
            time += splits * spec.slabs * self.width * rates.cluster_column
            return (
                time
                + each
                + rates.cluster_fixup
                + partial * (1 - 1 / splits) / rates.cluster_bandwidth
            )
        turns = 2 if splits % 1 else 1  # a worker's share may lie in two tiles
        time += turns * (each + rates.fixup + ctas * partial / rates.workspace_bandwidth)
        return time + (splits + 2 * turns - 2) * partial / rates.partial_bandwidth

    def _throttled(self, time: float, tiles: int, l2: float, dram: float) -> float:
        """The time at the power limit, with any copies. `tiles` has those that pad the blocks."""
        rates, drawing = self._rates, self._drawing_tiles
        energy = (drawing + (tiles - drawing) * rates.zeros) * self._tile_energy + self._load_energy
        energy += l2 * rates.l2_energy + dram * rates.dram_energy
        if energy > time:
            time *= (energy / time) ** rates.throttling
        return time + self._copying


class _Blocks(NamedTuple):
    """How blocks of `rows` by `cols` tiles cover one matrix of the job."""

    rows: int
    cols: int
    down: int
    across: int
    band: int  # the rows of blocks in a supertile


def _requests(
    tile: OperandTile, size: int, extent: int, ctas: int, rates: Rates
) -> tuple[float, float]:
    """TMA's requests for one of `ctas` slices of a stage, and those that lie past the matrix."""
    if tile.k_major:
        lines, panels = ceil_div(extent, ctas), tile.line_bytes // tile.span
        if size > extent:
            past = -size % extent
            return lines * panels, (past if past < lines else lines) * panels
        return (size if size < lines else lines) * panels, 0
    count = tile.depth / ctas * tile.line_bytes / tile.span
    if size * tile.item_bytes < tile.span:
        return count * (1 + rates.thin_line / rates.request), 0
    return count, count / 2 if size > extent and size * tile.item_bytes % LINE_BYTES else 0


def _bound(first: float, second: float, third: float, fourth: float) -> float:
    """A soft maximum: limits that are close slow each other down."""
    return math.sqrt(math.hypot(first * first, second * second, third * third, fourth * fourth))
