"""Attention's backward kernel: persistent and warp-specialised, with the same bits each time.

A CTA keeps the gradients of a tile of keys and values in registers, and walks the queries that see
them. Each step also gives a part of those queries' gradient, which it adds to `QuerySums` when its
turn has come.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, GridConstant, Int32, Int64, Uint32

from hopper_gemm.device import cluster, ptx, roles, tma
from hopper_gemm.device.loader import Loader
from hopper_gemm.device.ring import Reader, Ring
from hopper_gemm.device.row_store import store_row
from hopper_gemm.kernels.attention import operands, scores, work
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.kernels.attention.gradients import Gradients, Stage
from hopper_gemm.kernels.attention.operands import Channel, place_of
from hopper_gemm.kernels.attention.query_sums import QuerySums
from hopper_gemm.kernels.attention.scores import Row, Scoring
from hopper_gemm.kernels.attention.sequences import Sequences
from hopper_gemm.plan.attention.schedule import END, BackwardSchedule, BackwardTile
from hopper_gemm.plan.attention.spec import BackwardSizes, BackwardSpec, Slots
from hopper_gemm.plan.attention.tensors import BackwardTensors
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import LINE_BYTES, SWIZZLE_PERIOD, TMA_ALIGNMENT, WARPGROUP_WARPS
from hopper_gemm.plan.layout import Layout

_STEP_BYTES = 16  # of a `_Step`, which the producer passes on behind the statistics
_COPY_STAGES = 2  # so that one barrier in each step is enough


class _Maps(NamedTuple):
    key: tma.TensorMap
    value: tma.TensorMap
    query: tma.TensorMap
    grad: tma.TensorMap


@dataclass(frozen=True)
class _Shared:
    """What a CTA's warps have in common."""

    spec: Constexpr[BackwardSpec]
    schedule: BackwardSchedule
    slots: Slots
    sequences: Sequences
    tensors: BackwardTensors
    keys: Channel  # with the values
    queries: Channel  # with the result's gradient, and the statistics
    records: work.Records
    statistics: Int32
    copies: Int32
    buffers: Int32 | None  # of the queries' gradient


class _Step(NamedTuple):
    query: Int32  # the first
    head: Int32
    index: Int32  # of its tile of queries, among all
    turn: Int32


@cute.kernel
def attention_backward(
    spec: Constexpr[BackwardSpec],
    maps: GridConstant[_Maps],
    sizes: BackwardSizes,
    tensors: BackwardTensors,
) -> None:
    """Sets shared memory up, waits for the inputs, and sends each warp to its role."""
    warp = roles.warp_index()
    if warp == 0:
        tma.prefetch_maps(maps)
    shared = _allocate(spec, sizes, tensors)
    cluster.publish_barriers()
    cute.arch.griddepcontrol_wait()
    if sizes.lets_next_start == 1:
        cute.arch.griddepcontrol_launch_dependents()
    if roles.is_producer(warp):
        roles.become_producer(spec.register_split)
        if warp == 0:
            _produce(shared, list(map(tma.address_of, maps)), sizes.workers)
        elif warp <= spec.consumers:
            _usher(shared, _sums_of(shared, warp - 1))
    else:
        consumer_warp = roles.become_consumer(spec.register_split, warp)
        _consume(shared, Gradients.allocate(spec, Scoring(spec.scores, sizes.scale), consumer_warp))


@cute.jit
def _produce(shared: _Shared, maps: Sequence[Int64], workers: Int32) -> None:
    """Every ticket is drawn, so no work tile waits for one whose CTA has yet to start."""
    kind, schedule, counter = shared.spec.sequences, shared.schedule, shared.tensors.counter.address
    tiles, steps, draws = Uint32(0), Uint32(0), schedule.order.tickets + workers
    ticket = work.draw(counter, draws, Boolean(True))
    while ticket < schedule.order.tickets:
        tile = _tile_of(shared, ticket)
        if tile.key < tile.sequence.keys:
            shared.records.write(tiles, tile)
            place = place_of(kind, tile.sequence, True, schedule.parts.floor(tile.head), tile.key)
            shared.keys.fill(shared.keys.ring.at(tiles), maps[:2], place)
            tiles += 1
        for number in cutlass.range(tile.steps, unroll=1):
            step = _step_of(shared, tile, number)
            place = place_of(kind, tile.sequence, False, step.head, step.query)
            shared.queries.ring.wait_empty(shared.queries.ring.at(steps))
            work.write_words(_step_address(shared, steps), step)
            shared.queries.fill(shared.queries.ring.at(steps), maps[2:], place)
            with cute.arch.elect_one():
                _load_statistics(shared, step, steps)
            steps += 1
        ticket = work.draw(counter, draws, Boolean(True))
    shared.records.end(tiles)


@cute.jit
def _usher(shared: _Shared, sums: QuerySums) -> None:
    sums.free_buffer()
    tiles = Uint32(0)
    tile = shared.records.wait(tiles)
    while tile.steps != END:
        _release_keys(shared, tiles)
        seen = Int32(0)
        for number in cutlass.range(tile.steps, unroll=1):
            step = _step_of(shared, tile, number)
            following = _step_of(shared, tile, cutlass.min(number + 1, tile.steps - 1))
            sums.admit(step.index, step.turn, seen)
            seen = sums.pass_on(step.index, shared.schedule.mark(tile), following.index)
        tiles += 1
        tile = shared.records.wait(tiles)


@cute.jit
def _consume(shared: _Shared, gradients: Gradients) -> None:
    of_queries, tiles, steps = shared.queries.ring.reader(), Uint32(0), Uint32(0)
    tile = shared.records.wait(tiles)
    while tile.steps != END:
        gradients.of_key.fill(0.0)
        gradients.of_value.fill(0.0)
        rows = _rows_of(shared, gradients, tile)
        for number in cutlass.range(tile.steps, unroll=1):
            _take_step(shared, gradients, tile, rows, tiles, steps, of_queries, number > 0)
            steps += 1
        if cutlass.const_expr(shared.spec.overlaps_steps):
            gradients.wait()
            of_queries.release(shared.queries.ring.at(steps - 1).stage, tile.steps > 0)
        tile = shared.records.read(tiles)  # again, since no registers were free to keep it
        _release_keys(shared, tiles)
        _store(shared, gradients, tile)
        tiles += 1
        tile = shared.records.wait(tiles)


def _take_step(
    shared: _Shared,
    gradients: Gradients,
    tile: BackwardTile,
    rows: Sequence[Row],
    tiles: Uint32,
    steps: Uint32,
    of_queries: Reader,
    follows_step: Boolean,
) -> None:
    spec, ring, stage = shared.spec, shared.queries.ring, _wait_for_stage(shared, tiles, steps)
    step = _Step(*map(Int32, ptx.load_shared(_step_address(shared, steps), len(_Step._fields))))

    def mask(values: cute.Tensor) -> None:
        first, given = step.query + gradients.share_of(spec.step_queries), shared.tensors.mask
        matrix, size = (step.head, tile.sequence.number), scores.mask_item_bytes(spec.scores)
        addresses = [given.at(matrix, 0, key, size) for key in _own_keys(gradients, tile)]
        gradients.scoring.apply_mask(values, rows, first, addresses, given.layout.row_stride)
        scores.hide(values, rows, first)

    products = gradients.start_scores(stage)
    if spec.overlaps_steps:
        of_queries.release(ring.at(steps - 1).stage, follows_step)
    of_scores = gradients.differentiate(stage, products, mask)
    roles.sync_consumers(spec.consumers)
    of_query = gradients.finish(stage, of_scores)
    _sums_of(shared, gradients.warp // WARPGROUP_WARPS).add(step.index, of_query, step.turn == 0)
    if not spec.overlaps_steps:
        gradients.wait()
        of_queries.release(ring.at(steps).stage, Boolean(True))


def _release_keys(shared: _Shared, tiles: Uint32) -> None:
    cute.arch.sync_warp()  # every lane has read the record
    shared.keys.ring.reader().release(shared.keys.ring.at(tiles).stage, Boolean(True))


def _sums_of(shared: _Shared, consumer: Int32) -> QuerySums:
    marks, sums = shared.tensors.marks.address, shared.tensors.sums.address
    return QuerySums(shared.spec.query_tiles, marks, sums, consumer, shared.buffers)


def _tile_of(shared: _Shared, ticket: Int32) -> BackwardTile:
    locate = functools.partial(shared.sequences.locate, shared.schedule.tile_keys, True)
    return shared.schedule.tile(ticket, locate)


def _step_of(shared: _Shared, tile: BackwardTile, number: Int32) -> _Step:
    query_tile, head = shared.schedule.step(tile, number)
    slot = shared.sequences.first_query_slot(tile.sequence, shared.slots) + query_tile
    index, turn = slot * shared.slots.heads.value + head, shared.schedule.turn(tile, query_tile)
    return _Step(query_tile * shared.spec.step_queries, head, index, turn)


def _statistics_of(shared: _Shared, steps: Uint32) -> Int32:
    size = shared.spec.query_tiles.statistics_bytes + _STEP_BYTES
    return shared.statistics + shared.queries.ring.at(steps).stage * size


def _step_address(shared: _Shared, steps: Uint32) -> Int32:
    return _statistics_of(shared, steps) + shared.spec.query_tiles.statistics_bytes


def _load_statistics(shared: _Shared, step: _Step, steps: Uint32) -> None:
    ring, size = shared.queries.ring, shared.spec.query_tiles.statistics_bytes
    source = shared.tensors.statistics.address + Int64(step.index) * size
    full = Int32(ring.full_barrier(ring.at(steps)).toint())
    tma.load_bytes(source, size, _statistics_of(shared, steps), full)


def _wait_for_stage(shared: _Shared, tiles: Uint32, steps: Uint32) -> Stage:
    (key, value), (query, grad) = shared.keys.addresses(tiles), shared.queries.wait(steps)
    copies = shared.copies + Int32(steps % _COPY_STAGES) * shared.spec.copies_bytes
    return Stage(key, value, query, grad, _statistics_of(shared, steps), copies)


def _own_keys(gradients: Gradients, tile: BackwardTile) -> list[Int32]:
    upper = tile.key + gradients.first_key + Int32(cute.arch.lane_idx()) // 4
    return [upper, upper + 8]


def _rows_of(shared: _Shared, gradients: Gradients, tile: BackwardTile) -> list[Row]:
    window = shared.schedule.window
    return [Row(*window.queries_of(tile.sequence, key, key)) for key in _own_keys(gradients, tile)]


def _store(shared: _Shared, gradients: Gradients, tile: BackwardTile) -> None:
    spec, tensors, sequence = shared.spec, shared.tensors, tile.sequence
    dtype = "float32" if spec.has_parts else spec.dtype
    matrix = tile.head, shared.sequences.entry(sequence)
    for sums, out, size, factor in (
        (gradients.of_key, tensors.key_grad, spec.key_size, gradients.scoring.scale.scale),
        (gradients.of_value, tensors.value_grad, spec.value_size, Float32(1)),
    ):
        col = gradients.share_of(size)
        for row, key in enumerate(_own_keys(gradients, tile)):
            address = out.at(matrix, sequence.key_begin + key, col, ITEM_BYTES[dtype])
            cols = (Int32(out.layout.cols) - col) * (key < sequence.keys)
            store_row(sums, row, shared.sequences.poisoned(factor), dtype, address, cols)


def _allocate(spec: BackwardSpec, sizes: BackwardSizes, tensors: BackwardTensors) -> _Shared:
    smem, alone = cutlass.memory.SmemAllocator(), cluster.alone()
    of_keys, of_queries = (
        [Loader.allocate(smem, tile, stages, alone, Uint32(tile.extent)) for tile in tiles]
        for tiles, stages in (
            ((spec.key, spec.value), spec.key_stages),
            ((spec.query, spec.grad), spec.stages),
        )
    )
    copies = Int32(smem.allocate(_COPY_STAGES * spec.copies_bytes, SWIZZLE_PERIOD).toint())
    buffers = None
    if not spec.is_wide:
        buffers = Int32(smem.allocate(spec.query_tiles.sums_bytes, LINE_BYTES).toint())
    size = spec.query_tiles.statistics_bytes
    statistics = Int32(smem.allocate(spec.stages * (size + _STEP_BYTES), TMA_ALIGNMENT).toint())
    keys = Channel(Ring.allocate(smem, spec.key_stages, [alone.peers], by_warp=True), of_keys)
    queries = Channel(Ring.allocate(smem, spec.stages, [alone.peers]), of_queries, size)
    keys.ring.init(spec.consumers, further_readers=spec.consumers)
    queries.ring.init(spec.consumers)
    records = work.Records.allocate(smem, BackwardTile, keys.ring)
    sequences = Sequences(spec.sequences, sizes.lengths, tensors.sequences.address)
    known = spec, sizes.schedule, sizes.slots, sequences, tensors
    return _Shared(*known, keys, queries, records, statistics, copies, buffers)


@cute.jit
def launch(
    spec: Constexpr[BackwardSpec], sizes: BackwardSizes, layouts: Sequence[Layout], *of_call: Any
) -> None:
    attention_backward.set_name_prefix(
        spec.name, remove_cutlass_symbol=True, keep_mangled_name=False
    )
    tensors = bind(BackwardTensors, layouts, of_call)
    attention_backward(spec, _maps_of(spec, tensors), sizes, tensors).launch(
        grid=(sizes.workers, 1, 1),
        block=(spec.threads, 1, 1),
        cluster=(1, 1, 1),
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        use_pdl=True,
        stream=of_call[-1],
    )


def _maps_of(spec: BackwardSpec, tensors: BackwardTensors) -> _Maps:
    pairs = ((getattr(tensors, name), getattr(spec, name)) for name in _Maps._fields)
    return _Maps(*(operands.tensor_map(x, tile, spec.sequences, tile.extent) for x, tile in pairs))


def signature(spec: BackwardSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(BackwardSizes, BackwardTensors)
