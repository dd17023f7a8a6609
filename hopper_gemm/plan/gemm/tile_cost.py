"""What one SM spends on one tile, whatever the problem's sizes."""

import functools
from typing import NamedTuple

from hopper_gemm.plan.dtypes import ITEM_BYTES, SPLIT_PRODUCTS
from hopper_gemm.plan.gemm.rates import Rates
from hopper_gemm.plan.gemm.spec import BY_COLUMNS, BY_ROWS, BY_TMA, GemmSpec
from hopper_gemm.plan.hardware import WGMMA_ROWS
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.program import DISCARD, LEAVES

_TENSOR_BYTES_PER_CLOCK = 4096  # multiply-adds of one SM, times the bytes of an item
_LANES = 128  # of an SM


class TileCost(NamedTuple):
    """Times are in microseconds."""

    clocks: float  # of the tensor cores, in a K step
    energy: float  # of a K step, in them and in shared memory
    step: float  # in the consumers
    latency: float  # the least time of a step, with so many stages
    out_bytes: float  # that the epilogue moves for each sum
    epilogue: float  # beside the moving of those bytes
    store_bandwidth: float
    launch: float


@functools.lru_cache(maxsize=4096)
def tile_cost(spec: GemmSpec, width: int, rates: Rates) -> TileCost:
    line = spec.tile_k * spec.a.item_bytes
    clocks = spec.tile_m * width * line / _TENSOR_BYTES_PER_CLOCK
    if spec.splits_operands:
        clocks *= SPLIT_PRODUCTS / 2
    a_reads = spec.tile_n // spec.promoted_cols if spec.promotes_every_step else 1
    read_lines = (a_reads * WGMMA_ROWS + width) * spec.tile_m // WGMMA_ROWS
    smem_bytes = (spec.tile_m + width + read_lines) * line
    held_stages = 0.5 if spec.releases_early else 1
    launch = rates.launch + spec.is_elastic * rates.elastic_launch
    return TileCost(
        clocks,
        clocks * rates.tensor_energy + smem_bytes * rates.smem_energy,
        _step(spec, width, clocks / rates.clock, smem_bytes / rates.smem_bandwidth, rates),
        rates.load_latency / (spec.stages_at(width) - held_stages),
        *_epilogue(spec, width, rates),
        launch + (spec.consumers > 1) * rates.second_consumer,
    )


def _step(spec: GemmSpec, width: int, tensor: float, smem: float, rates: Rates) -> float:
    """A K step's time, from that of the tensor cores and that of shared memory."""
    if spec.splits_operands:
        splitting = rates.splitting_a + rates.splitting_b * width / spec.consumers
        return tensor * rates.promoting_terms + spec.tile_k * splitting
    step = float((tensor**12 + smem**12) ** (1 / 12))
    if spec.promotes and not spec.promotes_every_step:
        step *= rates.promoting_terms
    if spec.consumers == 3:
        step *= rates.three_consumers
    if spec.tile_m == WGMMA_ROWS:
        step += rates.lone_step
    if spec.promotes_every_step and spec.is_elastic:
        step += rates.elastic_promotion
    return step


def _epilogue(spec: GemmSpec, width: int, rates: Rates) -> tuple[float, float, float]:
    """`out_bytes`, `epilogue` and `store_bandwidth`."""
    program, inputs, parts = spec.epilogue.program, spec.epilogue.matrix_inputs, spec.epilogue.parts
    stored = 0 if program.delivery == DISCARD else len(program.matrices)
    each, bandwidth = {
        BY_TMA: (rates.tma_subtile, rates.tma_bandwidth),
        BY_ROWS: (rates.row_subtile, rates.row_bandwidth),
        BY_COLUMNS: (rates.column_subtile, rates.column_bandwidth),
    }.get(spec.store, (rates.row_subtile, rates.item_bandwidth))
    subtiles = spec.out_slabs * ceil_div(width // spec.b.parts, spec.subtile.cols)
    time = rates.tile + subtiles * (stored * each + bool(inputs) * rates.load_latency / 2)
    operations = sum(node[0] not in LEAVES for node in program.nodes) + len(program.reductions)
    time += spec.tile_m * width * operations / parts / _LANES / rates.clock
    return ITEM_BYTES[spec.out_dtype] * (stored + inputs) / parts, time, bandwidth
