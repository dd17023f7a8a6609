"""From a request and the process's settings to a plan. Nothing here needs a GPU."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from hopper_gemm.epilogues.base import KEY_SEPARATOR, key_of
from hopper_gemm.epilogues.recipe import Recipe, halves, input_parts, recipe_of
from hopper_gemm.epilogues.scale import ColumnScale
from hopper_gemm.gemm import groups, unpacking
from hopper_gemm.gemm.checks import ALL_DTYPE_NAMES, DTYPE_NAMES
from hopper_gemm.gemm.request import Request, Sections
from hopper_gemm.gemm.results import Result, check
from hopper_gemm.gemm.scales import Scaled, fit_an_epilogue, scaled_operands
from hopper_gemm.gemm.settings import Limits, Settings
from hopper_gemm.plan.card import H100, Card
from hopper_gemm.plan.config import Config, cluster_of
from hopper_gemm.plan.gemm import planner
from hopper_gemm.plan.gemm.groups import DEPTH
from hopper_gemm.plan.gemm.plan import Plan, UnsupportedError, make_plan
from hopper_gemm.plan.gemm.problem import Problem, Term
from hopper_gemm.plan.gemm.spec import ScaleGrid
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.layout import Matrix, View, broadcast_layout
from hopper_gemm.plan.program import FULL
from hopper_gemm.runtime import streams, tuning
from hopper_gemm.runtime.call import address_of

Tensor = torch.Tensor


def view_of(tensor: Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), address_of(tensor) % TMA_ALIGNMENT == 0)


def matrix_of(tensor: Tensor) -> Matrix:
    view = view_of(tensor)
    return Matrix(broadcast_layout(view, view.shape[:-2]), view.aligned)


def card_of(tensor: Tensor) -> Card:
    """The card to plan for: the tensor's own, or an H100 for one that is on no GPU."""
    return streams.current_card(tensor.get_device()) if tensor.is_cuda else H100


def problem_of(request: Request, settings: Settings | None = None) -> Problem:
    """Checks a request, and describes it for the planner. Any FP8 recipe must have been applied."""
    results, packed = check(request), unpacking.matrices_of(request)
    request = unpacking.as_if_dense(request).upright()
    a, b, options = request.a.data, request.b.data, request.options
    settings = settings or Settings.current()
    recipe, inputs = epilogue_of(request)
    grouping = groups.grouping_of(request)
    # TF32 is multiplied K-major only, and groups along K cannot be.
    may_round = settings.allows_tf32 and not (grouping and grouping.axis == DEPTH)
    problem = Problem.of(
        "tfloat32" if may_round and a.dtype is torch.float32 else ALL_DTYPE_NAMES[a.dtype],
        ALL_DTYPE_NAMES[results[0].dtype],
        *_views(request, results),
        [(view_of(part), DTYPE_NAMES[part.dtype]) for part in inputs],
        recipe.program.delivered(options.delivery),
        grouping,
    )
    slots = [slot for slot in recipe.inputs for _ in range(1 + slot.is_wide)]
    periods = tuple(
        x.shape[-1] * slot.repeats if x.dim() else 0 for slot, x in zip(slots, inputs, strict=True)
    )
    stack, terms = request.sections or Sections()
    return problem._replace(
        periods=periods if any(periods) else (),
        stack=tuple(matrix_of(x.T) for x in stack),
        terms=tuple(
            Term((matrix_of(left),), tuple(matrix_of(x.T) for x in halves(right, recipe.is_gated)))
            for left, right in terms
        ),
        b_dtype="" if b.dtype == a.dtype else ALL_DTYPE_NAMES[b.dtype],
        fast_accum=options.fast_accum,
        trusts_offsets=options.trusts_offsets,
        packed=packed,
        scales=tuple(grid for _, grid in block_scales(request)),
    )


def plan_for(
    problem: Problem, config: Config | None, card: Card, settings: Settings | None = None
) -> Plan:
    """Plans with the caller's config, or else a tuned one, or else the planner's."""
    limits, is_deterministic, _ = settings or Settings.current()
    if config is None and limits == Limits() and not (problem.packed or problem.convolution):
        config = tuning.lookup(problem, card)
    if config is None:
        config = planner.choose(problem, card, limits.max_sms, limits.batch_invariant)
    if limits.max_sms is not None and limits.max_sms < (config.sms or card.sms):
        is_too_many = (config.workers or 0) * math.prod(cluster_of(config)) > limits.max_sms
        workers = None if is_too_many else config.workers
        config = dataclasses.replace(config, sms=limits.max_sms, workers=workers)
    if limits.batch_invariant:
        config = dataclasses.replace(
            config, reverse_k=False, stream_k=False, max_splits=None, atomic=False
        )
    if config.atomic and is_deterministic:
        config = dataclasses.replace(config, atomic=False)
    return make_plan(problem, config, card)


def fused_plan(
    problem: Problem, config: Config | None, card: Card, settings: Settings | None = None
) -> Plan | None:
    """`plan_for`; or None, where the result must be quantised after the GEMM instead of in it."""
    try:
        return plan_for(problem, config, card, settings)
    except UnsupportedError:
        if problem.program.block:
            return None
        raise


def before_quantizing(request: Request) -> Request:
    """The fp32 product that goes to the quantize kernel, where `fused_plan` finds no plan."""
    recipe = request.options.recipe.unquantized()
    unquantized = request.with_options(recipe=recipe, out_dtype=torch.float32)
    return dataclasses.replace(unquantized, out=None)


# The kernel takes whatever a gate halves as two tensors, its parts. These take upright requests.


def weight_parts(request: Request) -> Sequence[Tensor]:
    """The parts of `b`."""
    if request.b.partner is not None:
        return [request.b.data, request.b.partner.data]
    return halves(request.b.data, request.options.recipe.is_gated)


def further_operands(request: Request) -> list[Tensor]:
    """The stack, and then each further term's `a` and the parts of its `b`."""
    (stack, terms), is_gated = request.sections or Sections(), request.options.recipe.is_gated
    return [*stack, *(x for left, right in terms for x in (left, *halves(right, is_gated)))]


def matrix_parts(recipe: Recipe, matrices: Sequence[Tensor]) -> list[Tensor]:
    """The parts of the outputs that are stored whole."""
    slots = [slot for slot in recipe.outputs if slot.name == FULL]
    return [
        part for slot, x in zip(slots, matrices, strict=True) for part in halves(x, slot.is_wide)
    ]


def epilogue_of(request: Request) -> tuple[Recipe, list[Tensor]]:
    """The kernel's epilogue, and the parts of its inputs. Scales that can wait come first."""
    recipe, scaled = request.options.recipe, scaled_operands(request)
    slots = zip(recipe.inputs, request.inputs, strict=True)
    inputs = [part for slot, x in slots for part in input_parts(slot, x)]
    if not fit_an_epilogue(scaled):
        return recipe, inputs
    of_a, *of_b = scaled
    rows, cols = halves(of_a.scales, recipe.is_gated), [part.scales.mT for part in of_b]
    if request.b.partner is None:
        cols = list(halves(cols[0], recipe.is_gated))
    key = key_of(ColumnScale, ColumnScale) + KEY_SEPARATOR + recipe.key
    return recipe_of(key), [*rows, *cols, *inputs]


def block_scales(request: Request) -> list[tuple[Tensor, ScaleGrid]]:
    """The scales that the mainloop applies, if there are any: of `a`, and of each part of `b`."""
    scaled: list[Scaled] = scaled_operands(request)
    if not scaled or fit_an_epilogue(scaled):
        return []
    parts = [(x.scales, x.grid()) for x in scaled]
    if request.options.recipe.is_gated and request.b.partner is None:
        # A block may straddle the two halves, so the second reads the same scales, further on.
        parts.append((scaled[1].scales, scaled[1].grid(first_line=request.b.data.shape[-1] // 2)))
    return parts


def _views(request: Request, results: list[Result]) -> tuple[View, list[View], list[View]]:
    """`a`, the parts of `b`, and those of the outputs that are stored whole."""
    a, b = view_of(request.a.data), list(map(view_of, weight_parts(request)))
    outs = list(map(view_of, matrix_parts(request.options.recipe, _matrices(request, results))))
    if request.offs is None:
        return a, b, outs
    of_a, of_b = groups.operand_shapes(request)
    b = [x._replace(shape=(*of_b[:-1], x.shape[-1])) for x in b]
    if len(of_b) == 3:  # every group has the same result, and stores its own rows
        outs = [x._replace(shape=(of_b[0], *x.shape), strides=(0, *x.strides)) for x in outs]
    return a._replace(shape=of_a), b, outs


def _matrices(request: Request, results: list[Result]) -> list[Tensor]:
    """The outputs that are stored whole: those that are given, and meta tensors for the others."""
    given = [request.out, *request.outs]
    matrices = []
    for index, result in enumerate(x for x in results if x.kind == FULL):
        own = given[index] if index < len(given) else None
        if own is None:
            own = torch.empty(result.shape, dtype=result.dtype, device="meta")
        matrices.append(own)
    return matrices
