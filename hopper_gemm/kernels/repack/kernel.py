"""The tiled copy: repacks what TMA cannot address, transposes, and splits fp32 into bf16 terms.

Each thread moves a square fragment through its registers. That is 16 bytes on a side, so a
transpose reads and writes whole vectors, and needs neither shared memory nor a barrier.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, Uint32

from hopper_gemm.device.arguments import typed
from hopper_gemm.device.memory import Strided, load_fragment, store_fragment
from hopper_gemm.device.split import PRODUCTS, split_terms
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout
from hopper_gemm.plan.repack import REPACK_THREADS, RepackSpec

_BITS = {1: cutlass.Int8, 2: cutlass.Int16, 4: cutlass.Int32, 8: cutlass.Int64}


@cute.kernel
def repack(
    spec: Constexpr[RepackSpec], source: Int64, layout: Layout, target: Int64, packed: Layout
) -> None:
    """A CTA copies one tile of one matrix, from `source` in `layout` to `target` in `packed`."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    side = spec.side
    tile_rows, tile_cols = spec.tile
    index = Uint32(cute.arch.block_idx()[0])
    index, left = _take(index, ceil_div(layout.cols, tile_cols))
    index, top = _take(index, ceil_div(layout.rows, tile_rows))
    for axis in cutlass.range_constexpr(spec.batch_rank):
        index, batch = _take(index, layout.batches[axis])
        source += batch * layout.batch_strides[axis] * spec.item_bytes
        target += batch * packed.batch_strides[axis] * spec.target_item_bytes

    # Along a side that nobody reads or writes as a vector, neighbouring lanes take neighbouring
    # elements instead, and the fragment is strided.
    down, across = _thread_position(spec)
    row_step = 1 if spec.transposes and spec.vector_loads else tile_rows // side
    col_step = tile_cols // side
    if cutlass.const_expr(spec.vector_stores or (spec.vector_loads and not spec.transposes)):
        col_step = 1
    row = top * tile_rows + down * (side if row_step == 1 else 1)
    col = left * tile_cols + across * (side if col_step == 1 else 1)

    dtype = Float32 if spec.split else _BITS[spec.item_bytes]
    fragment = cute.make_rmem_tensor(cute.make_layout((side, side), stride=(side, 1)), dtype)
    fragment.fill(0)
    for line in cutlass.range_constexpr(side):
        if cutlass.const_expr(spec.transposes):
            at = (col + line * col_step, row)
            values = cute.make_rmem_tensor(side, dtype)
            values.fill(0)
            columns = Strided(source, layout.transposed())
            load_fragment(values, columns, at, spec.vector_loads, row_step)
            fragment[None, line].store(values.load())
        else:
            at = (row + line * row_step, col)
            rows = Strided(source, layout)
            load_fragment(fragment[line, None], rows, at, spec.vector_loads, col_step)

    for line in cutlass.range_constexpr(side):
        at = (row + line * row_step, col)
        if cutlass.const_expr(spec.split):
            _store_terms(fragment[line, None], spec.split == "a", Strided(target, packed), at)
        else:
            result = Strided(target, packed)
            store_fragment(fragment[line, None], result, at, spec.vector_stores, col_step)


def _store_terms(values: cute.Tensor, is_a: bool, target: Strided, at: tuple[Any, Any]) -> None:
    """Stores the operand's term of each product. They lie end to end, so one GEMM adds them up."""
    terms = split_terms([values[index] for index in range(cute.size(values))])
    for product, (of_a, of_b) in enumerate(PRODUCTS):
        words = cute.make_rmem_tensor(cute.size(values) // 2, Uint32)
        for index, word in enumerate(terms[of_a if is_a else of_b]):
            words[index] = word
        run = target.address + Int64(target.layout.cols) * (product * BFloat16.width // 8)
        store_fragment(
            cute.recast_tensor(words, BFloat16), Strided(run, target.layout), at, as_vector=True
        )


def _take(index: Uint32, size: Uint32) -> tuple[Uint32, Uint32]:
    """Splits the fastest coordinate, of this size, off an index. It comes second."""
    return index // size, index % size


def _thread_position(spec: RepackSpec) -> tuple[Uint32, Uint32]:
    """This thread's place in the tile. A transposing warp is 4 x 8, to coalesce both ways."""
    thread = Uint32(cute.arch.thread_idx()[0])
    warp, lane = thread // WARP, thread % WARP
    if spec.transposes:
        return warp // 2 * 4 + lane % 4, warp % 2 * 8 + lane // 4
    return warp, lane


@cute.jit
def launch(
    spec: Constexpr[RepackSpec],
    layout: Layout,
    packed: Layout,
    ctas: Uint32,
    source: Int64,
    target: Int64,
    stream: CUstream,
) -> None:
    """Launches a CTA for each tile."""
    repack.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    repack(spec, source, layout, target, packed).launch(
        grid=(ctas, 1, 1), block=(REPACK_THREADS, 1, 1), use_pdl=True, stream=stream
    )


def signature(spec: RepackSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    layout = typed(Layout, spec.batch_rank)
    return spec, layout, layout, Uint32(0), Int64(0), Int64(0)
