"""The bars of grouped products, and of a layer of experts. Groups are uneven in all of them."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from hopper_gemm.bench import machine
from hopper_gemm.bench.grouped import GroupedGemm
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.model import measuring
from hopper_gemm.bench.model.building import Setup
from hopper_gemm.bench.model.contenders import EAGER
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import TORCH_GROUPED, Runner, plan_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.precompile import fill_cache
from perf.bar import LONG, OURS, PLANNED, SHORT, SPEED_MARGIN, Bar, measure, ratio, speed, worst
from perf.expert_steps import BlockScaled, Layer, TrainedLayer, one_dense_gemm, passes
from perf.peers import heat, quack

# The gate and up projections of each model's experts, or of one card's share of them.
_PRODUCTS = [
    Shape(131072, 1536, 2048, name="Qwen3-30B", groups=128),
    Shape(32768, 4096, 7168, name="DeepSeek-V3", groups=32),
    Shape(16384, 28672, 4096, name="Mixtral", groups=8),
]
_QWEN = TrainedLayer("Qwen3-30B", tokens=16384, experts=128, top_k=8, width=2048, hidden=768)
_MIXTRAL = TrainedLayer("Mixtral", tokens=8192, experts=8, top_k=2, width=4096, hidden=14336)
_MODEL = Setup("qwen3-30b-a3b", layers=2)
_PASSES = {"nt": "forward", "nn": "input's gradient", "tn": "weight's gradient"}
_DECODED_TOKENS = (1, 4, 16, 64)
_FEW_EXPERTS = 16
_DENSE, _OURS_DENSE, _COPY, _QUACK = "dense cuBLAS", "our dense FP8", "copy", "QuACK"
_BRIEF = Method("sustained", 1.0, 2)


def grouped(runner: Runner) -> Iterator[Bar]:
    gemms = [GroupedGemm(shape) for forward in _PRODUCTS for shape in passes(forward)]
    _compile_products(gemms)
    ratios = []
    for gemm in gemms:
        case = runner.gemm(gemm, PLANNED, _BRIEF, {_DENSE: one_dense_gemm(gemm)})
        ratios.append(ratio(case))
        yield speed(f"{_title(gemm)}, over {TORCH_GROUPED}", ratio(case), 1.03)
        yield Bar(f"{_title(gemm)}, over one dense GEMM", ratio(case) / ratio(case, _DENSE))
    mean = statistics.geometric_mean(ratios)
    yield speed(f"grouped products, mean over {TORCH_GROUPED}", mean, 1.1)


def grouped_peers(runner: Runner) -> Iterator[Bar]:
    """QuACK compiles each configuration for each layout, so only one gradient is among these."""
    gemms = [GroupedGemm(shape) for shape in (*_PRODUCTS, passes(_PRODUCTS[0])[2])]
    _compile_products(gemms)  # first, since QuACK patches the DSL as it is imported
    ratios = []
    for gemm in gemms:
        field = heat.entrants({_QUACK: functools.partial(quack.grouped_candidates, gemm)})
        if not field:
            return
        ratios.append(math.nan)
        if best := heat.winners(runner, gemm, field).get(_QUACK):
            case = runner.gemm(gemm, PLANNED, _BRIEF, {best: field[_QUACK][best]})
            ratios[-1] = ratio(case) / ratio(case, best)
        yield Bar(f"{_title(gemm)}, over {_QUACK} at its best", ratios[-1])
    mean = statistics.geometric_mean(ratios)
    yield speed(f"grouped products, mean over {_QUACK} at its best", mean, 1.03)


def grouped_float8(runner: Runner) -> Iterator[Bar]:
    gemms = [BlockScaled(shape) for shape in _PRODUCTS]
    _compile_calls((x, run) for x in gemms for run in (x.ours, x.ours_dense()))
    for gemm in gemms:
        both: dict[str, Contender] = {_OURS_DENSE: gemm.ours_dense(), OURS: gemm.ours}
        case = _measure(runner, "scaled_grouped_mm", gemm, both, dtype=gemm.dtype)
        yield speed(f"{gemm.shape.name}, FP8 with block scales, over our dense", ratio(case), 0.9)


def expert_layers(runner: Runner) -> Iterator[Bar]:
    floors = {_QWEN: 0.72, _MIXTRAL: 0.85}
    _compile_calls((layer, layer.ours) for layer in floors)
    for layer, least in floors.items():
        both: dict[str, Contender] = {_DENSE: layer.dense_gemms(), OURS: layer.ours}
        case = _measure(runner, "moe step", layer, both, LONG)
        yield speed(f"{layer.name}'s experts, a step, over dense GEMMs", ratio(case), least)
        title = f"{layer.name}'s experts, memory saved, over x, the pre-activation and the routing"
        yield Bar(title, layer.saved_share(), most=1.001)  # the offsets are a few bytes more


def expert_decoding(runner: Runner) -> Iterator[Bar]:
    models = {x.name: list(map(x.decoding, _DECODED_TOKENS)) for x in (_QWEN, _MIXTRAL)}
    _compile_calls((layer, layer.ours) for layers in models.values() for layer in layers)
    for name, layers in models.items():
        shares = []
        for layer in layers:
            both: dict[str, Contender] = {_COPY: layer.copy(), OURS: layer.ours}
            case = _measure(runner, "moe", layer, both, Method("burst", 0.1, 4))
            shares.append(ratio(case) / 2)  # a copy also writes
            yield Bar(f"{name}'s experts, {layer.tokens} decoded, over a copy", shares[-1])
        yield speed(f"{name}'s experts, worst, over a copy's bandwidth", worst(shares), 0.75)


def expert_scaling(runner: Runner) -> Iterator[Bar]:
    """A step of Qwen3-30B's layer. More experts share the same tokens."""
    few = dataclasses.replace(_QWEN, experts=_FEW_EXPERTS)
    pairs = {
        "tokens": (_QWEN, dataclasses.replace(_QWEN, tokens=10 * _QWEN.tokens)),
        "experts": (few, dataclasses.replace(few, experts=10 * few.experts)),
    }
    _compile_calls((layer, layer.ours) for pair in pairs.values() for layer in pair)
    for name, pair in pairs.items():
        small, large = (_tflops(_measure(runner, "moe step", x, {OURS: x.ours})) for x in pair)
        title = f"ten times the {name}, time for each FLOP"
        yield Bar(title, small / large, most=1.1, margin=SPEED_MARGIN)


def expert_model(runner: Runner) -> Iterator[Bar]:
    """Without Liger, whose first step on this model takes minutes."""
    case = measuring.measure(runner, _MODEL, [EAGER, OURS], LONG)
    yield speed(f"{_MODEL.name}, a step, over eager", ratio(case), 1.3)


def _measure(
    runner: Runner,
    op: str,
    workload: Layer | BlockScaled,
    contenders: Mapping[str, Contender],
    method: Method = SHORT,
    dtype: str = "bf16",
) -> Case:
    torch.cuda.empty_cache()  # the graphs of the case before held gigabytes
    return measure(runner, op, workload.shape, workload, contenders, method, dtype)


def _compile_products(gemms: Sequence[Gemm]) -> None:
    fill_cache(kernel for gemm in gemms for kernel in plan_of(gemm, None).kernels())


def _compile_calls(calls: Iterable[tuple[Layer | BlockScaled, Contender]]) -> None:
    """All at once, where the calls themselves would compile one kernel after another."""
    with rehearsal.rehearsing(machine.planning_card()) as kernels:
        for workload, contender in calls:
            contender(*dataclasses.replace(workload, device="meta").new_tensors())
    fill_cache(kernels)


def _title(gemm: Gemm) -> str:
    return f"{gemm.shape.name}, {_PASSES[gemm.shape.layout]}"


def _tflops(case: Case) -> float:
    return next((result.tflops for result in case.measurements if result.tflops), math.nan)
