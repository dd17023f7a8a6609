"""From tensors and the process's settings to a plan."""

import dataclasses

import torch

from hopper_gemm.epilogues.recipe import halves, recipe_of
from hopper_gemm.gemm.checks import ALL_DTYPE_NAMES, DTYPE_NAMES
from hopper_gemm.gemm.request import Fusion, Signature, signature
from hopper_gemm.ops.options import Limits, limits
from hopper_gemm.plan.card import H100, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import planner
from hopper_gemm.plan.gemm.plan import Plan, UnsupportedError, make_plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import ScaleGrid
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.layout import View
from hopper_gemm.plan.program import FULL
from hopper_gemm.runtime import streams, tuning


def view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % TMA_ALIGNMENT == 0)


def card_of(tensor: torch.Tensor) -> Card:
    return streams.current(tensor.get_device()).context.card if tensor.is_cuda else H100


class Parts:
    """A call's tensors as the kernel takes them: what a gate halves is in two parts."""

    def __init__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None,
        results: Signature,
        fusion: Fusion | None,
    ) -> None:
        fusion = fusion or Fusion(recipe_of(""))
        recipe, operands = fusion.recipe, fusion.operands()
        self.slots, self.keeps_partials = recipe.outputs, fusion.keeps_partials
        # For each address after the first three: which of (b, operands, further outputs) it lies
        # in, and how many bytes from the start. The order is `gemm_launch.launch`'s.
        self.places: list[tuple[int, int]] = []
        weights = self._add(0, b, recipe.is_gated and fusion.up is None)
        del self.places[0]
        if fusion.up is not None:
            weights += self._add(len(operands), fusion.up, False)
        scales = self._add_scales(a, b, fusion)
        inputs = [
            (view, DTYPE_NAMES[x.dtype])
            for owner, (slot, x) in enumerate(zip(recipe.inputs, fusion.tensors, strict=True), 1)
            for view in self._add(owner, x, slot.is_wide)
        ]
        self.owners = 1 + len(operands)
        (shape, out_dtype), *others = results
        outs, given = [View.contiguous(shape) if out is None else view_of(out)], list(fusion.outs)
        for slot, (size, dtype) in zip(recipe.outputs[1:], others, strict=True):
            if slot.name == FULL:
                x = given.pop(0) if given else torch.empty(size, dtype=dtype, device="meta")
                outs += self._add(self.owners, x, slot.is_wide)
                self.owners += 1
        self.problem = Problem.of(
            "tfloat32" if allows_tf32(a.dtype) else ALL_DTYPE_NAMES[a.dtype],
            ALL_DTYPE_NAMES[out_dtype],
            view_of(a),
            weights,
            outs,
            inputs,
            recipe.program.delivered(fusion.delivery),
        )._replace(
            b_dtype="" if b.dtype == a.dtype else ALL_DTYPE_NAMES[b.dtype],
            fast_accum=fusion.fast_accum,
            scales=scales,
            saves_memory=fusion.saves_memory,
        )

    def _add(self, owner: int, tensor: torch.Tensor, is_wide: bool) -> list[View]:
        parts = halves(tensor, is_wide)
        offsets = (part.storage_offset() - tensor.storage_offset() for part in parts)
        self.places += [(owner, int(offset) * tensor.element_size()) for offset in offsets]
        return list(map(view_of, parts))

    def _add_scales(
        self, a: torch.Tensor, b: torch.Tensor, fusion: Fusion
    ) -> tuple[ScaleGrid, ...]:
        scaled = fusion.scaled(a, b)
        grids = [x.grid() for x in scaled]
        self.places += [(1 + len(fusion.tensors) + index, 0) for index in range(len(grids))]
        if grids and fusion.recipe.is_gated and fusion.up is None:
            # A block may straddle the two halves, so the second reads the same scales, further on.
            grids.append(scaled[1].grid(first_line=b.shape[1] // 2))
            self.places.append(self.places[-1])
        return tuple(grids)


def problem_of(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, fusion: Fusion | None = None
) -> Problem:
    return Parts(a, b, None, signature(a, b, out_dtype, None, fusion), fusion).problem


def plan_for(problem: Problem, config: Config | None, card: Card) -> Plan:
    """Plans with the caller's config, or else a tuned one, or else the planner's."""
    max_sms, batch_invariant = limits()
    if config is None and limits() == Limits():
        config = tuning.lookup(problem, card)
    if config is None:
        config = planner.choose(problem, card, max_sms, batch_invariant)
    if max_sms is not None and max_sms < (config.sms or card.sms):
        config = dataclasses.replace(config, sms=max_sms)
    if batch_invariant:
        config = dataclasses.replace(
            config, reverse_k=False, stream_k=False, max_splits=None, atomic=False
        )
    if config.atomic and torch.are_deterministic_algorithms_enabled():
        config = dataclasses.replace(config, atomic=False)
    return make_plan(problem, config, card)


def fused_plan(problem: Problem, config: Config | None, card: Card) -> Plan | None:
    """`plan_for`; or None, where the result must be quantised after the GEMM instead of in it."""
    try:
        return plan_for(problem, config, card)
    except UnsupportedError:
        if problem.program.block:
            return None
        raise


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
