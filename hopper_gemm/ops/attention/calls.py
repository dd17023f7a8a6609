"""Attention's launches on a GPU, prepared once for each kind of request."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm import memo
from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.dequantizing import batch_of
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.ops.attention.request import Inputs, Request, new_gradients, new_like, new_results
from hopper_gemm.plan.attention import planner, spec
from hopper_gemm.plan.attention.mask import Window
from hopper_gemm.plan.attention.planner import Problem
from hopper_gemm.plan.attention.tensors import BackwardTensors, ForwardTensors
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.layout import MAX_SIZE, Layout
from hopper_gemm.runtime import streams
from hopper_gemm.runtime.call import Call, CallBuilder
from hopper_gemm.runtime.streams import Stream

Prepare = Callable[[Request, Card, Settings], Call | list[int]]

_LEAST_SCALE = 1e-30  # above it, a scale can join the exponential's own factor
_NO_LAYOUT = Layout(0, 0, 0, 0, (1, 1), (0, 0))


def forward(request: Request) -> tuple[Tensor, Tensor]:
    out, lse = streams.run_on(request.inputs.query.get_device(), _run, (_prepare_forward, request))
    return out, lse


def backward(request: Request) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = request.inputs
    of_query, *others, delta = streams.run_on(
        inputs.query.get_device(), _run, (_prepare_backward, request)
    )
    of_key, of_value = (
        _without_parts(*pair) for pair in zip(others, (inputs.key, inputs.value), strict=True)
    )
    return of_query, of_key, of_value, delta


def _without_parts(grad: Tensor, like: Tensor) -> Tensor:
    if grad.dtype is like.dtype:
        return grad
    total = torch.unflatten(grad, 1, (like.shape[1], -1)).sum(2)
    return new_like(like, like.shape[3]).copy_(total)


def _run(stream: Stream, subject: tuple[Prepare, Request]) -> list[Tensor]:
    prepare, request = subject
    tensors = [*request.inputs, *request.saved]
    call, addresses = memo.recall(prepare, request, stream, request.options, tensors)
    if isinstance(call, Call):
        return call.run(stream, addresses, request)
    given: list[Any] = tensors
    for index in call:
        given[index] = _readable_copy(given[index], request, index)
    inputs, saved = Inputs(*given[: len(request.inputs)]), given[len(request.inputs) :]
    return _run(stream, (prepare, Request(inputs, request.options, saved)))


def _unreadable(request: Request) -> list[int]:
    """The places of the tensors that the kernels cannot read where they lie."""
    inputs, found = request.inputs, []
    for index, tensor in enumerate([*inputs, *request.saved]):
        if tensor is None:
            continue
        if tensor is inputs.mask:
            is_readable = tensor.shape[3] == inputs.key.shape[2] and tensor.stride(3) == 1
        elif tensor.dim() == 4:
            is_readable = batch_of(tensor).is_row_major(tensor.element_size())
        else:
            is_readable = tensor.is_contiguous()
        if not is_readable:
            found.append(index)
    return found


def _readable_copy(tensor: Tensor, request: Request, index: int) -> Tensor:
    if index == Inputs._fields.index("mask"):
        return tensor.new_empty(*tensor.shape[:3], request.inputs.key.shape[2]).copy_(tensor)
    return (
        new_like(tensor, tensor.shape[3]) if tensor.dim() == 4 else tensor.new_empty(tensor.shape)
    ).copy_(tensor)


def problem_of(request: Request) -> Problem:
    (query, key, value, sinks, mask, bounds, ends, *_), options = request[:2]
    count, heads, queries, key_size = query.shape
    keys, kind = key.shape[2], spec.DENSE if bounds is None else spec.BOUNDED
    longest = queries, keys
    if ends is not None:
        kind, count = spec.PACKED, len(ends) + 1
        longest = (
            max(1, min(options.longest_queries, queries)),
            max(1, min(options.longest_keys, keys)),
        )
    mask_dtype = "" if mask is None else str(mask.dtype).removeprefix("torch.")
    return Problem(
        dtype=DTYPE_NAMES[query.dtype],
        sequences=kind,
        lengths=spec.Lengths(count, queries, keys, (keys - queries) * options.is_lower_right),
        longest=longest,
        heads=heads,
        key_heads=key.shape[1],
        key_size=key_size,
        value_size=value.shape[3],
        window=Window(options.left, options.right),
        scale=spec.Scale(float(options.scale), float(options.cap)),
        scores=spec.Scores(options.cap > 0, mask_dtype, is_signed=not options.scale > _LEAST_SCALE),
        has_sinks=sinks is not None,
    )


def _prepare_forward(request: Request, card: Card, settings: Settings) -> Call | list[int]:
    if unreadable := _unreadable(request):
        return unreadable
    builder, problem, limits = CallBuilder(), problem_of(request), settings.limits
    kernel, sizes = planner.forward(problem, card, limits.max_sms, not limits.batch_invariant)
    _check_tickets(sizes.schedule.order.tickets)
    inputs = Inputs(*_given(builder, request.inputs))
    out, lse = results = list(map(builder.result, new_results(inputs)))
    if kernel.is_split:
        parts = sizes.schedule.splits.value * len(out)
        out, lse = (builder.scratch(lse.new_empty(parts, *x.shape[1:])) for x in results)
    sequences = _add_sequences(builder, inputs, problem)
    tensors = ForwardTensors(*inputs[:5], sequences, builder.counters(), out, lse)
    _add_launch(builder, kernel, sizes, tensors)
    if kernel.is_split:
        _add_launch(
            builder,
            spec.CombineSpec(problem.dtype),
            sizes.schedule.splits.value,
            [out, lse, *results],
        )
    return builder.build()


def _prepare_backward(request: Request, card: Card, settings: Settings) -> Call | list[int]:
    if unreadable := _unreadable(request):
        return unreadable
    builder, problem, limits = CallBuilder(), problem_of(request), settings.limits
    kernel, sizes = planner.backward(problem, card, limits.max_sms, not limits.batch_invariant)
    tiles, count = kernel.query_tiles, sizes.slots.tiles
    _check_tickets(max(count, sizes.schedule.order.tickets))
    inputs = Inputs(*_given(builder, request.inputs))
    out, lse, grad, lse_grad = _given(builder, request.saved)
    likes = list(new_gradients(inputs))
    if kernel.has_parts:
        heads = sizes.schedule.heads.value
        likes[1:3] = (lse.new_empty(len(x), heads, *x.shape[2:]) for x in likes[1:3])
    of_query, of_key, of_value, delta = map(builder.result, likes)
    marks, statistics, sums = (
        builder.scratch(count * x)
        for x in (tiles.marks_bytes, tiles.statistics_bytes, tiles.sums_bytes)
    )
    sequences = _add_sequences(builder, inputs, problem)
    of_slots = spec.QueryTileSizes(sizes.lengths, sizes.slots, sizes.scale)

    first = spec.StatisticsSpec(tiles, kernel.scores.are_scaled, lse_grad is not None)
    _add_launch(
        builder, first, of_slots, [out, lse, grad, lse_grad, sequences, marks, statistics, delta]
    )
    tensors = BackwardTensors(
        *inputs[:3],
        grad,
        inputs.mask,
        sequences,
        builder.counters(),
        marks,
        statistics,
        sums,
        of_key,
        of_value,
    )
    _add_launch(builder, kernel, sizes, tensors)
    _add_launch(builder, spec.QueryGradSpec(tiles), of_slots, [sequences, marks, sums, of_query])
    return builder.build()


def _given(builder: CallBuilder, tensors: Any) -> list[Any]:
    return [None if x is None else builder.given(x) for x in tensors]


def _add_sequences(builder: CallBuilder, inputs: Inputs, problem: Problem) -> Tensor | None:
    """What the kernels read the sequences from: any bounds; or a table, and the launch for it."""
    if problem.sequences != spec.PACKED:
        return inputs.bounds
    table = builder.scratch(problem.lengths.sequences * spec.RECORD_BYTES)
    tensors = [inputs.query_ends, inputs.key_ends, inputs.used_keys, table]
    _add_launch(
        builder, spec.SequenceTableSpec(inputs.used_keys is not None), problem.lengths, tensors
    )
    return table


def _add_launch(builder: CallBuilder, kernel: Any, sizes: Any, tensors: Any) -> None:
    builder.launch(kernel, [sizes, list(map(_layout_of, tensors))], tensors)


def _layout_of(tensor: Tensor | None) -> Layout:
    """Matrices for each head and batch entry. Those of a log-sum-exp have one column."""
    if tensor is None or tensor.dim() < 3:
        return _NO_LAYOUT
    matrix = batch_of(tensor if tensor.dim() == 4 else tensor.unsqueeze(3))
    if matrix.layout.rows > 1:
        return matrix.layout
    return matrix.layout._replace(row_stride=0)


def _check_tickets(count: int) -> None:
    if count > MAX_SIZE:
        raise ValueError(f"query and key have more than {MAX_SIZE:,} tiles. Pass them in parts.")
