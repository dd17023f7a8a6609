"""`prepare`: from a request to a call that runs it, or to the reason why none can."""

import enum
import functools
import itertools
from collections.abc import Sequence

import torch

from hopper_gemm.epilogues.recipe import combine, join
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.copies import add_copy, add_quantize
from hopper_gemm.gemm.float8 import quantize_operands
from hopper_gemm.gemm.request import Request
from hopper_gemm.gemm.results import Result, check
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.program import DISCARD, FULL, SCALES
from hopper_gemm.runtime.call import Call, CallBuilder, extent
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor


class Declined(enum.Enum):
    """Why the kernel cannot run a request as it stands. `engine.run` has a way round each."""

    EMPTY = "there is nothing to multiply"
    OUT = "out must be resized, overlaps an input, or has batch axes that are too scattered"
    INPUTS = "an epilogue's input has batch axes that are too scattered"
    QUANTIZE = "no cluster finishes a whole block of the result, to quantise it"


class PreparedProduct:
    """Runs any request like the one that it was prepared for."""

    def __init__(self, call: Call, request: Request, results: list[Result]) -> None:
        self._call, self._results = call, results
        self._overlaps = _Overlaps(request) if request.out is not None else None
        self._slots = request.options.recipe.outputs
        has_reductions = any(result.kind not in (FULL, SCALES) for result in results)
        self._combines = has_reductions and not request.options.keeps_partials

    def __call__(
        self, stream: Stream, request: Request, addresses: list[int]
    ) -> list[Tensor] | Declined:
        """`addresses` are those of `request.tensors()`."""
        out = request.out
        if self._overlaps is not None and self._overlaps.any(addresses):
            return Declined.OUT
        written = self._call.run(stream, addresses, request.scalars)
        if out is not None:
            torch.autograd.graph.increment_version(out)
            written = [out, *request.outs, *written]
        elif request.outs:
            written[1:1] = request.outs
        return self._combined(written) if self._combines else written

    def _combined(self, written: list[Tensor]) -> list[Tensor]:
        """Every output, in the recipe's order, from the matrices and then the partial results."""
        count = sum(result.kind == FULL for result in self._results)
        matrices, partials = iter(written[:count]), iter(written[count:])
        combined = []
        for (kind, shape, _), slot in zip(self._results, self._slots, strict=True):
            if kind in (FULL, SCALES):
                combined.append(next(matrices if kind == FULL else partials))
                continue
            parts = list(itertools.islice(partials, 2 if slot.is_wide else 1))
            # A gate's two halves lie along the same rows, but have columns of their own.
            lines = torch.cat(parts) if slot.is_wide and kind.startswith("row") else join(parts)
            combined.append(combine(kind, lines).view(shape))
        return combined


def prepare(request: Request, card: Card, settings: Settings) -> PreparedProduct | Declined:
    """Checks, plans and compiles. Only the tensors' layouts are read, and nothing is launched."""
    results = check(request)
    if request.is_empty():
        return Declined.EMPTY
    if request.out is not None and request.out.shape != results[0].shape:
        return Declined.OUT

    builder = CallBuilder(len(request.scalars))
    stand_in = request.map(builder.given).with_options().upright()
    stand_in = quantize_operands(
        stand_in, functools.partial(add_quantize, builder, builder.scratch)
    )
    problem = planning.problem_of(stand_in, settings)
    if not outputs.can_address(problem):
        return Declined.INPUTS if request.out is None else Declined.OUT
    plan = planning.fused_plan(problem, request.options.config, card, settings)
    if plan is None:
        return Declined.QUANTIZE
    _add_gemm(builder, plan, stand_in, results)
    return PreparedProduct(builder.build(), request, results)


def _add_gemm(builder: CallBuilder, plan: Plan, request: Request, results: list[Result]) -> None:
    """Adds the GEMM's launch, after any that repack its operands or its scales."""
    operands = [request.a.data, *planning.weight_parts(request)]
    scales = [tensor for tensor, _ in planning.block_scales(request)]
    if plan.config.swap_ab:
        operands.reverse()
        scales.reverse()
    for index, copy in enumerate(plan.operands.copies):
        if copy is not None:
            source, operands[index] = operands[index], builder.scratch(copy.bytes)
            add_copy(builder, copy, source, operands[index])
    packed_scales = workspace = counters = None
    if packing := plan.packing:
        packed_scales = builder.scratch(packing.bytes)
        builder.launch(
            packing.spec, [tuple(packing.sources), packing.ctas], [packed_scales, *scales]
        )
    if plan.workspace_bytes:
        workspace = builder.scratch(plan.workspace_bytes, zeroed=plan.spec.atomic)
        counters = builder.counters()
    matrices, partials = _outputs(builder, plan, request, results)
    addresses = Addresses(
        a=operands[0],
        b=operands[1:],
        out=planning.matrix_parts(request.options.recipe, matrices),
        inputs=planning.epilogue_of(request)[1],
        reductions=partials,
        scales=packed_scales,
        workspace=workspace,
        counters=counters,
    )
    builder.launch(plan.spec, [plan.arguments()], addresses.flatten(), takes_scalars=True)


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
        partials.append(
            results[-1].new(meta) if kind == SCALES else meta.new_empty(shape, dtype=torch.float32)
        )
    out = builder.result(result) if request.out is None else request.out
    further = [*request.outs, *map(builder.result, [*others, *partials][len(request.outs) :])]
    return [out, *further[: len(others)]], further[len(others) :]


class _Overlaps:
    """Tells from a call's addresses whether writing `out` could spoil what is still to be read."""

    def __init__(self, request: Request) -> None:
        assert request.out is not None
        tensors = [x for x in request.tensors() if x is not None]
        first_input = len(tensors) - len(request.outs) - len(request.inputs)
        out, self._out = request.out, first_input - 1
        # For each other tensor, the values of `out`'s address less its own at which the two meet.
        self._hazards: list[tuple[int, range, bool]] = []
        for index, x in enumerate(tensors):
            if index != self._out and not request.outs:  # an op vouches for its own buffers
                # An epilogue's input may be `out` itself: a warp reads an element, then writes it.
                may_coincide = index >= first_input and _layout(x) == _layout(out)
                self._hazards.append((index, range(1 - _reach(out), _reach(x)), may_coincide))

    def any(self, addresses: Sequence[int]) -> bool:
        out = addresses[self._out]
        for index, distances, may_coincide in self._hazards:
            distance = out - addresses[index]
            if distance in distances and not (may_coincide and distance == 0):
                return True
        return False


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _reach(tensor: Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    return extent(tensor.shape, tensor.stride()) * tensor.element_size()
