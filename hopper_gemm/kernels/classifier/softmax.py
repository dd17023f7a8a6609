"""Softmax and cross-entropy on rows of logits.

A row stays in its cluster's registers between its summary and its gradient, so it is read once. It
is cut into aligned vectors of 16 bytes. Its first and last may be partly outside it, and one holds
the target. Those three are *peeled* off, and some lanes take an element of them each. The rest, the
*body*, then needs no masks.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import memory, ptx
from hopper_gemm.device.arguments import typed
from hopper_gemm.device.elementwise import divide, either, exp, larger, smaller
from hopper_gemm.device.memory import read, write
from hopper_gemm.device.words import PACKED_KINDS, floats_in, words_of
from hopper_gemm.kernels.classifier.summary import RowReduction, Summary, Total, loss_of
from hopper_gemm.plan.classifier.softmax import (
    MAX_WARPS,
    SMALLEST_SUM,
    THREAD_VECTORS,
    VECTOR_BYTES,
    RowPartition,
    SoftmaxSpec,
)
from hopper_gemm.plan.hardware import WARP
from hopper_gemm.plan.integers import log2

_LARGEST_EXPONENT = 80.0  # its exponential, and the reciprocal of that, are normal numbers


class Matrix(NamedTuple):
    """Rows of contiguous elements. A row starts equally far into a vector in each matrix."""

    address: Int64
    pitch: Int64


class Arguments(NamedTuple):
    """The softmax kernel's arguments. Each `Int64` that is no size is an address."""

    rows: Uint32
    vocab: Int32
    padded: Int32  # columns from `vocab` to here are not read, and are written as zeros
    logits: Matrix
    gradient: Matrix
    probabilities: Matrix
    targets: Int64
    weights: Int64  # of the classes
    # A pass that only summarises writes each row's summary. One that only differentiates reads
    # it, and its gradient in the same layout. One that does both takes a loss's gradient, or else
    # `default_upstream`, and writes the loss.
    results: Int64
    upstream: Int64
    default_upstream: Float32
    ignore_index: Int64
    partition: RowPartition


@dataclass(frozen=True)
class _Row:
    """One thread's part of a row."""

    spec: Constexpr[SoftmaxSpec]
    index: Int64
    thread: Int32  # among the row's
    threads: Int32
    lead: Int32  # elements of the first vector that lie before the row
    vocab: Int32
    target: Int32  # -1 if it is out of range
    is_ignored: Boolean

    def at(self, matrix: Matrix, col: Int32, further: int = 0) -> Int64:
        """The address of this row's column `col + further` in a matrix."""
        items = self.index * matrix.pitch + Int64(col) + further
        return matrix.address + items * self.spec.item_bytes

    def body(self, iteration: Int32) -> tuple[Int32, list[tuple[int, Boolean]]]:
        """This thread's first column; each vector's distance from it, and if it is the body's."""
        lane, items = self.thread & (WARP - 1), self.spec.vector_items
        first = (iteration * self.threads + self.thread - lane) * THREAD_VECTORS + lane + 1
        last, special = (self._vector_of(col) - first for col in (self.vocab - 1, self.target))
        steps = range(0, WARP * THREAD_VECTORS, WARP)
        return first * items - self.lead, [(x * items, (last > x) & (special != x)) for x in steps]

    def peeled(self) -> tuple[Int32, Boolean]:
        """This thread's column in the peeled vectors, and whether it has one."""
        which, items = self.thread // self.spec.vector_items, self.spec.vector_items
        last, special = self._vector_of(self.vocab - 1), self._vector_of(self.target)
        # `which` is 0 for the first vector, 1 for the last, and 2 for the target's.
        vector = last * (which == 1) + special * (which == 2)
        is_new = (which == 0) | ((vector > 0) & ((which == 1) | (vector < last)))
        col = vector * items + (self.thread & (items - 1)) - self.lead
        return col, is_new & (col >= 0) & (col < self.vocab)

    def _vector_of(self, col: Int32) -> Int32:
        return (col + self.lead) >> log2(self.spec.vector_items)


class _Terms(NamedTuple):
    """An output: `of_others * exp(logit - maximum)` or `of_target`, plus `of_total * weight`."""

    maximum: Float32
    of_others: Float32
    of_total: Float32
    of_target: Float32


@cute.kernel
def softmax(spec: Constexpr[SoftmaxSpec], arguments: Arguments) -> None:
    """Summarises one row, or writes its gradient, or does both."""
    partition = arguments.partition
    reduction = RowReduction.start(
        spec.is_clustered, spec.has_total, partition.ctas, partition.warps
    )
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    row = _find_row(spec, arguments)
    _prefetch(row, arguments)
    if cutlass.const_expr(spec.summarizes and spec.differentiates):
        upstream = _read_upstream(row, arguments)

    # The iteration that is kept comes last, so that the others can have its registers.
    summary = Summary.empty(spec.has_total)
    if cutlass.const_expr(spec.summarizes):
        for iteration in cutlass.range(1, Int32(partition.iterations), unroll=1):
            summary = _add_body(
                summary, row, iteration, _load(row, iteration, arguments), arguments
            )
    peeled, kept = _load_peeled(row, arguments), _load(row, Int32(0), arguments)
    if cutlass.const_expr(spec.summarizes):
        summary = _add_body(_add_peeled(summary, row, peeled, arguments), row, 0, kept, arguments)
        summary = reduction.reduce(summary, Uint32(row.thread) // WARP)
        summary = summary._replace(sum=larger(summary.sum, Float32(SMALLEST_SUM)))
        if row.thread == 0:
            if cutlass.const_expr(spec.differentiates):
                _write_loss(summary, row, arguments)
            else:
                _write_summary(summary, row, arguments)

    if cutlass.const_expr(spec.differentiates):
        if cutlass.const_expr(spec.summarizes):
            outputs = _loss_terms(spec, summary, upstream, arguments)
        else:
            outputs = [(arguments.gradient, _read_terms(row, arguments))]
        _store(row, Int32(0), kept, outputs, arguments)
        _store_peeled(row, peeled, outputs, arguments)
        for iteration in cutlass.range(1, Int32(partition.iterations), unroll=1):
            _store(row, iteration, _load(row, iteration, arguments), outputs, arguments)


def _find_row(spec: SoftmaxSpec, arguments: Arguments) -> _Row:
    """This thread's row, and its place there."""
    partition = arguments.partition
    cta, cta_threads = Uint32(cute.arch.block_idx()[0]), partition.warps * WARP
    index = Int64(cta // partition.ctas)
    thread = cta % partition.ctas * cta_threads + cute.arch.thread_idx()[0]
    start = arguments.logits.address + index * arguments.logits.pitch * spec.item_bytes
    lead = Int32(Uint32(start) % VECTOR_BYTES // spec.item_bytes)
    target = read(arguments.targets, index, Int64)
    own = Int32(either((target >= 0) & (target < arguments.vocab), target, Int64(-1)))
    threads, is_ignored = Int32(partition.ctas * cta_threads), target == arguments.ignore_index
    return _Row(spec, index, Int32(thread), threads, lead, arguments.vocab, own, is_ignored)


@cute.jit
def _prefetch(row: _Row, arguments: Arguments) -> None:
    """Each warp asks L2 for its part of a later row, so that DRAM never waits for a free SM."""
    items, later = row.spec.vector_items, row.index + Int64(arguments.partition.ahead)
    first = (row.thread * THREAD_VECTORS + 1) * items
    vectors = min((row.vocab - first) >> log2(items), WARP * THREAD_VECTORS)
    if (later < arguments.rows) & (vectors > 0) & (cute.arch.lane_idx() == 0):
        start, pitch = arguments.logits
        address = (start + (later * pitch + first) * row.spec.item_bytes) & -VECTOR_BYTES
        code = "cp.async.bulk.prefetch.L2.global [$0], $1;"
        ptx.emit(code, address, Int32(vectors * VECTOR_BYTES))


@cute.jit
def _load(row: _Row, iteration: Int32, arguments: Arguments) -> cute.Tensor:
    """This thread's vectors of one iteration, as words. Those outside the body are -inf."""
    spec, (first, vectors) = row.spec, row.body(iteration)
    dtype = memory.DTYPES[spec.dtype]
    values = cute.make_rmem_tensor((spec.vector_items, THREAD_VECTORS), dtype)
    values.fill(-math.inf)
    for index in cutlass.range_constexpr(THREAD_VECTORS):
        further, is_body = vectors[index]
        address = row.at(arguments.logits, first, further)
        source = memory.vector(dtype, address, spec.vector_items)
        if is_body:
            cute.autovec_copy(source, values[None, index])
    return cute.recast_tensor(values, Uint32)


def _load_peeled(row: _Row, arguments: Arguments) -> Float32:
    """This thread's peeled logit, or -inf."""
    (col, has_one), spec = row.peeled(), row.spec
    [word] = ptx.load_if(0, Int32(has_one), row.at(arguments.logits, col), spec.item_bytes)
    return either(has_one, floats_in(word, spec.dtype)[0], -math.inf)


def _logits(spec: SoftmaxSpec, words: Iterable[Uint32]) -> list[Float32]:
    return [logit for word in words for logit in floats_in(word, spec.dtype)]


def _vector(words: cute.Tensor, index: int) -> list[Uint32]:
    return [Uint32(words[word, index]) for word in range(words.shape[0])]


def _weight(row: _Row, col: Int32, further: int, is_inside: Boolean, arguments: Arguments) -> Any:
    """The weight of class `col + further`: 1 where there are none, and 0 outside the row."""
    if not row.spec.has_weights:
        return 1.0
    [word] = ptx.load_if(0, Int32(is_inside), arguments.weights + (Int64(col) + further) * 4, 4)
    return word.bitcast(Float32)


def _add_body(
    summary: Summary, row: _Row, iteration: Int32, words: cute.Tensor, arguments: Arguments
) -> Summary:
    """The summary, with one iteration's vectors added."""
    spec = row.spec
    packed = functools.partial(ptx.compute, "max", result=Uint32, kind=PACKED_KINDS[spec.dtype])
    largest = functools.reduce(packed, (Uint32(words[i]) for i in range(cute.size(words))))
    maximum, powers, target, total = summary.reaching(
        functools.reduce(larger, floats_in(largest, spec.dtype))
    )
    first, vectors = row.body(iteration)
    for vector, (further, is_body) in enumerate(vectors):
        logits = _logits(spec, _vector(words, vector))
        powers += sum(exp(logit - maximum) for logit in logits)
        if total is not None:
            places = range(further, further + len(logits))
            weights = [_weight(row, first, at, is_body, arguments) for at in places]
            total = total.plus(_total_of(logits, weights, maximum, is_body))
    return Summary(maximum, powers, target, total)


def _add_peeled(summary: Summary, row: _Row, logit: Float32, arguments: Arguments) -> Summary:
    """The summary, with this thread's peeled logit added."""
    (col, has_one), none = row.peeled(), Float32(-math.inf)
    other = either(col == row.target, none, logit)
    maximum, powers, _, total = summary.reaching(other)
    if total is not None:
        weight = _weight(row, col, 0, has_one, arguments)
        total = total.plus(_total_of([logit], [weight], maximum, has_one & (col != row.target)))
    target = either(col == row.target, logit, none)
    return Summary(maximum, powers + exp(other - maximum), target, total)


def _total_of(
    logits: list[Float32], weights: list[Any], maximum: Float32, counts: Boolean
) -> Total:
    """The total of these logits if `counts`, or else of none."""
    below = sum((logit - maximum) * weight for logit, weight in zip(logits, weights, strict=True))
    return Total(either(counts, below, 0), either(counts, sum(weights), 0))


def _write_summary(summary: Summary, row: _Row, arguments: Arguments) -> None:
    """Writes a row's summary. Its total has the target's logit too, and counts from the largest."""
    whole, below = summary.reaching(summary.target), Float32(0)
    if whole.total is not None:
        has_target = row.target >= 0
        weight = _weight(row, row.target, 0, has_target, arguments)
        below = whole.total.plus(
            _total_of([whole.target], [weight], whole.maximum, has_target)
        ).below
    address = arguments.results + row.index * 16
    fields = (summary.maximum, summary.sum, below, summary.target)
    ptx.emit(f"st.global.v4.f32 [$0], {ptx.vector(1, 4)};", address, *fields)


def _read_terms(row: _Row, arguments: Arguments) -> _Terms:
    """The gradient's terms, from an earlier summary and the gradient of that."""
    slopes = (read(arguments.upstream, row.index * 4 + field) for field in (1, 2, 3))
    return _Terms(read(arguments.results, row.index * 4), *slopes)


def _read_upstream(row: _Row, arguments: Arguments) -> Float32:
    """The gradient of this row's loss."""
    is_given = arguments.upstream != 0
    [given] = ptx.load_if(0, Int32(is_given), arguments.upstream + row.index * 4, 4)
    return _counted(row, either(is_given, given.bitcast(Float32), arguments.default_upstream))


def _counted(row: _Row, value: Float32) -> Float32:
    """`value`; but 0 for an ignored row, and NaN for a target out of range."""
    return either(row.is_ignored, 0, either(row.target < 0, math.nan, value))


def _write_loss(summary: Summary, row: _Row, arguments: Arguments) -> None:
    """Writes the row's loss."""
    odds = summary.maximum - summary.target + cute.math.log(summary.sum)  # against the target
    write(arguments.results, row.index, _counted(row, loss_of(odds)))


def _loss_terms(
    spec: SoftmaxSpec, summary: Summary, upstream: Float32, arguments: Arguments
) -> list[tuple[Matrix, _Terms]]:
    """Each output, and what it is made of."""
    (maximum, others, target, _), zero = summary, Float32(0)
    own = exp(smaller(target - maximum, Float32(_LARGEST_EXPONENT)))
    each = divide(Float32(1), others + own)
    gradient = _Terms(maximum, upstream * each, zero, -upstream * others * each)
    outputs = [(arguments.gradient, gradient)]
    if spec.writes_probabilities:
        outputs.append((arguments.probabilities, _Terms(maximum, each, zero, own * each)))
    return outputs


def _store(
    row: _Row, iteration: Int32, words: cute.Tensor, outputs: Any, arguments: Arguments
) -> None:
    """Writes one iteration's vectors of each output."""
    spec, (first, vectors) = row.spec, row.body(iteration)
    for vector, (further, is_body) in enumerate(vectors):
        # Unpacked afresh, or the compiler would keep the summary's floats, and spill.
        logits = _logits(spec, map(ptx.opaque, _vector(words, vector)))
        for matrix, terms in outputs:
            values = []
            for at, logit in enumerate(logits, further):
                values.append(terms.of_others * exp(logit - terms.maximum))
                if spec.has_total:
                    values[-1] += terms.of_total * _weight(row, first, at, is_body, arguments)
            address = row.at(matrix, first, further)
            ptx.store_vector_if(is_body, address, words_of(values, spec.dtype))


@cute.jit
def _store_peeled(row: _Row, logit: Float32, outputs: Any, arguments: Arguments) -> None:
    """Writes this thread's peeled element of each output, and zeros in the padding."""
    col, has_one = row.peeled()
    for index in cutlass.range_constexpr(len(outputs)):
        matrix, terms = outputs[index]
        value = terms.of_others * exp(logit - terms.maximum)
        value = either(col == row.target, terms.of_target, value)
        if cutlass.const_expr(row.spec.has_total):
            value += terms.of_total * _weight(row, col, 0, has_one, arguments)
        if has_one:
            write(row.at(matrix, col), 0, value, row.spec.dtype)
        for past in cutlass.range(row.vocab + row.thread, arguments.padded, row.threads, unroll=1):
            write(row.at(matrix, past), 0, Float32(0), row.spec.dtype)


@cute.jit
def launch(spec: Constexpr[SoftmaxSpec], arguments: Arguments, stream: CUstream) -> None:
    """Launches a cluster, or a CTA, for each row."""
    partition = arguments.partition
    softmax.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    softmax(spec, arguments).launch(
        grid=(arguments.rows * partition.ctas, 1, 1),
        block=(partition.warps * WARP, 1, 1),
        cluster=(partition.ctas, 1, 1) if cutlass.const_expr(spec.is_clustered) else None,
        max_number_threads=(MAX_WARPS * WARP, 1, 1),
        use_pdl=True,
        stream=stream,
    )


def signature(spec: SoftmaxSpec) -> tuple[Any, ...]:
    """`launch`'s arguments up to the stream, as stand-ins that give their types."""
    return spec, typed(Arguments)
