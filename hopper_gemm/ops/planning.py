"""From tensors and the process's settings to a plan."""

import dataclasses

import torch

from hopper_gemm.epilogues.recipe import Slot, halves
from hopper_gemm.ops.checks import DTYPE_NAMES
from hopper_gemm.ops.fusion import Fusion, Signature, signature
from hopper_gemm.ops.options import Limits, limits
from hopper_gemm.plan import planner
from hopper_gemm.plan.card import H100, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.plan import Plan, make_plan
from hopper_gemm.plan.problem import Problem, View
from hopper_gemm.plan.program import FULL, PLAIN
from hopper_gemm.plan.spec import TMA_ALIGNMENT
from hopper_gemm.runtime import gpu, tuning


def view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % TMA_ALIGNMENT == 0)


def card_of(tensor: torch.Tensor) -> Card:
    return gpu.card(tensor.get_device()) if tensor.is_cuda else H100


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
        self.slots = fusion.recipe.outputs if fusion else [Slot(FULL, False)]
        self.owners = 1
        # For each address after the first three: which of (b, operands, further outputs) it lies
        # in, and how many bytes from the start.
        self.places: list[tuple[int, int]] = []
        shape, out_dtype = results[0]
        weights, outs = [view_of(b)], [View.contiguous(shape) if out is None else view_of(out)]
        inputs: list[tuple[View, str]] = []
        if fusion is not None:
            recipe, operands = fusion.recipe, fusion.operands()
            if fusion.up is not None:
                weights += self._add(len(operands), fusion.up, False)
            elif recipe.is_gated:
                weights = self._add(0, b, True)
                del self.places[0]
            for owner, (slot, x) in enumerate(zip(recipe.inputs, operands, strict=False), start=1):
                inputs += [
                    (view, DTYPE_NAMES[x.dtype]) for view in self._add(owner, x, slot.is_wide)
                ]
            further = [
                pair for pair in zip(recipe.outputs, results, strict=True) if pair[0].name == FULL
            ][1:]
            for index, (slot, (size, dtype)) in enumerate(further):
                x = (
                    fusion.outs[index]
                    if fusion.outs
                    else torch.empty(size, dtype=dtype, device="meta")
                )
                outs += self._add(1 + len(operands) + index, x, slot.is_wide)
            self.owners += len(operands) + len(further)
        self.problem = Problem.of(
            "tfloat32" if allows_tf32(a.dtype) else DTYPE_NAMES[a.dtype],
            DTYPE_NAMES[out_dtype],
            view_of(a),
            weights,
            outs,
            inputs,
            fusion.recipe.program if fusion else PLAIN,
        )

    def _add(self, owner: int, tensor: torch.Tensor, is_wide: bool) -> list[View]:
        parts = halves(tensor, is_wide)
        offsets = (part.storage_offset() - tensor.storage_offset() for part in parts)
        self.places += [(owner, int(offset) * tensor.element_size()) for offset in offsets]
        return list(map(view_of, parts))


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


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
