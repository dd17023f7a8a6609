"""The bars of bf16, fp16 and fp32, in groups that can be run apart."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.runner import BASELINE, Runner, cublas, plan_of
from hopper_gemm.bench.shapes import Shape, suite
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.runtime.precompile import fill_cache
from perf import peers, steps
from perf.bar import (
    COMPILED,
    ENERGY_MARGIN,
    LONG,
    OURS,
    PLANNED,
    SHORT,
    SPEED_MARGIN,
    Bar,
    burst,
    measure,
    ratio,
    speed,
)

# Of a suite's mean, and of its worst shape.
_FLOORS = {"decode": (1.0, 0.9), "mid": (1.0, 0.9), "train": (1.06, 0.95), "unaligned": (3, 2)}
_USUAL_SUITES = list(_FLOORS)
_FLOORS |= {"serve": (1.03, 0.92)}
_FOR_JOULES = Method("sustained", 4.4, 4)  # the energy counter steps only ten times a second


def squares(runner: Runner) -> Iterator[Bar]:
    for size, least in {4096: 1.07, 8192: 1.09, 16384: 1.08}.items():
        pairs = {"clusters of 2": hg.Config(cluster=2, hybrid=False)} if size == 8192 else {}
        again = {"cuBLAS again": cublas} if pairs else {}
        case = runner.gemm(_cube(size), {**PLANNED, **pairs}, _FOR_JOULES if pairs else LONG, again)
        yield speed(f"{size} cubed, over cuBLAS", ratio(case), least)
        if pairs:
            theirs, own = (x.tflop_per_joule or math.nan for x in case.measurements[:2])
            yield speed("8192, TFLOP per joule, over cuBLAS's", own / theirs, 1.065, ENERGY_MARGIN)
            yield speed("8192, over clusters of 2", ratio(case) / ratio(case, *pairs), 1.015)
            yield Bar("8192, cuBLAS over itself", ratio(case, *again), 1, 1, SPEED_MARGIN)
    for gemm in [
        *(_cube(8192, layout) for layout in ("nn", "tn", "tt")),
        _cube(8192, "nt", "fp16"),
    ]:
        case = runner.gemm(gemm, PLANNED, SHORT)
        yield speed(f"8192 {gemm.shape.layout} {gemm.dtype}, over cuBLAS", ratio(case), 1.02)


def layers(runner: Runner) -> Iterator[Bar]:
    shape = Shape(8192, 28672, 4096)
    step: steps.Step = steps.GatedStep(steps.swiglu, steps.layer(shape), _flops(shape))
    contenders: dict[str, Contender] = {BASELINE: functional.linear, OURS: steps.fused("swiglu")}
    case = measure(runner, "swiglu", shape, step, contenders)
    yield speed("SwiGLU, over cuBLAS's bare GEMM", ratio(case), 1.0)

    shape = Shape(65536, 3072, 768)
    step = steps.Step(steps.bias_gelu, [*steps.layer(shape), ((3072,), 1)], _flops(shape))
    contenders = {COMPILED: torch.compile(steps.bias_gelu), OURS: steps.fused("gelu")}
    case = measure(runner, "bias and gelu", shape, step, contenders)
    yield speed("bias and GELU, over torch.compile", ratio(case), 1.1)

    yield from mlp_step(runner, "", 1.05)


def mlp_step(runner: Runner, float8: str, least: float) -> Iterator[Bar]:
    """Llama 3 8B's MLP, converted, against the stock one in bf16 under torch.compile."""
    shape, name = Shape(8192, 14336, 4096), f"LlamaMLP in FP8 ({float8})" if float8 else "LlamaMLP"
    stock, ours = (steps.llama_mlp(shape.k, shape.n) for _ in range(2))
    hg.nn.convert(ours, float8=float8 or False)
    x, up = steps.layer(shape)
    tensors = [x, x, up, up, ((shape.k, shape.n), shape.n**-0.5)]
    step = steps.Step(steps.training_step(stock, stock), tensors, 9 * _flops(shape))
    step = dataclasses.replace(step, row_error=0.12) if float8 else step
    contenders = {
        COMPILED: steps.training_step(stock, torch.compile(stock)),
        OURS: steps.training_step(ours, ours),
    }
    theirs, own = (steps.peak_bytes(each, step.new_tensors()) for each in contenders.values())
    case = measure(runner, f"{name} step", shape, step, contenders)
    yield speed(f"{name}, forward and backward, over torch.compile", ratio(case), least)
    yield Bar(f"{name}, peak memory, over torch.compile's", own / theirs, most=1.0)


def others(runner: Runner) -> Iterator[Bar]:
    method = Method.of("burst")
    case = runner.gemm(Gemm(Shape(1024, 1024, 1024, batch=64)), PLANNED, method)
    yield speed("64 batches of 1024 cubed, over torch.bmm", ratio(case), 1.0)
    for dtype, least in {"fp32": 2.0, "tf32": 0.95}.items():
        case = runner.gemm(_cube(8192, "nt", dtype), PLANNED, method)
        yield speed(f"8192 {dtype}, over cuBLAS", ratio(case), least)
    a, b, _ = _cube(8192, "nt", "fp32").new_tensors()
    exact = a.double() @ b.double()
    own, theirs = (float((result - exact).norm()) for result in (hg.matmul(a, b), a @ b))
    yield Bar("8192 fp32, error over cuBLAS's", own / theirs, most=2.0)
    step = steps.Step(torch.t, [((8192, 8192), 1)], flops=0)
    contenders = {"copy": lambda x: x.clone().T, OURS: hg.transpose}
    case = measure(
        runner, "transpose", Shape(8192, 8192, 1), step, contenders, Method.of("burst", 0.1)
    )
    yield speed("transposing 8192x8192, over a copy", ratio(case), 0.85)


def suites(runner: Runner) -> Iterator[Bar]:
    yield from _suites(runner, {name: suite(name) for name in _USUAL_SUITES}, dict)


def serving(runner: Runner) -> Iterator[Bar]:
    yield from _suites(runner, {"serve": suite("serve")}, dict)


def suites_and_peers(runner: Runner) -> Iterator[Bar]:
    yield from _suites(runner, {name: suite(name) for name in _USUAL_SUITES}, peers.installed)


def _suites(
    runner: Runner, shapes: dict[str, list[Shape]], rivals: Callable[[], dict[str, Contender]]
) -> Iterator[Bar]:
    plans = (plan_of(Gemm(shape), None) for group in shapes.values() for shape in group)
    fill_cache(kernel for plan in plans for kernel in plan.kernels())
    for name, group in shapes.items():
        ratios = [ratio(runner.gemm(x, PLANNED, burst(x), rivals())) for x in map(Gemm, group)]
        overall, (mean, worst) = statistics.geometric_mean(ratios), _FLOORS[name]
        yield speed(f"{name} suite, mean over cuBLAS", overall, mean)
        yield speed(f"{name} suite, worst", overall if math.isnan(overall) else min(ratios), worst)


def _cube(size: int, layout: str = "nt", dtype: str = "bf16") -> Gemm:
    return Gemm(Shape(size, size, size, layout), dtype)


def _flops(shape: Shape) -> int:
    return Gemm(shape).flops
