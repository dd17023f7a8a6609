"""How long a GEMM takes, closely enough to rank configs. `perf/fit_planner.py` fits the rates.

The whole waves run first, then the remainder. Each phase is bound by its SMs, by L2 or by DRAM.
A call that would draw more than the power limit is then slowed down.
"""

import functools
import math
from typing import NamedTuple

from hopper_gemm.plan.card import CLUSTER_SIZES, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.gemm.grid import most_cluster_splits, split_remainder
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import BY_COLUMNS, BY_ROWS, GemmSpec
from hopper_gemm.plan.gemm.staging import Operands
from hopper_gemm.plan.hardware import LINE_BYTES, WGMMA_ROWS
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.program import DISCARD, LEAVES

_TENSOR_BYTES_PER_CLOCK = 4096  # multiply-adds of one SM, times the bytes of an item
_WGMMA_LATENCY = 100  # clocks
_SUPERTILE_ROWS = Config().supertile_m


class Rates(NamedTuple):
    """The model's constants. Times are in microseconds, and bandwidths in bytes a microsecond."""

    clock: float = 1470.0
    smem_bandwidth: float = 398e3
    sm_bandwidth: float = 145e3
    l2_bandwidth: float = 10.9e6
    dram_efficiency: float = 0.886
    short_reads: float = 0.971  # of DRAM's bandwidth, where a row is read 128 bytes at a time
    crossing: float = 0.558  # of DRAM's bandwidth, that can pass from one side of L2 to the other
    l2_usable: float = 0.583
    fill_bandwidth: float = 66.1e3  # of the zeros that TMA writes for rows past the matrix
    load_latency: float = 1.24
    least_step: float = 0.205  # however many stages there are
    tile: float = 0.177  # from a tile's last WGMMA to its epilogue
    launch: float = 1.58
    cluster_launch: float = 0.145
    hybrid_launch: float = 0.431
    elastic_launch: float = 0.347
    overlap: float = 0.596  # saved where the next call's CTAs fit beside this one's
    store_bandwidth: float = 71.5e3
    row_store: float = 1.59  # its time, over that of a TMA store
    column_store: float = 2.3
    item_store: float = 5.0
    deferred_store: float = 0.807  # the part of a store that it hides
    fixup: float = 0.542
    split: float = 0.186  # more, for each split of a tile
    elastic_fixup: float = 0.0068  # more, for each sum that a thread holds, in use or not
    partial_bandwidth: float = 52.3e3
    sharpness: float = 7.07  # of the maximum over a phase's bounds
    # Energy, as the time for which it would draw the power limit.
    tensor_energy: float = 3.38e-06
    smem_energy: float = 1.09e-08
    load_energy: float = 1.11e-08  # from L2 to an SM, whether or not others share the read
    l2_energy: float = 4.74e-08
    dram_energy: float = 8.84e-08
    throttling: float = 0.388  # time grows with this power of the excess


RATES = Rates()


class Job(NamedTuple):
    """A problem as the kernel sees it."""

    m: int
    n: int
    k: int
    batch: int

    @staticmethod
    def of(problem: Problem, operands: Operands) -> "Job":
        return Job(
            problem.m * len(problem.a), problem.n * len(problem.b), operands.k, problem.batch
        )


class Model:
    """The cost of one kernel on one job, however its tiles are dealt out over the card."""

    def __init__(
        self, job: Job, spec: GemmSpec, card: Card, width: int | None = None, rates: Rates = RATES
    ) -> None:
        self.job, self.spec, self._card, self._rates = job, spec, card, rates
        self.width = width = width or spec.tile_n
        self.tiles_m, self.tiles_n = ceil_div(job.m, spec.tile_m), ceil_div(job.n, width)
        self.k_steps = ceil_div(job.k, spec.tile_k)
        self.tiles = tiles = self.tiles_m * self.tiles_n * job.batch
        item_bytes = ITEM_BYTES[spec.dtype]
        out_bytes, instructions, reads_matrices = _epilogue_work(spec)
        self._a_bytes, self._b_bytes = job.m * job.k * item_bytes, job.n * job.k * item_bytes
        self._out_bytes = job.m * job.n * out_bytes
        self._l2_bytes = card.l2_bytes * rates.l2_usable
        self._dram_bandwidth = card.dram_bytes_per_second / 1e6 * rates.dram_efficiency
        self._crossing_bandwidth = card.dram_bytes_per_second / 1e6 * rates.crossing

        line = spec.tile_k * item_bytes
        if line < 256 and spec.a_k_major and spec.b_k_major:
            self._dram_bandwidth *= rates.short_reads
        loaded = (min(spec.tile_m, job.m) + min(width, job.n)) * line
        a_reads = spec.tile_n // spec.promoted_cols if spec.promotes_every_step else 1
        smem = loaded + (a_reads * WGMMA_ROWS + width) * line * spec.tile_m // WGMMA_ROWS
        clocks = spec.tile_m * width * line / _TENSOR_BYTES_PER_CLOCK
        busy = self._maximum(clocks / rates.clock, smem / rates.smem_bandwidth, 0)
        if spec.promotes_every_step and spec.consumers_per_tile == 1:
            busy += (_WGMMA_LATENCY + spec.tile_n / 2) / rates.clock  # nobody hides its additions
        latency = max(rates.least_step, rates.load_latency / (spec.stages_at(width) - 1))
        self._step = self._maximum(busy, loaded / rates.sm_bandwidth, latency)
        self._fill = 0 if spec.is_elastic else line / rates.fill_bandwidth
        self._store = spec.tile_m * width * out_bytes / rates.store_bandwidth
        self._store *= _slowness_of_store(spec, rates)
        hidden = self._store * rates.deferred_store if spec.defers_store else 0
        # An epilogue's arithmetic takes an SM's 128 lanes, and its matrices come from DRAM.
        self._store += rates.tile + spec.tile_m * width * instructions / 128 / rates.clock
        if reads_matrices:
            self._store += spec.subtiles * width / spec.tile_n * rates.load_latency / 2
        self._pause = self._store - hidden  # of the tensor cores, between two tiles
        self._partial = min(job.m, spec.tile_m) * width * 4
        self._fixed = rates.launch + self._store  # the last store is never hidden
        self._fixed += rates.elastic_launch if spec.is_elastic else 0
        self._fixed -= rates.overlap if spec.ctas_per_sm > 1 else 0
        useful = job.batch * job.m * job.n / (tiles * spec.tile_m * width)
        step_energy = clocks * useful * rates.tensor_energy + smem * rates.smem_energy
        self._energy = tiles * self.k_steps * (step_energy + loaded * rates.load_energy)

        # No grid beats whole waves on every SM, or else a perfect balance with the least fixup.
        dram = job.batch * (self._a_bytes + self._b_bytes + self._out_bytes)
        l2, reading = (
            tiles * self.k_steps * loaded / max(CLUSTER_SIZES),
            dram / self._dram_bandwidth,
        )
        waves, tile = tiles / card.sms, self.k_steps * self._step
        pauses = 0 if spec.pingpong else max(0, waves - 1) * self._pause
        whole = self._phase(math.ceil(waves) * tile + pauses, l2, reading)
        split = self._phase(waves * tile + pauses, l2, reading) + self._fixup(2, 1)
        self.floor = self._throttled(self._fixed + min(whole, split), l2, dram)
        self.multiplying = waves * self.k_steps * useful * clocks / rates.clock

    def blocks(self, cluster: tuple[int, int]) -> int:
        """How many blocks of this shape cover the job."""
        rows, cols = cluster
        return ceil_div(self.tiles_m, rows) * ceil_div(self.tiles_n, cols) * self.job.batch

    def guess(self, cluster: tuple[int, int], waves: int, splits: float) -> float:
        """A much quicker `time`, for a shortlist. `splits` is 0 where there is no remainder."""
        last_wave = 1 / splits if splits else 0
        time = self._fixed + (waves + last_wave) * self.k_steps * self._step
        if splits > 1:
            worker_splits = 2 if splits % 1 else 1
            time += self._fixup(splits, worker_splits) + self._store
        traffic = (self.spec.tile_m / cluster[1] + self.width / cluster[0]) / 8192
        return time * (1 + traffic)

    def time(self, cluster: tuple[int, int], clusters: int, workers: int, max_splits: int) -> float:
        """The call's time with `workers` workers, of which `clusters` are real clusters."""
        job, spec, rates = self.job, self.spec, self._rates
        rows, cols = cluster
        blocks_m, blocks_n = ceil_div(self.tiles_m, rows), ceil_div(self.tiles_n, cols)
        blocks = blocks_m * blocks_n * job.batch
        waves, remainder = divmod(blocks, workers)
        split_workers = split_remainder(blocks, workers, max_splits, self.k_steps)[1] or remainder

        # The bytes that an average block moves. What stays in L2 comes from DRAM once.
        l2 = self._a_bytes / blocks_m + self._b_bytes / blocks_n
        height = max(1, min(blocks_m, _SUPERTILE_ROWS // (spec.tile_m * rows)))
        a_reads = self._reads(self._a_bytes * height / blocks_m, blocks_n * height / workers)
        b_reads = self._reads(self._b_bytes, blocks_m / max(height, workers / blocks_n))
        dram = self._a_bytes * a_reads + self._b_bytes * b_reads + self._out_bytes
        dram /= blocks_m * blocks_n
        # L2 has two sides, and a line must cross unless all of its readers are on its own.
        staying = self._a_bytes * 0.5**blocks_n + self._b_bytes * 0.5**blocks_m
        crossing = 1 - staying / (self._a_bytes + self._b_bytes)
        bandwidth = min(self._dram_bandwidth, self._crossing_bandwidth / crossing)

        # Workers at a ragged edge wait for TMA's zeros, and hold up the last wave.
        m_past = blocks_m * rows * spec.tile_m - job.m
        n_past = blocks_n * cols * self.width - job.n
        a_past = min(spec.tile_m / cols, m_past) if self.tiles_m > 1 else 0
        b_past = min(self.width / rows, n_past) if self.tiles_n > 1 else 0
        edge_delay = max(0, max(a_past, b_past) * self._fill - 0.75 * self._step)
        block = self.k_steps * (self._step + edge_delay / max(1, waves))

        time = self._fixed + (rates.cluster_launch if rows * cols > 1 else 0)
        if (workers if waves else split_workers) > clusters:
            time += rates.hybrid_launch
        l2_total, dram_total = l2 * waves * workers, dram * waves * workers
        if waves:
            stores = (waves if remainder else waves - 1) * self._pause
            busy = max(waves * block, stores) if spec.pingpong else waves * block + stores
            time += self._phase(busy, l2_total, dram_total / bandwidth)
        if remainder:
            splits, worker_splits = split_workers / remainder, 2 if split_workers % remainder else 1
            if worker_splits == 2:  # workers are at different places in K, and share nothing
                dram += max(0, l2 - dram) * min(1, remainder * dram / self._l2_bytes)
            time += self._phase(block / splits, l2 * remainder, dram * remainder / bandwidth)
            l2_total, dram_total = l2_total + l2 * remainder, dram_total + dram * remainder
            most = most_cluster_splits(spec, self._card, rows * cols, blocks)
            if 1 < splits <= most and worker_splits == 1 and not waves:
                time += 0.4 * self._fixup(splits, worker_splits)
            elif splits > 1:
                time += self._fixup(splits, worker_splits)
                l2_total += 2 * worker_splits * split_workers * rows * cols * self._partial
        return self._throttled(time, l2_total, dram_total)

    def _throttled(self, time: float, l2: float, dram: float) -> float:
        """The time at the power limit, for a call that moves so many bytes from L2 and DRAM."""
        rates = self._rates
        energy = self._energy + l2 * rates.l2_energy + dram * rates.dram_energy
        return float(time * (energy / time) ** rates.throttling) if energy > time else time

    def _fixup(self, splits: float, worker_splits: int) -> float:
        """The fixup's time: each worker writes its splits, and the last reads the others'."""
        rates, moved = self._rates, (splits + 2 * worker_splits - 2) * self._partial
        each = rates.fixup + (rates.elastic_fixup * self.spec.sums if self.spec.is_elastic else 0)
        return worker_splits * each + splits * rates.split + moved / rates.partial_bandwidth

    def _reads(self, working_set: float, passes: float) -> float:
        """How often DRAM is read for data that is passed over so many times."""
        return 1 + max(0, passes - 1) * min(1, working_set / self._l2_bytes)

    def _phase(self, busy: float, l2_bytes: float, dram_time: float) -> float:
        """The time of a phase that is bound by its SMs, by L2 or by DRAM."""
        return self._maximum(busy, l2_bytes / self._rates.l2_bandwidth, dram_time)

    def _maximum(self, first: float, second: float, third: float) -> float:
        """A soft maximum: two limits that are close slow each other down."""
        power = self._rates.sharpness
        return float((first**power + second**power + third**power) ** (1 / power))


@functools.cache
def _epilogue_work(spec: GemmSpec) -> tuple[float, float, bool]:
    """The bytes that it moves for each sum, and its instructions; and whether it reads matrices."""
    program, inputs = spec.epilogue.program, spec.epilogue.matrix_inputs
    stored = 0 if program.delivery == DISCARD else len(program.matrices)
    moved = ITEM_BYTES[spec.out_dtype] * (stored + inputs)
    operations = sum(node[0] not in LEAVES for node in program.nodes) + len(program.reductions)
    return moved / spec.epilogue.parts, operations / spec.epilogue.parts, inputs > 0


def _slowness_of_store(spec: GemmSpec, rates: Rates) -> float:
    """The time of the kernel's way to store, over that of TMA with whole cache lines."""
    if spec.tma_store:
        return math.sqrt(LINE_BYTES / spec.subtile.span)
    by_vectors = {BY_ROWS: rates.row_store, BY_COLUMNS: rates.column_store}
    return by_vectors.get(spec.store, rates.item_store)
