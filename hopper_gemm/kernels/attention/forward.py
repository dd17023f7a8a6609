"""Attention's forward kernel: persistent, warp-specialised, and in clusters that share their keys.

In each step a consumer starts two products: the step's scores, and the values times the weights of
the step before. While those run it turns the scores into weights, and the consumers take the tensor
cores in turn, so that one's softmax also hides under another's products. That goes on across work
tiles: a tile's result is finished and stored during the first step of the next.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, GridConstant, Int32, Int64, Uint32

from hopper_gemm.device import cluster, ptx, roles, tma, wgmma
from hopper_gemm.device.elementwise import either
from hopper_gemm.device.loader import Loader
from hopper_gemm.device.ring import Ring
from hopper_gemm.device.row_store import store_row
from hopper_gemm.device.words import words_of
from hopper_gemm.kernels.attention import operands, scores, work
from hopper_gemm.kernels.attention.arguments import bind, stand_ins
from hopper_gemm.kernels.attention.operands import Channel, place_of
from hopper_gemm.kernels.attention.scores import Row, Scoring
from hopper_gemm.kernels.attention.sequences import Sequences
from hopper_gemm.kernels.attention.softmax import Softmax
from hopper_gemm.plan.attention.schedule import END, ForwardSchedule, ForwardTile
from hopper_gemm.plan.attention.spec import ForwardSizes, ForwardSpec
from hopper_gemm.plan.attention.tensors import ForwardTensors
from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.hardware import WARP_ROWS, WARPGROUP_WARPS, WGMMA_ROWS
from hopper_gemm.plan.layout import Layout

_ENDLESS = 0xFFFFFFFF  # no consumer knows how many steps there will be


class _Maps(NamedTuple):
    query: tma.TensorMap
    key: tma.TensorMap
    value: tma.TensorMap


@dataclass(frozen=True)
class _Shared:
    """What a CTA's warps have in common."""

    spec: Constexpr[ForwardSpec]
    schedule: ForwardSchedule
    sequences: Sequences
    tensors: ForwardTensors
    queries: Channel
    keys: Channel
    values: Channel
    records: work.Records


@cute.kernel
def attention(
    spec: Constexpr[ForwardSpec],
    maps: GridConstant[_Maps],
    sizes: ForwardSizes,
    tensors: ForwardTensors,
) -> None:
    """Sets shared memory up, waits for the inputs, and sends each warp to its role."""
    warp = roles.warp_index()
    if warp == 0:
        tma.prefetch_maps(maps)
    shared, mailbox = _allocate(spec, sizes, tensors)
    cluster.publish_barriers()
    cute.arch.griddepcontrol_wait()
    if sizes.lets_next_start == 1:
        cute.arch.griddepcontrol_launch_dependents()
    if roles.is_producer(warp):
        roles.become_producer(spec.register_split)
        if warp == 0:
            _produce(shared, mailbox, list(map(tma.address_of, maps)), sizes.workers)
    else:
        consumer_warp = roles.become_consumer(spec.register_split, warp)
        _consume(shared, Scoring(spec.scores, sizes.scale), consumer_warp)


@cute.jit
def _produce(shared: _Shared, mailbox: work.Mailbox, maps: Sequence[Int64], workers: Int32) -> None:
    """Loads in the order of use, so values lag a step behind. The first ticket is not drawn."""
    spec, schedule, rank = shared.spec, shared.schedule, Int32(mailbox.cluster.index)
    ticket, draws, tiles, steps = Int32(cute.arch.block_idx()[0]), Uint32(0), Uint32(0), Uint32(0)
    lagging = Int32(0), (Int32(0), Int32(0), Int32(0))
    while ticket < schedule.order.tickets:
        tile = _tile_of(shared, ticket, rank)
        if tile.steps > 0:
            shared.records.write(tiles, tile)
            place = place_of(spec.sequences, tile.sequence, False, tile.head, tile.query)
            shared.queries.fill(shared.queries.ring.at(tiles), maps[:1], place)
            tiles += 1
        key_head = schedule.group.floor(tile.head)
        for step in cutlass.range(tile.steps, unroll=1):
            key = tile.key + step * spec.tile_keys
            place = place_of(spec.sequences, tile.sequence, True, key_head, key)
            shared.keys.wait_and_fill(steps, maps[1:2], place)
            if steps > 0:
                shared.values.wait_and_fill(steps - 1, maps[2:], lagging)
            steps, lagging = steps + 1, place
        drawn = work.draw(shared.tensors.counter.address, schedule.order.tickets, rank == 0)
        ticket = mailbox.share(draws, workers + drawn)
        draws += 1
    if steps > 0:
        shared.values.wait_and_fill(steps - 1, maps[2:], lagging)
    shared.records.end(tiles)
    mailbox.drain(draws)
    shared.keys.ring.drain(shared.keys.ring.at(steps))
    shared.values.ring.drain(shared.values.ring.at(steps))


@cute.jit
def _consume(shared: _Shared, scoring: Scoring, warp: Int32) -> None:
    spec, consumer = shared.spec, warp // WARPGROUP_WARPS
    sums = wgmma.accumulator(1, spec.value_size)
    weights = cute.make_rmem_tensor(spec.tile_keys // 4, Uint32)
    sums.fill(0.0)
    weights.fill(0)
    softmax, finished = Softmax.allocate(scoring), Softmax.allocate(scoring)
    of_keys, of_queries = shared.keys.ring.reader(), shared.queries.ring.reader()
    of_values = shared.values.ring.reader()
    tiles, steps, adds = Uint32(0), Uint32(0), Boolean(False)
    tile = shared.records.wait(tiles)
    # The very first step multiplies values that are not there, for rows that are never stored.
    earlier = _target_of(shared, tile)._replace(queries=Int32(0))
    while tile.steps != END:
        rows, mask_rows = _rows_of(shared, tile, warp)
        target, first_key, tile_steps = _target_of(shared, tile), tile.key, tile.steps
        queries = _queries_of(shared, tiles, warp)
        for step in cutlass.range(tile_steps, unroll=1):
            order = roles.OrderBarrier(
                spec.consumers, steps * spec.consumers + Uint32(consumer), Uint32(_ENDLESS)
            )
            products = wgmma.accumulator(1, spec.tile_keys)
            [keys] = shared.keys.wait(steps)
            order.wait()
            _start_scores(spec, products, queries, keys, consumer)
            _start_values(shared, sums, weights, steps, adds)
            order.arrive()

            wgmma.wait(products, in_flight=1)
            of_keys.release(shared.keys.ring.at(steps).stage, Boolean(True))
            of_queries.release(shared.queries.ring.at(tiles).stage, step + 1 == tile_steps)
            if step == 0:
                finished.take_over(softmax)
                softmax.restart()
            _score(scoring, products, rows, mask_rows, first_key + step * spec.tile_keys)
            softmax.weigh(products)

            wgmma.hold(products)
            wgmma.wait(sums, is_pinned=True)
            of_values.release(shared.values.ring.at(steps - 1).stage, steps > 0)
            _round(spec, products, weights)
            if step == 0:
                _store(shared, finished, sums, earlier, warp)
            else:
                softmax.rescale(sums)
            steps, adds = steps + 1, Boolean(step > 0)
        earlier, tiles = target, tiles + 1
        tile = shared.records.wait(tiles)
    _start_values(shared, sums, weights, steps, adds)
    wgmma.wait(sums)
    of_values.release(shared.values.ring.at(steps - 1).stage, steps > 0)
    _store(shared, softmax, sums, earlier, warp)


def _queries_of(shared: _Shared, tiles: Uint32, warp: Int32) -> list[Int32]:
    """A warp's queries, as words; or, where registers are short, only the address of the tile."""
    [stage] = shared.queries.addresses(tiles)
    if not shared.spec.holds_queries:
        return [stage]
    squares = operands.squares_of(shared.spec.query, stage, warp * WARP_ROWS, Int32(0))
    return [word for address in squares for word in ptx.load_matrices(address)]


def _start_scores(
    spec: ForwardSpec, products: cute.Tensor, queries: Sequence[Int32], keys: Int32, consumer: Int32
) -> None:
    if spec.holds_queries:
        wgmma.add_from_registers(spec.key, products, queries, keys, 0, accumulate=False)
    else:
        mma = wgmma.Mma(spec.query, spec.key)
        mma.start(products, queries[0], keys, consumer * WGMMA_ROWS, 0, False)


def _start_values(
    shared: _Shared, sums: cute.Tensor, weights: cute.Tensor, steps: Uint32, adds: Boolean
) -> None:
    """Starts the product of the last of so many steps' weights and values."""
    [values] = shared.values.wait(steps - 1, steps > 0)
    words = [weights[index] for index in range(cute.size(weights))]
    wgmma.add_from_registers(shared.spec.value.transposed, sums, words, values, 0, adds)


def _score(
    scoring: Scoring,
    products: cute.Tensor,
    rows: Sequence[Row],
    mask_rows: Sequence[Int64],
    key: Int32,
) -> None:
    scoring.apply_scale(products)
    scoring.apply_cap(products)
    scoring.apply_mask(products, rows, key, mask_rows, 1)
    scores.hide(products, rows, key)


def _round(spec: ForwardSpec, products: cute.Tensor, weights: cute.Tensor) -> None:
    values = [products[index] for index in range(cute.size(products))]
    for index, word in enumerate(words_of(values, spec.dtype)):
        weights[index] = word


class _Target(NamedTuple):
    """Where a work tile's result goes."""

    entry: Int32
    head: Int32
    row: Int32  # of the tensor
    queries: Int32  # from that one to the sequence's end
    split: Int32


def _target_of(shared: _Shared, tile: ForwardTile) -> _Target:
    sequence, split = tile.sequence, tile.split if shared.spec.is_split else Int32(0)
    row, queries = sequence.query_begin + tile.query, sequence.queries - tile.query
    return _Target(shared.sequences.entry(sequence), tile.head, row, queries, split)


def _own_rows(shared: _Shared, warp: Int32) -> list[tuple[Int32, Int32]]:
    """The head and the query, counted from a tile's first, of each of a thread's two rows."""
    upper = Int32(ptx.opaque(Uint32(warp * WARP_ROWS + cute.arch.lane_idx() // 4)))
    return [shared.schedule.rows.divmod(upper + down) for down in (0, 8)]


def _rows_of(shared: _Shared, tile: ForwardTile, warp: Int32) -> tuple[list[Row], list[Int64]]:
    """What a thread's rows see, and where any mask has them. Spare rows repeat the last one."""
    schedule, sequence, rows, addresses = shared.schedule, tile.sequence, [], []
    for head, query in _own_rows(shared, warp):
        query = cutlass.min(tile.query + query, sequence.queries - 1)
        rows.append(Row(*schedule.window.keys_of(sequence, query, query)))
        if shared.spec.scores.mask_dtype:
            matrix = tile.head + cutlass.min(head, schedule.heads - 1), sequence.number
            size = scores.mask_item_bytes(shared.spec.scores)
            addresses.append(shared.tensors.mask.at(matrix, query, 0, size))
    return rows, addresses


def _store(
    shared: _Shared, softmax: Softmax, sums: cute.Tensor, target: _Target, warp: Int32
) -> None:
    spec, (out, lse), heads = shared.spec, shared.tensors[-2:], shared.schedule.heads
    dtype, entry = spec.dtype, target.entry
    if spec.is_split:
        dtype, entry = "float32", target.entry * shared.schedule.splits.value + target.split
    for row, (head, query) in enumerate(_own_rows(shared, warp)):
        is_real, sink = (head < heads) & (query < target.queries), None
        matrix, line = (target.head + head, entry), target.row + query
        if spec.has_sinks:
            address = shared.tensors.sinks.address + Int64(target.head + head) * 4
            [word] = ptx.load_if(0, Int32(is_real), address, 4)
            sink = either(target.split == 0, word.bitcast(Float32), -float("inf"))
        factor, own_lse = map(shared.sequences.poisoned, softmax.finish(row, sink))
        address = out.at(matrix, line, 0, ITEM_BYTES[dtype])
        store_row(sums, row, factor, dtype, address, Int32(out.layout.cols) * is_real)
        ptx.store_if(is_real & (cute.arch.lane_idx() % 4 == 0), lse.at(matrix, line, 0, 4), own_lse)


def _tile_of(shared: _Shared, ticket: Int32, rank: Int32) -> ForwardTile:
    locate = functools.partial(shared.sequences.locate, shared.schedule.cluster_rows, False)
    return shared.schedule.tile(ticket, rank, locate)


def _allocate(
    spec: ForwardSpec, sizes: ForwardSizes, tensors: ForwardTensors
) -> tuple[_Shared, work.Mailbox]:
    smem, schedule, ctas = cutlass.memory.SmemAllocator(), sizes.schedule, Uint32(sizes.cluster)
    alone, together = cluster.row_and_column(ctas, Uint32(1))
    query_lines, key_lines = Uint32(schedule.rows.value * schedule.heads), spec.tile_keys // ctas
    loaders = [Loader.allocate(smem, spec.query, spec.query_stages, alone, query_lines)]
    loaders += [
        Loader.allocate(smem, x, spec.stages, together, key_lines) for x in (spec.key, spec.value)
    ]
    channels = []
    for loader, stages in zip(loaders, (spec.query_stages, spec.stages, spec.stages), strict=True):
        channels.append(Channel(Ring.allocate(smem, stages, [loader.peers]), [loader]))
        channels[-1].ring.init(spec.consumers)
    records = work.Records.allocate(smem, ForwardTile, channels[0].ring)
    sequences = Sequences(spec.sequences, sizes.lengths, tensors.sequences.address)
    queries, keys, values = channels
    shared = _Shared(spec, schedule, sequences, tensors, queries, keys, values, records)
    return shared, work.Mailbox.allocate(smem, together)


@cute.jit
def launch(
    spec: Constexpr[ForwardSpec], sizes: ForwardSizes, layouts: Sequence[Layout], *of_call: Any
) -> None:
    attention.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    tensors, schedule = bind(ForwardTensors, layouts, of_call), sizes.schedule
    key_lines = spec.tile_keys // sizes.cluster
    maps = _Maps(
        operands.tensor_map(
            tensors.query, spec.query, spec.sequences, schedule.rows.value, schedule.heads
        ),
        operands.tensor_map(tensors.key, spec.key, spec.sequences, key_lines),
        operands.tensor_map(tensors.value, spec.value, spec.sequences, key_lines),
    )
    attention(spec, maps, sizes, tensors).launch(
        grid=(sizes.workers, sizes.cluster, 1),
        block=(spec.threads, 1, 1),
        cluster=(1, sizes.cluster, 1),
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        use_pdl=True,
        stream=of_call[-1],
    )


def signature(spec: ForwardSpec) -> tuple[Any, ...]:
    return spec, *stand_ins(ForwardSizes, ForwardTensors)
