"""Checks a model's contenders, finds their peak memory, and hands them to the meter."""

import dataclasses
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hopper_gemm.bench.meter import Method, Unusual
from hopper_gemm.bench.model import checking, contenders
from hopper_gemm.bench.model.building import Setup, build, twin
from hopper_gemm.bench.model.checking import Errors, Reference
from hopper_gemm.bench.model.contenders import OURS, OURS_COMPILED, Step
from hopper_gemm.bench.results import Case, Measurement
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors

Tensor = torch.Tensor

OP = "model"
NO_ROOM = "the card ran out of memory. Use fewer --layers or tokens"


@dataclass(frozen=True)
class _Batch:
    """The meter's workload. The gradients have been checked by then, so it checks the loss."""

    tokens: Tensor
    loss: Tensor
    flops: int = 0
    bytes: int = 1 << 40  # a step leaves nothing in L2 for the next, so one batch will do

    def new_tensors(self) -> Tensors:
        return (self.tokens,)

    def expected(self, tensors: Tensors) -> Tensors:
        return (self.loss,)

    def check(self, out: Tensor, expected: Tensor) -> None:
        checking.check_loss(out, expected)


class _Entrant(NamedTuple):
    """A contender that has passed its check."""

    step: Step
    errors: Errors
    peak_bytes: int


def measure(
    runner: Runner, setup: Setup, names: Sequence[str], method: Method, device: str = "cuda"
) -> Case:
    """Times the contenders of these names. Ratios are over the first."""
    skeleton, step = build(setup, "meta")
    head = Shape(step.tokens, step.vocabulary, skeleton.config.hidden_size)
    case = Case(head, setup.dtype, method.mode, [], op=OP, model=step)
    torch.compiler.reset()  # Dynamo gives up on code that it has compiled for too many models
    try:
        runner.say(f"Building {step}, and running it in fp32")
        model, _ = build(setup, device)
        tokens = torch.randint(step.vocabulary, (step.batch, step.length), device=device)
        reference = Reference(model, tokens)
    except torch.OutOfMemoryError:
        return runner.keep(dataclasses.replace(case, skipped=NO_ROOM))

    entrants, failures = {}, {}
    for name in reversed(names):  # ours first, since `convert` goes on compiling in the background
        runner.say(f"Checking {name}")
        try:
            entrants[name] = _enter(name, model, setup, reference, tokens)
        except (
            Exception
        ) as error:  # a peer may fail in any way, and the others still get their time
            failures[name] = str(error) or repr(error)
    batch = _Batch(tokens, reference.loss)
    del reference
    torch.cuda.empty_cache()  # the meter has a stream of its own, and so its own blocks

    def runner_of(name: str) -> Unusual:
        def fail(tokens: Tensor) -> None:
            raise ValueError(failures[name])

        return Unusual(entrants[name].step if name in entrants else fail, is_captured=False)

    case = runner.run(case, batch, {name: runner_of(name) for name in names}, method)
    case.measurements[:] = [_completed(x, entrants.get(x.contender)) for x in case.measurements]
    return case


def _enter(name: str, model: Any, setup: Setup, reference: Reference, tokens: Tensor) -> _Entrant:
    """Makes a contender and checks it. Its peak includes whatever it keeps between steps."""
    gc.collect()
    others = torch.cuda.memory_allocated()
    step = contenders.step_of(name, twin(model), setup.float8)
    errors = reference.check(step, bool(setup.float8) and name in (OURS, OURS_COMPILED))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step(tokens)
    weights = sum(x.nbytes for x in model.parameters())  # which the twins share
    return _Entrant(step, errors, weights + torch.cuda.max_memory_allocated() - others)


def _completed(result: Measurement, entrant: _Entrant | None) -> Measurement:
    if entrant is None or result.error:
        return result
    return dataclasses.replace(
        result,
        peak_bytes=entrant.peak_bytes,
        loss_error=entrant.errors.loss,
        gradient_error=entrant.errors.gradients,
    )
