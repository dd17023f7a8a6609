"""The GEMM on matrices in sections, as an operator with no gradient of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Operand, Options, Request, Sections
from hopper_gemm.gemm.results import check
from hopper_gemm.ops.pytorch.dispatch import custom_op, is_plain


def product(
    lefts: list[Tensor],
    rights: list[Tensor],
    pieces: Sequence[Epilogue] = (),
    out_dtype: torch.dtype | None = None,
    float8: str = "",
    side_by_side: bool = False,
    into: Tensor | None = None,
) -> list[Tensor]:
    """The pieces applied to the sum of each `left @ right`, and then their further outputs.

    Where `rights` are more than `lefts`, the first few are one matrix, side by side; for a gated
    piece, the gate and its partner. With `side_by_side` the output matrices come as one too, which
    may then take the memory of `into`. FP8 takes one product only.
    """
    key, inputs, scalars = flatten(Chain(tuple(pieces)))
    arguments = lefts, rights, inputs, key, scalars, out_dtype, float8
    if is_plain(*lefts, *rights, *inputs):
        return _run(_request(*arguments), side_by_side, into)
    results: list[Tensor] = _operator(*arguments, side_by_side)
    return results


def _request(
    lefts: list[Tensor],
    rights: list[Tensor],
    inputs: list[Tensor],
    key: str,
    scalars: list[float],
    out_dtype: torch.dtype | None,
    float8: str,
) -> Request:
    recipe, of_first = recipe_of(key), 1 + len(rights) - len(lefts)
    first, *stack = rights[:of_first]
    b = Operand(first, partner=Operand(stack.pop()) if stack and recipe.is_gated else None)
    terms = list(zip(lefts[1:], rights[of_first:], strict=True))
    options = Options(recipe, out_dtype, float8=float8)
    sections = Sections(stack, terms) if stack or terms else None
    return Request(Operand(lefts[0]), b, options, None, inputs, scalars, (), sections)


def _run(request: Request, side_by_side: bool, into: Tensor | None = None) -> list[Tensor]:
    if not side_by_side:
        return engine.run(request)
    count = len(request.options.recipe.program.matrices)
    whole = _new_whole(request) if into is None else into
    request.out, *request.outs = whole.tensor_split(count, 1)
    return [whole, *engine.run(request)[count:]]


def _new_whole(request: Request) -> Tensor:
    a, count = request.a.data, len(request.options.recipe.program.matrices)
    return a.new_empty(a.shape[0], count * request.b.data.shape[1])


@custom_op("projection")
def _operator(
    lefts: list[Tensor],
    rights: list[Tensor],
    inputs: list[Tensor],
    key: str,
    scalars: list[float],
    out_dtype: torch.dtype | None,
    float8: str,
    side_by_side: bool,
) -> list[Tensor]:
    return _run(_request(lefts, rights, inputs, key, scalars, out_dtype, float8), side_by_side)


@_operator.register_fake
def _fake(*arguments: Any) -> list[Tensor]:
    *of_request, side_by_side = arguments
    request = _request(*of_request)
    results = [result.new(request.a.data) for result in check(request)]
    if side_by_side:
        results[: len(request.options.recipe.program.matrices)] = [_new_whole(request)]
    return results
