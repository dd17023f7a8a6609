"""From tensors and the process's settings to a plan."""

import dataclasses

import torch

from hopper_gemm.ops.checks import DTYPE_NAMES
from hopper_gemm.ops.options import Limits, limits
from hopper_gemm.plan import planner
from hopper_gemm.plan.card import H100, Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.plan import Plan, make_plan
from hopper_gemm.plan.problem import Problem, View
from hopper_gemm.plan.spec import TMA_ALIGNMENT
from hopper_gemm.runtime import gpu, tuning


def settings(dtype: torch.dtype) -> tuple[object, ...]:
    """The process-wide state that a plan depends on."""
    return limits(), _allows_tf32(dtype), torch.are_deterministic_algorithms_enabled()


def view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % TMA_ALIGNMENT == 0)


def card_of(tensor: torch.Tensor) -> Card:
    return gpu.card(tensor.get_device()) if tensor.is_cuda else H100


def problem_of(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, out: torch.Tensor | None = None
) -> Problem:
    dtype = "tfloat32" if _allows_tf32(a.dtype) else DTYPE_NAMES[a.dtype]
    out_view = None if out is None else view_of(out)
    return Problem.of(dtype, DTYPE_NAMES[out_dtype], view_of(a), view_of(b), out_view)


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


def _allows_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
