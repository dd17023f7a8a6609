"""Requests with groups: their shapes and checks, and their table's launch."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.gemm import groups
from hopper_gemm.plan.gemm.groups import DEPTH, ROWS, Grouping
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.runtime.call import CallBuilder

Tensor = torch.Tensor

_FILLED_BY_A_CTA = 1 << 18  # bytes, if no group covers any of the results


def grouping_of(request: Request) -> Grouping | None:
    if request.offs is None:
        return None
    gathered = "a" if request.a.index is not None else "b" if request.b.index is not None else ""
    return Grouping(ROWS if request.b.data.dim() == 3 else DEPTH, gathered)


def operand_shapes(request: Request) -> list[tuple[int, ...]]:
    """The shapes of `a` and `b`, once any index has picked their lines."""
    shapes = []
    for operand, axis in zip((request.a, request.b), _indexed_axes(request), strict=True):
        shape = list(operand.data.shape)
        if operand.index is not None:
            shape[axis] = operand.index.shape[0]
        shapes.append(tuple(shape))
    return shapes


def gathered(request: Request) -> Request:
    """The same request, on a copy of the lines that its index picks."""

    def copied(operand: Operand, axis: int) -> Operand:
        if operand.index is None:
            return operand
        lines = operand.data.movedim(axis, 0)
        if lines.dtype in FLOAT8_NAMES:  # which PyTorch cannot index on every device
            return Operand(
                lines.view(torch.uint8)[operand.index].view(lines.dtype).movedim(0, axis)
            )
        return Operand(lines[operand.index].movedim(0, axis))

    a, b = map(copied, (request.a, request.b), _indexed_axes(request))
    return replace(request, a=a, b=b)


def product_shape(request: Request) -> tuple[int, ...]:
    """The shape of the product of a request with groups."""
    assert request.offs is not None
    (a, b), count = operand_shapes(request), request.offs.shape[0]
    assert a[-1] == b[-2] and b[:-2] in ((), (count,)), "the op has checked these"
    if len(b) == 2:
        if request.options.recipe.quantization:
            raise NotImplementedError(
                "Quantize needs one matrix, and groups along K give many. Call quantize on each."
            )
        return count, a[0], b[1]
    if any(kind.startswith("column") for _, kind in request.options.recipe.program.reductions):
        raise NotImplementedError(
            "epilogue reduces columns, which would mix groups of rows. Use Keep, and reduce that."
        )
    return a[0], b[2]


def add_table(builder: CallBuilder, plan: Plan, offs: Tensor, results: Sequence[Tensor]) -> Tensor:
    """Adds the launch that makes the table, and fills what the GEMM leaves of dense `results`."""
    sizes, spec = plan.groups, plan.table_spec
    entries = groups.most_entries(spec.axis, sizes.groups, sizes.lines, sizes.unit.value)
    table = builder.scratch(groups.table_bytes(entries))
    rows = sizes.lines if spec.axis == ROWS else 1
    padding = [None] * (spec.results - len(results))
    shapes = [(rows, x.nbytes // rows) for x in results] + [(0, 0)] * len(padding)
    fillers = min(ceil_div(sum(x.nbytes for x in results), _FILLED_BY_A_CTA), 4 * plan.card.sms)
    ctas = max(ceil_div(sizes.groups, groups.TABLE_WARPS), fillers)
    fixed = [sizes, offs.stride(0), tuple(shapes), ctas]
    builder.launch(spec, fixed, [offs, table, *results, *padding])
    return table


def _indexed_axes(request: Request) -> tuple[int, int]:
    """The axes of `a` and of `b` along which an index picks."""
    return (0 if request.b.data.dim() == 3 else 1), 0
