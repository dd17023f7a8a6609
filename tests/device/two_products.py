"""A kernel that is not the GEMM, made of the shared pieces alone. It is only compiled.

It has attention's skeleton, without a softmax. Q is loaded once. K and V have a ring each, and are
multicast to the CTAs of a cluster. Three consumers take the tensor cores in order, for two products
of different shapes, and store a tile of each through shared memory.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, GridConstant, Uint32

from hopper_gemm.device import cluster, roles, tma, wgmma
from hopper_gemm.device.loader import Loader, operand_map
from hopper_gemm.device.memory import Strided
from hopper_gemm.device.ring import Ring
from hopper_gemm.device.tile_store import TileStore, output_map
from hopper_gemm.plan.hardware import WARP_ROWS, WARPGROUP, WARPGROUP_WARPS, WGMMA_ROWS
from hopper_gemm.plan.tiles import OperandTile, Subtile

CONSUMERS, STAGES, REGISTERS = 3, 2, (32, 160)
Q = OperandTile(CONSUMERS * WGMMA_ROWS, 64, "bfloat16", k_major=True)
K = OperandTile(128, 64, "bfloat16", k_major=True)
V = OperandTile(64, 64, "bfloat16", k_major=False)
SUBTILE = Subtile("bfloat16", 128)
BATCH = (0, 0)


@cute.kernel
def two_products(maps: GridConstant[tuple], steps: Uint32, height: Uint32):
    q_map, k_map, v_map, out_map = maps
    warp, top = roles.warp_index(), Uint32(cute.arch.block_idx()[1]) * Q.extent
    smem = cutlass.memory.SmemAllocator()
    alone, column = cluster.row_and_column(height, Uint32(1))
    stores = TileStore.allocate(smem, [SUBTILE], CONSUMERS * WARPGROUP_WARPS, depth=2)
    q = Loader.allocate(smem, Q, 1, alone, Uint32(Q.lines))
    k = Loader.allocate(smem, K, STAGES, column, K.lines // height)
    v = Loader.allocate(smem, V, STAGES, column, V.lines // height)
    q_ring = Ring.allocate(smem, 1, [q.peers])
    k_ring, v_ring = Ring.allocate(smem, STAGES, [k.peers]), Ring.allocate(smem, STAGES, [v.peers])
    q_ring.init(CONSUMERS)
    k_ring.init(CONSUMERS)
    v_ring.init(CONSUMERS)
    cluster.publish_barriers()

    if roles.is_producer(warp):
        roles.become_producer(REGISTERS)
        if warp == 0:
            fill(q_ring, q, q_map, Uint32(0), top, 0)
            for step in cutlass.range(steps):
                fill(k_ring, k, k_map, step, step * K.extent, 0)
                fill(v_ring, v, v_map, step, 0, step * V.depth)
            k_ring.drain(k_ring.at(steps))
            v_ring.drain(v_ring.at(steps))
    else:
        own = roles.become_consumer(REGISTERS, warp)
        consumer = own // WARPGROUP_WARPS
        first_row = consumer * WGMMA_ROWS
        scores, sums = wgmma.accumulator(1, K.extent), wgmma.accumulator(1, V.extent)
        q_ring.wait_full(q_ring.at(Uint32(0)))
        for step in cutlass.range(steps):
            order = roles.OrderBarrier(CONSUMERS, step * CONSUMERS + consumer, steps * CONSUMERS)
            order.wait()
            multiply(k_ring, q, k, scores, first_row, step)
            multiply(v_ring, q, v, sums, first_row, step)
            order.arrive()
        store(stores.of_warp(own), [scores, sums], out_map, top + own * WARP_ROWS)


def fill(ring, loader, tensor_map, step, row, k):
    state = ring.at(step)
    ring.wait_empty(state)
    full = ring.full_barrier(state)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full, loader.stage_bytes())
        stage = loader.address(state.stage)
        loader.load([tma.address_of(tensor_map)], row, k, BATCH, stage, full)


def multiply(ring, a, b, acc, first_row, step):
    state = ring.at(step)
    ring.wait_full(state)
    stage = b.address(state.stage)
    wgmma.Mma(a.tile, b.tile).start(acc, a.address(0), stage, first_row, 0, accumulate=step > 0)
    wgmma.wait(acc)
    ring.reader().release(state.stage, Boolean(True))


def store(tile_store, accumulators, tensor_map, top):
    values = [acc[index] for acc in accumulators for index in range(cute.size(acc))]
    each = SUBTILE.cols // 2
    for index in range(len(values) // each):
        buffers = tile_store.stage(index, [values[index * each : (index + 1) * each]])
        corner = (index * SUBTILE.cols, top, *BATCH)
        tile_store.store_by_tma(buffers, [tma.address_of(tensor_map)], corner)
    tile_store.drain()


@cute.jit
def launch(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    steps: Uint32,
    height: Uint32,
    stream: CUstream,
):
    maps = (
        operand_map(q, Q, Uint32(Q.lines)),
        operand_map(k, K, K.lines // height),
        operand_map(v, V, V.lines // height),
        output_map(out, SUBTILE),
    )
    two_products(maps, steps, height).launch(
        grid=(1, height, 1),
        block=((1 + CONSUMERS) * WARPGROUP, 1, 1),
        cluster=(1, height, 1),
        min_blocks_per_mp=1,
        stream=stream,
    )
