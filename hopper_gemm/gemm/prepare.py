"""`prepare`: from a request to a call that runs it, or to the reason why none can."""

import enum
import functools
import itertools
from collections.abc import Callable

import torch

from hopper_gemm.epilogues.recipe import Recipe, combine, join
from hopper_gemm.gemm import groups, planning, unpacking
from hopper_gemm.gemm.copies import add_copy, add_quantize
from hopper_gemm.gemm.float8 import quantize_operands
from hopper_gemm.gemm.overlaps import Overlaps
from hopper_gemm.gemm.request import Request
from hopper_gemm.gemm.results import Result, check
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.groups import ROWS
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.staging import can_gather, reads_sections
from hopper_gemm.plan.packed import planner as packed_planner
from hopper_gemm.plan.program import DISCARD, FULL, SCALES
from hopper_gemm.runtime.call import CallBuilder
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor


class Declined(enum.Enum):
    """Why the kernel cannot run a request as it stands. `engine.run` has a way round each."""

    EMPTY = "there is nothing to multiply"
    OUT = "out must be resized, overlaps an input, or has batch axes that are too scattered"
    INPUTS = "an epilogue's input has batch axes that are too scattered"
    QUANTIZE = "no cluster finishes a whole block of the result, to quantise it"
    SECTIONS = "its matrices are not 16-bit, do not lie alike, or end inside a tile"
    GATHER = "its gathered operand is fp32, or has lines that do not start and end on 16 bytes"
    PACKED = "it is faster to dequantise its weight once, or the kernel cannot decode it"


# Runs any request like the one that it was prepared for, given the addresses of its tensors.
Prepared = Callable[[Stream, list[int], Request], "list[Tensor] | Declined"]


def prepare(request: Request, card: Card, settings: Settings) -> Prepared | Declined:
    """Checks, plans and compiles. Only the tensors' layouts are read, and nothing is launched."""
    results = check(request)
    if request.is_empty():
        return Declined.EMPTY
    if request.out is not None and request.out.shape != results[0].shape:
        return Declined.OUT
    if request.sections is not None and request.options.float8:
        return Declined.SECTIONS

    builder = CallBuilder(len(request.scalars))
    stand_in = request.map(builder.given).without_check().upright()
    stand_in = quantize_operands(
        stand_in, functools.partial(add_quantize, builder, builder.scratch)
    )
    problem = planning.problem_of(stand_in, settings)
    if problem.packed and not packed_planner.decodes(problem, request.options.config):
        return Declined.PACKED
    if not outputs.can_address(problem):
        return Declined.INPUTS if request.out is None else Declined.OUT
    if request.sections is not None and not reads_sections(problem):
        return Declined.SECTIONS
    if problem.grouping and problem.grouping.gathered and not can_gather(problem):
        return Declined.GATHER
    plan = planning.fused_plan(problem, request.options.config, card, settings)
    if plan is None:
        return Declined.QUANTIZE
    _add_gemm(builder, plan, stand_in, results)
    prepared: Prepared = builder.build().run
    if request.out is not None or request.outs:
        prepared = _into_given(prepared, request)
    if any(x.kind not in (FULL, SCALES) for x in results) and not request.options.keeps_partials:
        prepared = _combining(prepared, request.options.recipe, results)
    return prepared


def _add_gemm(builder: CallBuilder, plan: Plan, request: Request, results: list[Result]) -> None:
    """Adds the GEMM's launch, after any that repack its operands or its scales."""
    codes, factors = unpacking.tensors_of(request)
    request = unpacking.as_if_dense(request)
    a, b = [request.a.data], codes or list(planning.weight_parts(request))
    scales = [tensor for tensor, _ in planning.block_scales(request)]
    if plan.config.swap_ab:
        a, b = b, a
        scales.reverse()
    operands = add_operand_copies(builder, plan, [*a, *b, *planning.further_operands(request)])
    matrices, partials = _outputs(builder, plan, request, results)
    table, indices = [], [x.index for x in (request.a, request.b) if x.index is not None]
    if request.offs is not None and plan.spec.scans_offsets:
        table = [request.offs]
    elif request.offs is not None:
        given = [request.out, *request.outs]
        allocated = [x for x in (*matrices, *partials) if not any(x is y for y in given)]
        table = [groups.add_table(builder, plan, request.offs, allocated)]
    packed_scales = None
    if packing := plan.packing:
        packed_scales = builder.scratch(packing.bytes)
        fixed = [tuple(packing.sources), packing.ctas, packing.groups]
        builder.launch(packing.spec, fixed, [packed_scales, *scales, *table])
    workspace, counters = add_workspace(builder, plan)
    addresses = Addresses(
        a=operands[: len(a)],
        b=operands[len(a) : len(a) + len(b)],
        further=operands[len(a) + len(b) :],
        out=planning.matrix_parts(request.options.recipe, matrices),
        inputs=planning.epilogue_of(request)[1],
        reductions=partials,
        scales=packed_scales,
        workspace=workspace,
        counters=counters,
        groups=[*table, *indices],
        factors=factors,
    )
    builder.launch(plan.spec, [plan.arguments()], addresses.flatten(), takes_scalars=True)


def add_operand_copies(builder: CallBuilder, plan: Plan, operands: list[Tensor]) -> list[Tensor]:
    """Adds the launches that repack operands. Returns what the GEMM reads in the place of each."""
    operands = list(operands)
    for index, copy in enumerate(plan.operands.copies):
        if copy is not None:
            source, operands[index] = operands[index], builder.scratch(copy.bytes)
            add_copy(builder, copy, source, operands[index])
    return operands


def add_workspace(builder: CallBuilder, plan: Plan) -> tuple[Tensor | None, Tensor | None]:
    """Stream-K's workspace and its counters, if the plan has any."""
    if not plan.workspace_bytes:
        return None, None
    return builder.scratch(plan.workspace_bytes, zeroed=plan.spec.atomic), builder.counters()


def _outputs(
    builder: CallBuilder, plan: Plan, request: Request, results: list[Result]
) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices that the kernel writes, and its partial results. Those not given are added."""
    meta = request.a.data
    result, *others = (x.new(meta) for x in results if x.kind == FULL)
    if request.options.delivery == DISCARD:
        result = meta.new_empty(0, dtype=torch.float32)
    partials = []
    for _, kind in plan.problem.program.reductions:
        shape, _ = outputs.partial(plan.problem, plan.spec, kind)
        if kind == SCALES:
            partials.append(results[-1].new(meta))
        elif plan.spec.group_axis == ROWS:
            partials.append(meta.new_empty(shape[::-1], dtype=torch.float32).T)
        else:
            partials.append(meta.new_empty(shape, dtype=torch.float32))
    out = builder.result(result) if request.out is None else request.out
    further = [*request.outs, *map(builder.result, [*others, *partials][len(request.outs) :])]
    return [out, *further[: len(others)]], further[len(others) :]


def _into_given(call: Prepared, like: Request) -> Prepared:
    """Adds the outputs that a request brings to those that the call allocates."""
    overlaps = None if like.out is None or like.outs else Overlaps(like)

    def run(stream: Stream, addresses: list[int], request: Request) -> list[Tensor] | Declined:
        if overlaps is not None and overlaps.any(addresses):
            return Declined.OUT
        allocated = call(stream, addresses, request)
        assert isinstance(allocated, list)
        if request.out is None:
            return [allocated[0], *request.outs, *allocated[1:]]
        torch.autograd.graph.increment_version(request.out)
        return [request.out, *request.outs, *allocated]

    return run


def _combining(call: Prepared, recipe: Recipe, results: list[Result]) -> Prepared:
    """Adds up the partial results, which follow the matrices, and restores the recipe's order."""
    matrix_count = sum(result.kind == FULL for result in results)

    def run(stream: Stream, addresses: list[int], request: Request) -> list[Tensor] | Declined:
        written = call(stream, addresses, request)
        if isinstance(written, Declined):
            return written
        matrices, partials = iter(written[:matrix_count]), iter(written[matrix_count:])
        combined = []
        for (kind, shape, _), slot in zip(results, recipe.outputs, strict=True):
            if kind in (FULL, SCALES):
                combined.append(next(matrices if kind == FULL else partials))
                continue
            parts = list(itertools.islice(partials, 2 if slot.is_wide else 1))
            # A gate's two halves lie along the same rows, but have columns of their own.
            lines = torch.cat(parts) if slot.is_wide and kind.startswith("row") else join(parts)
            combined.append(combine(kind, lines).view(shape))
        return combined

    return run
