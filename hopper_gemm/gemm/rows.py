"""An epilogue on a tensor that is already in memory, by the row kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.recipe import Recipe
from hopper_gemm.gemm import memo
from hopper_gemm.gemm.checks import DTYPE_NAMES, check_broadcast, check_values
from hopper_gemm.gemm.planning import view_of
from hopper_gemm.gemm.results import Result
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.layout import MAX_SIZE, View
from hopper_gemm.plan.program import FULL
from hopper_gemm.plan.rows.plan import plan_rows
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.call import Call, CallBuilder
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor

_SCATTERED = "the leading axes are too scattered"


class RowsRequest(NamedTuple):
    """`recipe(x, inputs, scalars)`, whose only reductions are sums."""

    x: Tensor
    recipe: Recipe
    inputs: Sequence[Tensor]  # they broadcast to `x`
    scalars: Sequence[float]
    out_dtype: torch.dtype
    out: Tensor | None = None  # for the result

    def given(self) -> list[Tensor | None]:
        """Where to write each output. None is allocated."""
        return [self.out, *[None] * (len(self.recipe.outputs) - 1)]


def check(request: RowsRequest) -> list[Result]:
    """Raises unless the request is sound. Returns its result, then the epilogue's other outputs."""
    x, shape = request.x, tuple(request.x.shape)
    check_values("the input", x)
    for slot, tensor in zip(request.recipe.inputs, request.inputs, strict=True):
        check_values(slot.name, tensor, x.device)
        check_broadcast(slot.name, tensor, shape)
    shapes = {FULL: shape, "row_sum": shape[:-1], "column_sum": shape[-1:]}
    return [
        Result(kind, shapes[kind], request.out_dtype if kind == FULL else torch.float32)
        for kind, *_ in request.recipe.outputs
    ]


def run(request: RowsRequest) -> list[Tensor]:
    """The result, then the epilogue's further outputs."""
    x = request.x
    if (x.is_cuda or rehearsal.covers(x)) and x.numel():
        return streams.run_on(x.get_device(), _run_on_gpu, request)
    results = check(request)
    values = request.recipe.reference(x.float(), request.inputs, request.scalars)
    return [
        (result.new(x) if out is None else out).copy_(value)
        for result, out, value in zip(results, request.given(), values, strict=True)
    ]


def _run_on_gpu(stream: Stream, request: RowsRequest) -> list[Tensor]:
    x, recipe, inputs, _, out_dtype, out = request
    options, tensors = (recipe, out_dtype), (x, *inputs, out)
    call, addresses = memo.recall(_prepare, request, stream, options, tensors)
    if not isinstance(call, Call):
        dense = [each.expand(x.shape).contiguous() for each in (x, *inputs)]
        return run(request._replace(x=dense[0], inputs=dense[1:]))
    allocated = iter(call.run(stream, addresses, request))
    results = [next(allocated) if given is None else given for given in request.given()]
    return [
        result.sum(0) if slot.name == "column_sum" else result
        for slot, result in zip(recipe.outputs, results, strict=True)
    ]


def _prepare(request: RowsRequest, card: Card, settings: Settings) -> Call | str:
    if max(request.x.shape[-1], request.x.shape[:-1].numel()) > MAX_SIZE:
        raise ValueError(
            f"the input is {tuple(request.x.shape)}, and the limit is {MAX_SIZE:,} rows of as many "
            "elements. Pass it in parts."
        )
    builder, results = CallBuilder(len(request.scalars)), check(request)
    sources = [builder.given(x) for x in (request.x, *request.inputs)]
    given = [None if out is None else builder.given(out) for out in request.given()]
    likes = [
        x.new(sources[0]) if out is None else out for x, out in zip(results, given, strict=True)
    ]
    targets = [
        None if kind == "column_sum" else _described(x if kind == FULL else x.unsqueeze(-1))
        for (kind, *_), x in zip(results, likes, strict=True)
    ]
    plan = plan_rows(request.recipe.program, list(map(_described, sources)), targets, card)
    if plan is None:
        return _SCATTERED
    written = [
        builder.result(like if target else like.new_empty(plan.partials_shape))
        if out is None
        else out
        for like, target, out in zip(likes, targets, given, strict=True)
    ]
    builder.launch(plan.spec, [plan.arguments], [*sources, *written], takes_scalars=True)
    return builder.build()


def _described(tensor: Tensor) -> tuple[View, str]:
    return view_of(tensor), DTYPE_NAMES[tensor.dtype]
