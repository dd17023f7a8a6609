"""The bars of products that are not large cubes, on shapes that the planner was not fitted to."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.runner import BASELINE, Runner, cublas, ours, plan_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm, Tensors
from hopper_gemm.runtime.precompile import fill_cache
from perf.bar import LONG, OURS, PLANNED, Bar, burst, measure, ratio, speed, worst
from perf.planner import draws

_SEED = 100  # which no fit may use
_LLAMA_WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
_LARGE_WEIGHTS = [(28672, 4096), (4096, 14336), (8192, 8192), (128256, 4096)]
_FP32 = [(1, 4096, 4096), (16, 4096, 4096), (256, 256, 256), (8192, 128, 2048), (32, 32, 32)]


def fresh_serving(runner: Runner) -> Iterator[Bar]:
    gemms = draws.products("serving", _SEED, 60)
    yield from _mean_and_worst(runner, "random serving shapes", gemms, 1.03, 0.92)


def small_products(runner: Runner) -> Iterator[Bar]:
    named = {
        "small": [Gemm(Shape(1576, 3072, 768))],
        "batched": [Gemm(Shape(32, 32, 32, "nn", 4096))],
        "fp32": [Gemm(Shape(*sizes), "fp32") for sizes in _FP32],
    }
    for kind, least in {"lora": 0.92, "small": 0.92, "batched": 0.92, "fp32": 0.9}.items():
        gemms = [*named.get(kind, []), *draws.products(kind, _SEED, 20)]
        yield from _mean_and_worst(runner, kind, gemms, 1.0, least)


def large_weights(runner: Runner) -> Iterator[Bar]:
    """Decoding reads each weight once, so a copy's bandwidth is the measure."""
    shares = []
    for n, k in _LARGE_WEIGHTS:
        copy = Unusual(lambda a, b, out: b.T.clone(), expected=lambda a, b, out: b.T)
        for rows in (1, 16):
            gemm = Gemm(Shape(rows, n, k))
            case = runner.gemm(gemm, PLANNED, Method("burst", 0.06, 4), {"copy": copy})
            shares.append(ratio(case) / ratio(case, "copy") / 2)  # a copy also writes
    yield speed("weights of over 100 MB, worst, over a copy's bandwidth", worst(shares), 0.92)


def llama_layer(runner: Runner) -> Iterator[Bar]:
    """The forward product and both gradients of each weight, on 8192 tokens, in turn."""
    gemms = [
        Gemm(shape)
        for n, k in _LLAMA_WEIGHTS
        for shape in (Shape(8192, n, k), Shape(8192, k, n, "nn"), Shape(n, k, 8192, "tn"))
    ]
    contenders = {BASELINE: _in_turn(cublas), OURS: _in_turn(ours())}
    case = measure(runner, "twelve GEMMs", gemms[0].shape, _Series(gemms), contenders, LONG)
    yield speed("the twelve GEMMs of a Llama 3 8B layer, over cuBLAS", ratio(case), 1.075)


def _mean_and_worst(
    runner: Runner, name: str, gemms: Sequence[Gemm], mean: float, least: float
) -> Iterator[Bar]:
    fill_cache(kernel for gemm in gemms for kernel in plan_of(gemm, None).kernels())
    ratios = [ratio(runner.gemm(gemm, PLANNED, burst(gemm))) for gemm in gemms]
    yield speed(f"{name}, mean over cuBLAS", statistics.geometric_mean(ratios), mean)
    yield speed(f"{name}, worst", worst(ratios), least)


@dataclass(frozen=True)
class _Series:
    """A workload of several products, each with its own `a`, `b` and `out`."""

    gemms: list[Gemm]

    @property
    def flops(self) -> int:
        return sum(gemm.flops for gemm in self.gemms)

    @property
    def bytes(self) -> int:
        return sum(gemm.bytes for gemm in self.gemms)

    def new_tensors(self) -> Tensors:
        return tuple(x for gemm in self.gemms for x in gemm.new_tensors())

    def expected(self, tensors: Tensors) -> Tensors:
        pairs = zip(self.gemms, _threes(tensors), strict=True)
        return tuple(gemm.expected(own)[0] for gemm, own in pairs)

    def check(self, out: torch.Tensor, expected: torch.Tensor) -> None:
        self.gemms[0].check(out, expected)


def _in_turn(product: Contender) -> Contender:
    return lambda *tensors: tuple(product(*own) for own in _threes(tensors))


def _threes(tensors: Tensors) -> list[Tensors]:
    return [tensors[first : first + 3] for first in range(0, len(tensors), 3)]
