"""The row kernel: an epilogue's program on a tensor in memory, at a copy's bandwidth.

A group of threads takes a row. It works out each of the program's means, and then its results. A
row that fits the group's registers is read once. A wider one is swept again for each mean.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import across_lanes, either
from hopper_gemm.device.memory import Strided
from hopper_gemm.kernels.rows.values import Row, RowValues, load, store
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import Divisor, ceil_div
from hopper_gemm.plan.layout import Layout
from hopper_gemm.plan.program import FULL
from hopper_gemm.plan.rows.plan import ITEMS, RowsArguments, RowsSpec


class Tensors(NamedTuple):
    """What the program reads and writes."""

    sources: Sequence[Strided]
    targets: Sequence[Strided]  # of each result
    scalars: Sequence[Float32]


class Sums(NamedTuple):
    """Where a thread adds up. Each tensor in registers has a column for each result."""

    of_warps: cute.Tensor  # in shared memory
    along_row: cute.Tensor
    down_columns: cute.Tensor
    partial_row: Row  # where its column sums go


@cute.kernel
def rows(spec: Constexpr[RowsSpec], arguments: RowsArguments, tensors: Tensors) -> None:
    """A CTA takes every `ctas`-th group of rows, so that its column sums stay in registers."""
    thread, results = Uint32(cute.arch.thread_idx()[0]), len(spec.program.results)
    first, step = Uint32(cute.arch.block_idx()[0]) * spec.rows, arguments.ctas * spec.rows
    slot, lane = first + thread // spec.lanes, thread % spec.lanes
    sums = Sums(
        cutlass.memory.SmemAllocator().allocate_tensor(Float32, spec.threads // WARP, 16),
        cute.make_rmem_tensor(results, Float32),
        cute.make_rmem_tensor((ITEMS, results), Float32),
        Row((Uint32(0), Uint32(0)), slot, Int32(arguments.cols), lane),
    )
    sums.down_columns.fill(0.0)
    sweeps = ceil_div(arguments.cols, spec.lanes * ITEMS)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    for turn in cutlass.range(ceil_div(arguments.rows - first, step), unroll=1):
        _run_row(spec, tensors, _row(arguments, slot + turn * step, lane), sums, sweeps, turn)
    if cutlass.const_expr(not spec.is_wide):
        _store_column_sums(spec, tensors, sums, 0)


def _row(arguments: RowsArguments, number: Uint32, lane: Uint32) -> Row:
    matrix, index = arguments.inner_rows.divmod(number)
    outer, inner = arguments.inner_batches.divmod(matrix)
    cols = either(number < arguments.rows, Int32(arguments.cols), Int32(0))
    return Row((inner, outer), index, cols, lane)


def _run_row(
    spec: RowsSpec, tensors: Tensors, row: Row, sums: Sums, sweeps: Uint32, turn: Uint32
) -> None:
    """Works out a row's means, and writes its results."""
    means: dict[int, Float32] = {}
    held = RowValues(spec, tensors.sources, tensors.scalars, row, 0, means)

    def over_row(visit: Callable[[RowValues], None]) -> None:
        sums.along_row.fill(0.0)
        if spec.is_wide:
            _sweep(lambda sweep: visit(held.of_sweep(sweep)), sweeps)
        else:
            held.request_all()
            visit(held)

    def mean_of(node: int) -> Float32:
        def add(values: RowValues) -> None:
            sums.along_row[0] += values.total(node)

        over_row(add)
        return _of_all_lanes(spec, sums.of_warps, sums.along_row[0]) / Float32(row.cols)

    for operation, node, *_ in spec.program.nodes:
        if operation == "group_mean":
            means[node] = mean_of(node)
    over_row(lambda values: _write(spec, tensors, values, sums, turn))
    for index, (_, kind) in enumerate(spec.program.results):
        if kind == "row_sum":
            total = _of_all_lanes(spec, sums.of_warps, sums.along_row[index])
            address = tensors.targets[index].at(row.batch, row.index, Uint32(0), 4)
            ptx.store_if((row.lane == 0) & (row.cols > 0), address, total)


@cute.jit
def _sweep(visit: Constexpr[Callable[[Uint32], None]], sweeps: Uint32) -> None:
    for sweep in cutlass.range(sweeps, unroll=1):
        visit(sweep)


def _write(spec: RowsSpec, tensors: Tensors, values: RowValues, sums: Sums, turn: Uint32) -> None:
    """Stores one sweep of each matrix, and adds it to each sum."""
    if spec.is_wide:  # registers hold one sweep's column sums, and the others wait in memory
        _load_column_sums(spec, tensors, sums, values.sweep, turn)
    dtypes = iter(spec.out_dtypes)
    for index, (node, kind) in enumerate(spec.program.results):
        if kind == FULL:
            dtype, target = next(dtypes), tensors.targets[index]
            for chunk in values.chunks:
                address = values.address(target, chunk, dtype)
                store(values.is_inside(chunk), address, values.of_chunk(node, chunk), dtype)
        elif kind == "row_sum":
            sums.along_row[index] += values.total(node)
        else:
            for chunk in values.chunks:
                for item, x in enumerate(values.of_chunk(node, chunk), chunk.number * spec.vector):
                    sums.down_columns[item, index] += either(values.is_inside(chunk), x, 0)
    if spec.is_wide:
        _store_column_sums(spec, tensors, sums, values.sweep)


def _column_sum_chunks(
    spec: RowsSpec, tensors: Tensors, sums: Sums, sweep: Uint32 | int
) -> list[tuple[list[tuple[int, int]], Any, Int64]]:
    """Each vector of each column sum: its registers, whether it is inside, and its address."""
    places = RowValues(spec, (), (), sums.partial_row, sweep, {})
    return [
        (
            [(chunk.number * spec.vector + item, index) for item in range(spec.vector)],
            places.is_inside(chunk),
            places.address(tensors.targets[index], chunk, "float32"),
        )
        for index, (_, kind) in enumerate(spec.program.results)
        for chunk in places.chunks
        if kind == "column_sum"
    ]


def _load_column_sums(
    spec: RowsSpec, tensors: Tensors, sums: Sums, sweep: Uint32 | int, turn: Uint32
) -> None:
    for registers, is_inside, address in _column_sum_chunks(spec, tensors, sums, sweep):
        words = load(Int32(is_inside & (turn > 0)), address, 4 * spec.vector)
        for register, word in zip(registers, words, strict=True):
            sums.down_columns[register] = word.bitcast(Float32)


def _store_column_sums(spec: RowsSpec, tensors: Tensors, sums: Sums, sweep: Uint32 | int) -> None:
    for registers, is_inside, address in _column_sum_chunks(spec, tensors, sums, sweep):
        store(is_inside, address, [sums.down_columns[x] for x in registers], "float32")


def _of_all_lanes(spec: RowsSpec, of_warps: cute.Tensor, value: Float32) -> Float32:
    """The sum over the threads that share a row. Each adds in the same order."""
    value = across_lanes(operator.add, value, [x for x in (1, 2, 4, 8, 16) if x < spec.lanes])
    warps, warp = spec.lanes // WARP, Uint32(cute.arch.thread_idx()[0]) // WARP
    if warps <= 1:
        return value
    cute.arch.sync_threads()  # the last sum has been read
    of_warps[Int32(warp)] = value
    cute.arch.sync_threads()
    first, *others = (of_warps[Int32(warp // warps * warps + index)] for index in range(warps))
    return sum(others, first)


@cute.jit
def launch(spec: Constexpr[RowsSpec], arguments: RowsArguments, *of_call: Any) -> None:
    """`of_call` is the addresses of the sources and of the targets, the scalars, and the stream."""
    rows.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    rows(spec, arguments, _bind(arguments, of_call[:-1])).launch(
        grid=(arguments.ctas, 1, 1), block=(spec.threads, 1, 1), use_pdl=True, stream=of_call[-1]
    )


def _bind(arguments: RowsArguments, numbers: Sequence[Any]) -> Tensors:
    """Pairs each address with its layout."""
    rest = iter(numbers)
    sources, targets = (
        [Strided(next(rest), layout) for layout in layouts]
        for layouts in (arguments.sources, arguments.targets)
    )
    return Tensors(sources, targets, list(rest))


def signature(spec: RowsSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    sources, targets = ((typed(Layout),) * len(x) for x in (spec.sources, spec.program.results))
    arguments = RowsArguments(sources, targets, *[typed(Divisor)] * 2, *[typed(int)] * 3)
    addresses = [Int64(0)] * (len(sources) + len(targets))
    return spec, arguments, *addresses, *[Float32(0)] * spec.program.scalars
