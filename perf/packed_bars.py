"""The bars of packed weights: in a graph, with the weights in rotation so that none stays in L2."""

import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench import machine
from hopper_gemm.bench.meter import Method, refusing
from hopper_gemm.bench.model import decoding
from hopper_gemm.bench.model.building import Setup
from hopper_gemm.bench.packed import PackedGemm
from hopper_gemm.bench.runner import Runner, plan_of, problem_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.plan.gemm import planner
from hopper_gemm.runtime.compiler import Kernel
from hopper_gemm.runtime.precompile import fill_cache
from hopper_gemm.runtime.rehearsal import rehearsing
from perf.bar import OURS, PLANNED, Bar, burst, ratio, speed, worst
from perf.peers import optional, quack

_WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]
_FLOORS = {
    "int4": {1: 2.7, 16: 2.7, 64: 2.25, 256: 1.2, 4096: 0.95},
    "int8": {1: 1.8, 16: 1.8},
    "fp8": {1: 1.8, 16: 1.8},
    "mxfp4": {1: 2.5, 16: 2.5},
}
_QUACK = "QuACK"
_SEED = 200  # of shapes that the planner was not fitted to
_UNSEEN_SHAPES, _CANDIDATES = 24, 10
_ERROR_WEIGHT, _ERROR_ROWS = (4096, 4096), (1, 16, 256, 4096)
# Each is a format, and whether it has zero points. Its groups have the default size.
_ERROR_FORMATS = {
    "int4 with zero points": ("int4", True),
    "int4 without zero points": ("int4", False),
    **{name: (name, None) for name in ("int8", "fp8", "mxfp4")},
}


def packed(runner: Runner) -> Iterator[Bar]:
    rows = [(name, m, least) for name, floors in _FLOORS.items() for m, least in floors.items()]
    gemms = [[PackedGemm(Shape(m, *x), weights=name) for x in _WEIGHTS] for name, m, _ in rows]
    _compile([gemm for four in gemms for gemm in four])
    for (name, m, least), four in zip(rows, gemms, strict=True):
        mean = statistics.geometric_mean(ratio(runner.gemm(x, PLANNED, burst(x))) for x in four)
        yield speed(f"{name}, {m} rows, mean over cuBLAS in bf16", mean, least)


def packed_peers(runner: Runner) -> Iterator[Bar]:
    """Both have the same weights, without zero points."""
    gemms = {
        m: [_WithQuack(Shape(m, *x), zero_points=False) for x in _WEIGHTS] for m in (1, 16, 64)
    }
    _compile([gemm for four in gemms.values() for gemm in four])  # before QuACK patches the DSL
    if not optional.module("quack.gemm_w4"):
        return
    peer = {_QUACK: refusing(lambda a, b, out, *x: quack.int4(a, out, *x[-2:]))}
    for m, four in gemms.items():
        cases = [runner.gemm(gemm, PLANNED, burst(gemm), peer) for gemm in four]
        mean = statistics.geometric_mean(ratio(case) / ratio(case, _QUACK) for case in cases)
        yield speed(f"int4, {m} rows, mean over {_QUACK}", mean, 1.08)


def packed_model(runner: Runner) -> Iterator[Bar]:
    """All of Llama 3 8B, decoding one sequence."""
    case = decoding.measure(
        runner, Setup.for_decoding("llama3-8b", "int4"), Method("burst", 0.6, 3)
    )
    title = "Llama 3 8B in int4, tokens a second, over"
    yield speed(f"{title} the stock model in bf16", ratio(case, decoding.PACKED), 2.0)
    yield Bar(f"{title} ours in bf16", ratio(case, decoding.PACKED) / ratio(case))


def packed_planner(runner: Runner) -> Iterator[Bar]:
    """The planner's choice over the best of its first candidates, on random shapes."""
    draw, card, gemms = random.Random(_SEED), machine.planning_card(), []
    for _ in range(_UNSEEN_SHAPES):
        sizes = (
            round(2 ** draw.uniform(0, 9)),
            128 * draw.randint(8, 160),
            128 * draw.randint(8, 100),
        )
        gemms.append(PackedGemm(Shape(*sizes)))
    candidates = {gemm: planner.ranked(problem_of(gemm), card, _CANDIDATES) for gemm in gemms}
    fill_cache(plan_of(gemm, x).spec for gemm, configs in candidates.items() for x in configs)
    shares = []
    for gemm, (first, *others) in candidates.items():
        configs = {OURS: first} | {str(config): config for config in others}
        case = runner.gemm(gemm, configs, Method("burst", 0.02, 2))
        shares.append(ratio(case) / max(ratio(case, name) for name in configs))
    yield speed("int4, the planner over the best candidate, mean", statistics.fmean(shares), 0.97)
    yield speed("int4, the planner over the best candidate, worst", worst(shares), 0.85)


def packed_error(runner: Runner) -> Iterator[Bar]:
    """Against the weights' exact values in float64. cuBLAS has them rounded to bf16."""
    fill_cache(error_kernels())
    for name in _ERROR_FORMATS:
        weight, inputs = _error_operands(name, "cuda")
        exact = weight._packed.reference().double()  # by plain PyTorch, not by our decoding
        figures = []
        for x in inputs:
            truth = x.double() @ exact.T
            results = hg.linear(x, weight), functional.linear(x, exact.bfloat16())
            own, theirs = ((result - truth).norm() for result in results)
            figures.append(own / theirs)
        yield Bar(f"{name}, worst error over cuBLAS's", float(torch.stack(figures).max()), most=2)


def error_kernels() -> list[Kernel]:
    """Those that `packed_error` launches."""
    with rehearsing(machine.planning_card()) as kernels:
        for name in _ERROR_FORMATS:
            weight, inputs = _error_operands(name, "meta")
            for x in inputs:
                hg.linear(x, weight)
    return list(dict.fromkeys(kernels))


def _error_operands(name: str, device: str) -> tuple[hg.PackedWeight, list[torch.Tensor]]:
    """A packed weight, and an input for each number of rows."""
    (count, depth), (form, zero_points) = _ERROR_WEIGHT, _ERROR_FORMATS[name]
    dense, *inputs = (
        torch.randn(rows, depth, dtype=torch.bfloat16, device=device)
        for rows in (count, *_ERROR_ROWS)
    )
    return hg.quantize_weight(dense * depth**-0.5, form, zero_points=zero_points), inputs


@dataclass(frozen=True)
class _WithQuack(PackedGemm):
    def new_tensors(self) -> Tensors:
        """QuACK's two tensors come last."""
        tensors = super().new_tensors()
        if self.device == "meta":
            return tensors
        return *tensors, *quack.int4_tensors(self.weight(tensors))

    def weight(self, tensors: Tensors) -> Packed:
        return super().weight(tensors[:5])


def _compile(gemms: Sequence[PackedGemm]) -> None:
    fill_cache(kernel for gemm in gemms for kernel in plan_of(gemm, None).kernels())
