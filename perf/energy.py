"""Where the energy goes, and what each lever is worth. At the power limit, time is energy."""

import functools
from collections.abc import Iterator
from unittest import mock

import torch

from hopper_gemm import Config
from hopper_gemm.bench.machine import planning_card
from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.gemm.prepare import prepare
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.runtime import cache, streams
from hopper_gemm.runtime.call import addresses
from perf.bar import LONG, Bar, ratio

_CUBE, _SHORT_K = Gemm(Shape(8192, 8192, 8192)), Gemm(Shape(65536, 3072, 768))
_BASE = "default"
_LEVERS = [
    "cluster=4x4",
    "tile_m=256,tile_n=192,cluster=4x4",
    "tile_m=256,tile_n=208,cluster=2x8",
    "reverse_k=false",
]
_ALONE = Config(cluster=None, sms=128)  # as many SMs as the hybrid launch takes
_ABLATIONS = {
    "no stores": (("stores",), Config()),
    "no stores or DRAM": (("stores", "DRAM"), Config()),
    "no stores, DRAM or clusters": (("stores", "DRAM"), _ALONE),
    "no stores or loads": (("stores", "loads"), _ALONE),
}


def energy(runner: Runner) -> Iterator[Bar]:
    configs = {text: Config.parse(text) for text in (_BASE, *_LEVERS)}
    ablated = {name: _without(_CUBE, *ablation) for name, ablation in _ABLATIONS.items()}
    case = runner.gemm(_CUBE, configs, LONG, ablated)
    for name in (*configs, *ablated):
        yield Bar(f"8192 cubed, {name}, over cuBLAS", ratio(case, name))

    ablated = {"no deferred store": _without(_SHORT_K, ("deferral",), Config())}
    case = runner.gemm(_SHORT_K, {_BASE: Config()}, Method("sustained", 1.2, 4), ablated)
    yield Bar("K of 768, the deferred store over none", ratio(case, _BASE) / ratio(case, *ablated))


def _without(gemm: Gemm, parts: tuple[str, ...], config: Config) -> Contender:
    from perf import ablations  # it imports the DSL

    a, b, out = gemm.stand_ins()
    request = Request(Operand(a), Operand(b), Options(config=config), out)
    with mock.patch.object(cache, "launcher", functools.partial(ablations.launcher_without, parts)):
        prepared = prepare(request, planning_card(), Settings.current())
    assert callable(prepared)

    def launch(stream: streams.Stream, tensors: tuple[torch.Tensor, ...]) -> None:
        prepared(stream, addresses(*tensors), request)

    def run(*tensors: torch.Tensor) -> tuple[()]:
        streams.run_on(torch.cuda.current_device(), launch, tensors)
        return ()

    return Unusual(run, expected=lambda *_: ())
