"""The bars of convolutions. Each group is short, and compiles only what it runs."""

import contextlib
import copy
import math
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn

import hopper_gemm as hg
from hopper_gemm.bench import machine, op_commands
from hopper_gemm.bench.convolution import contenders, suites
from hopper_gemm.bench.convolution.commands import kernels_of
from hopper_gemm.bench.convolution.workload import Convolution, square
from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors
from hopper_gemm.plan.gemm.plan import MAX_WORKSPACE_BYTES
from hopper_gemm.runtime import precompile, rehearsal
from hopper_gemm.runtime.compiler import Kernel
from perf import steps, vae
from perf.bar import OURS, Bar, measure, ratio, speed, worst
from perf.planner import draws

_EAGER = "eager"
# Windows of 30 ms. The cases follow one another with hardly a pause, so the card stays hot.
_LAYER_METHOD = Method("burst", 0.12, 4)
_MODEL_METHOD = Method("burst", 1.4, 4)  # a few calls in each window
_FAST_MULTIPLE = 64  # of the channels and the filters
_LATENTS = (4, vae.LATENT_CHANNELS, 64, 64)
_DECODER_ROW_ERROR = 0.15  # bf16 gives up to 0.05; an early layer's mirrored kernel, over 0.6
_FORMATS = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}


def _with_bias(layers: Sequence[Convolution]) -> list[Convolution]:
    return [replace(layer, has_bias=True) for layer in layers]


def _backward(layers: Sequence[Convolution]) -> list[Convolution]:
    return [replace(layer, is_backward=True) for layer in layers]


def _contiguous(layers: Sequence[Convolution]) -> list[Convolution]:
    return [replace(layer, is_contiguous=True) for layer in layers]


_SUITE = suites.all_layers()
_FAST = [x for x in _SUITE if x.channels % _FAST_MULTIPLE == x.filters % _FAST_MULTIPLE == 0]
_OTHERS = [
    replace(square(64, 96, 96, 56, kernel=7), groups=96),  # ConvNeXt's
    replace(square(64, 256, 256, 28), groups=32),  # ResNeXt's
    replace(square(64, 256, 256, 28), groups=2),
    *_contiguous(
        [
            replace(square(256, 3, 768, 224, kernel=16, stride=16), padding=(0, 0)),  # ViT-B/16's
            square(256, 256, 256, 14),
            square(16, 320, 320, 64),
            square(256, 128, 128, 56, stride=2),
        ]
    ),
    Convolution(
        2, 128, (8, 128, 128), 128, (3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1)
    ),  # a video VAE's
]
_DECODER = [
    square(4, 4, 4, 64, kernel=1),
    square(4, 4, 512, 64),
    *(square(4, 512, 512, size) for size in (64, 128, 256)),
    *(square(4, 512, 256, 256, kernel) for kernel in (1, 3)),
    *(square(4, 256, 256, size) for size in (256, 512)),
    *(square(4, 256, 128, 512, kernel) for kernel in (1, 3)),
    *(square(4, 128, filters, 512) for filters in (128, 3)),
]
_DRAWN = draws.convolutions(seed=1, count=32)  # no choice of ours was made by timing these
WORKS_OF = {
    "convolution_forward": _with_bias(_SUITE) + _SUITE,
    "convolution_gradients": _backward(_SUITE),
    "convolution_model": _with_bias(_DECODER + _contiguous(_DECODER)),
    "convolution_memory": _with_bias(_FAST) + _backward(_FAST),
    "convolution_fresh": _with_bias(_DRAWN) + _DRAWN + _backward(_DRAWN),
    "convolution_others": _with_bias(_OTHERS) + _backward(_OTHERS),
}
# Every convolution that the groups run.
WORKS = list(dict.fromkeys(work for works in WORKS_OF.values() for work in works))


def convolution_forward(runner: Runner) -> Iterator[Bar]:
    ratios = _over_cudnn(runner, "convolution_forward")
    with_bias = [figure for work, figure in ratios.items() if work.has_bias]
    bare = [figure for work, figure in ratios.items() if not work.has_bias]
    mean = statistics.geometric_mean
    yield speed("convolutions with a bias, mean over cuDNN", mean(with_bias), 1.4)
    yield speed("bare convolutions, mean over cuDNN", mean(bare), 1.0)
    yield speed("bare convolutions, worst", worst(bare), 0.85)


def convolution_gradients(runner: Runner) -> Iterator[Bar]:
    ratios = list(_over_cudnn(runner, "convolution_gradients").values())
    yield speed("convolutions' gradients, mean over cuDNN", statistics.geometric_mean(ratios), 0.95)
    yield Bar("convolutions' gradients, worst", worst(ratios))


def convolution_model(runner: Runner) -> Iterator[Bar]:
    """Outside a graph. The stock model gets cuDNN's search."""
    precompile.fill_cache(kernels_of(WORKS_OF["convolution_model"]) + _decoder_kernels())
    last, contiguous = (_decoder_over_eager(runner, name) for name in _FORMATS)
    yield speed("a VAE decoder, channels-last, over eager", last, 1.15)
    yield Bar("a VAE decoder, contiguous, over eager", contiguous)


def convolution_memory(runner: Runner) -> Iterator[Bar]:
    works = _compiled("convolution_memory")
    for passes in dict.fromkeys(work.passes for work in works):
        sizes = [_extra_bytes(work) for work in works if work.passes == passes]
        most = math.nan if any(map(math.isnan, sizes)) else max(sizes)
        name = f"convolutions, {passes}, most MiB beyond the results"
        yield Bar(name, most / 2**20, most=MAX_WORKSPACE_BYTES / 2**20)


def convolution_fresh(runner: Runner) -> Iterator[Bar]:
    ratios = _over_cudnn(runner, "convolution_fresh")
    for title, works, least in (
        ("with a bias", [x for x in ratios if x.has_bias], 1.4),
        ("bare", [x for x in ratios if not (x.has_bias or x.is_backward)], 1.0),
        ("gradients", [x for x in ratios if x.is_backward], 0.95),
    ):
        figures, title = [ratios[work] for work in works], f"random convolutions, {title}"
        yield speed(f"{title}, mean over cuDNN", statistics.geometric_mean(figures), least)
        yield Bar(f"{title}, worst", worst(figures))


def convolution_others(runner: Runner) -> Iterator[Bar]:
    for work, figure in _over_cudnn(runner, "convolution_others").items():
        yield Bar(f"{work.op}, over cuDNN", figure)


GROUPS = [convolution_forward, convolution_gradients, convolution_model]
GROUPS += [convolution_memory, convolution_fresh, convolution_others]


def kernels() -> list[Kernel]:
    """All that the groups launch: those of `WORKS`, and of the decoder's linear layers."""
    return list(dict.fromkeys(kernels_of(WORKS) + _decoder_kernels()))


def _compiled(group: str) -> list[Convolution]:
    precompile.fill_cache(kernels_of(WORKS_OF[group]))
    return WORKS_OF[group]


def _over_cudnn(runner: Runner, group: str) -> dict[Convolution, float]:
    """cuDNN makes all its searches first, since the card cools during each."""
    works = _compiled(group)
    for work in works:
        with contextlib.suppress(ValueError):  # the meter reports it
            contenders.cudnn(work)(*work.new_tensors())
    return {
        work: ratio(
            op_commands.measure(runner, work, contenders.contenders_of(work), _LAYER_METHOD)
        )
        for work in works
    }


def _extra_bytes(work: Convolution) -> float:
    """What a warm call holds at its peak, beyond its results. NaN if it fails, or is wrong."""
    tensors, call = work.new_tensors(), contenders.ours(work)
    try:
        results = call(*tensors)
        for result, expected in zip(results, work.expected(tensors), strict=True):
            work.check(result, expected)
    except (RuntimeError, ValueError) as error:
        print(f"{work.op}: {error}", file=sys.stderr)
        return math.nan
    return steps.peak_bytes(call, tensors) - sum(result.nbytes for result in results)


@dataclass(frozen=True)
class _Decoding(steps.Step):
    memory_format: torch.memory_format = torch.contiguous_format

    @property
    def bytes(self) -> int:
        """Of the last hidden image, which evicts the latents from L2: they need no rotation."""
        batch, _, height, width = _LATENTS
        upsampling = 1 << (len(vae.WIDTHS) - 1)
        return 2 * batch * vae.WIDTHS[-1] * height * width * upsampling**2

    def new_tensors(self) -> Tensors:
        return tuple(x.contiguous(memory_format=self.memory_format) for x in super().new_tensors())


def _decoder_over_eager(runner: Runner, format_name: str) -> float:
    stock, memory_format = _new_decoder("cuda", format_name), _FORMATS[format_name]
    exact, ours = copy.deepcopy(stock).float(), _converted(copy.deepcopy(stock))
    step = _Decoding(torch.no_grad()(exact), [(_LATENTS, 1)], 0, _DECODER_ROW_ERROR, memory_format)
    field = {_EAGER: _eagerly(stock), OURS: _eagerly(ours)}
    shape = Shape(*_LATENTS[2:], vae.LATENT_CHANNELS, batch=_LATENTS[0])
    torch.cuda.empty_cache()
    return ratio(measure(runner, f"VAE decoder, {format_name}", shape, step, field, _MODEL_METHOD))


def _eagerly(model: nn.Module) -> Contender:
    """Ours gets the search too, for any layer that it leaves to PyTorch."""

    def decode(latents: torch.Tensor) -> Tensors:
        with torch.no_grad(), contenders.cudnn_searching():
            return (model(latents),)

    return Unusual(decode, is_captured=False)


def _new_decoder(device: str, format_name: str) -> nn.Module:
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    with like.device:
        model = vae.decoder(vae.WIDTHS).eval()
    model.to(like, memory_format=_FORMATS[format_name])  # type: ignore[call-overload]
    return model


def _converted(model: nn.Module) -> nn.Module:
    """Without the warm-up, for whose many kernels the meter would wait."""
    with mock.patch.dict(os.environ, HOPPER_GEMM_WARM_UP="0"):
        return hg.nn.convert(model)


def _decoder_kernels() -> list[Kernel]:
    models = {name: _converted(_new_decoder("meta", name)) for name in _FORMATS}
    latents = torch.empty(_LATENTS, dtype=torch.bfloat16, device="meta")
    with rehearsal.rehearsing(machine.planning_card()) as launched, torch.no_grad():
        for name, model in models.items():
            model(latents.contiguous(memory_format=_FORMATS[name]))
    return launched
