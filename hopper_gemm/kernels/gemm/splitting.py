"""The mainloop for fp32 that has not been split ahead: the consumers split each stage themselves.

A's terms go straight into registers. B's go back into shared memory, where WGMMA needs them. There
are two buffers for those, so one step is split while the one before is multiplied.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from hopper_gemm.device import ptx, roles, wgmma
from hopper_gemm.device.ring import Reader
from hopper_gemm.device.split import PRODUCTS, split_terms
from hopper_gemm.device.subtile_buffer import swizzled
from hopper_gemm.kernels.gemm.pipeline import Pipeline
from hopper_gemm.plan.dtypes import SPLIT_TERMS
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.hardware import WARP, WARP_ROWS, WARPGROUP
from hopper_gemm.plan.tiles import OperandTile, Subtile

_RUN = 8  # values of B that a thread splits at a time: 16 bytes of each term


@cute.jit
def multiply(
    pipeline: Pipeline, acc: cute.Tensor, first_row: Int32, passed: Uint32, steps: Uint32
) -> None:
    """Adds the product of so many stages, after those `passed`, to `acc`, in full fp32."""
    product = wgmma.accumulator(1, pipeline.spec.tile_n)
    product.fill(0.0)
    reader = pipeline.ring.reader()
    for step in cutlass.range(steps, unroll=1):
        _start_step(pipeline, reader, acc, product, first_row, passed + step)
    _promote(acc, product)


def _start_step(
    pipeline: Pipeline,
    reader: Reader,
    acc: cute.Tensor,
    product: cute.Tensor,
    first_row: Int32,
    passed: Uint32,
) -> None:
    """Splits a stage, adds the step before to `acc`, and starts this one's WGMMAs."""
    spec, size, state = pipeline.spec, pipeline.spec.b_term.bytes, pipeline.ring.at(passed)
    buffer = pipeline.term_buffers + Int32(passed % 2) * (SPLIT_TERMS * size)
    b_terms = [buffer + term * size for term in range(SPLIT_TERMS)]
    pipeline.ring.wait_full(state)
    a, b = pipeline.operands(state)
    _split_b(spec, b, b_terms)
    values = _read_a(spec.a, a, first_row)
    _promote(acc, product)
    # Past this, all have read the stage, written B's terms, and finished with the other buffer.
    cute.arch.fence_proxy("async.shared", space="cta")
    roles.sync_consumers(spec.consumers)
    reader.release(state.stage, Boolean(True))
    a_terms = split_terms(values)
    pairs = [(a_terms[of_a], b_terms[of_b]) for of_a, of_b in PRODUCTS]
    wgmma.start_from_registers(spec.b_term, product, pairs)


def _promote(acc: cute.Tensor, product: cute.Tensor) -> None:
    wgmma.wait(product)
    acc.store(acc.load() + product.load())


def _read_a(tile: OperandTile, stage: Int32, first_row: Int32) -> list[Float32]:
    """This thread's values of A. They lie as an accumulator's do, with K for its columns."""
    thread = Uint32(cute.arch.thread_idx()[0]) % WARPGROUP
    lane = thread % WARP
    top, left = Uint32(first_row) + thread // WARP * WARP_ROWS + lane // 4, lane % 4 * 2
    values = []
    for down, across in map(wgmma.value_coord, range(0, tile.depth // 2, 2 if tile.k_major else 1)):
        row, k = top + down, left + across
        if tile.k_major:
            values += _read(stage + _offset(tile, row, k), 2)
        else:
            values += _read(stage + _offset(tile, k, row), 1)
    return values


def _split_b(spec: GemmSpec, stage: Int32, terms: list[Int32]) -> None:
    """All consumers: writes the terms of a stage's B, which lie as it does."""
    target, threads = spec.b_term, spec.consumers * WARPGROUP
    line_runs = target.line_bytes // target.item_bytes // _RUN
    runs = target.lines * line_runs
    thread = Uint32(cute.arch.thread_idx()[0]) - WARPGROUP
    for first in range(0, runs, threads):
        run = first + thread
        if first + threads > runs:  # threads that are left over repeat the others' work
            run = first + thread % (runs - first)
        line, col = run // line_runs, run % line_runs * _RUN
        halves = (_read(stage + _offset(spec.b, line, col + half), 4) for half in (0, 4))
        values = [value for half in halves for value in half]
        for address, words in zip(terms, split_terms(values), strict=True):
            code = f"st.shared.v4.b32 [$0], {ptx.vector(1, 4)};"
            ptx.emit(code, address + _offset(target, line, col), *words)


def _read(address: Int32, count: int) -> list[Float32]:
    return [word.bitcast(Float32) for word in ptx.load_shared(address, count)]


def _offset(tile: OperandTile, line: Uint32, col: Uint32) -> Int32:
    """The bytes from the start of a stage to an item of one of its lines."""
    panel = Subtile(tile.dtype, tile.span)
    return Int32(col // panel.cols * tile.panel_bytes) + swizzled(panel, line, col % panel.cols)
