"""The groups of convolutions, shrunk, on a made-up card."""

import math
from dataclasses import replace

import pytest
import torch

from hopper_gemm.bench.convolution import commands, contenders
from hopper_gemm.bench.convolution.workload import square
from hopper_gemm.runtime import precompile
from perf import convolution_bars, regression, steps, vae
from tests.bench import made_up

WORKS_OF = convolution_bars.WORKS_OF
BARS = {"forward": 3, "gradients": 2, "model": 2, "memory": 2, "fresh": 6, "others": 16}


def shrunk(work):
    return replace(
        work,
        batch=1,
        channels=work.groups * (1 + work.channels // work.groups // 64),
        filters=work.groups * 2,
        image=tuple(taps + 2 for taps in work.kernel),
        dtype="fp16",  # on the CPU, PyTorch adds up the taps of a gradient in 16 bits
    )


@pytest.fixture
def bars_of(monkeypatch):
    made_up.install(monkeypatch)
    monkeypatch.setattr(precompile, "fill_cache", list)
    small = {group: list(map(shrunk, works)) for group, works in WORKS_OF.items()}
    monkeypatch.setattr(convolution_bars, "WORKS_OF", small)
    monkeypatch.setattr(convolution_bars, "_LATENTS", (2, 4, 8, 8))
    monkeypatch.setattr(vae, "WIDTHS", (128, 64))

    def run(group):
        with made_up.open_runner() as runner:
            return list(regression.GROUPS[f"convolution_{group}"](runner))

    return run


@pytest.mark.parametrize("group", BARS)
def test_a_group_gives_a_figure_for_each_bar(bars_of, group):
    bars = bars_of(group)
    assert len(bars) == BARS[group] and all(0 < bar.figure < math.inf for bar in bars)


def test_every_layer_can_be_planned_at_its_full_size():
    assert [x.op for x in convolution_bars.WORKS if not commands.kernels_of([x])] == []


def test_the_kernels_to_compile_include_the_decoders(monkeypatch):
    monkeypatch.setattr(convolution_bars, "WORKS", [])
    assert convolution_bars.kernels()


@pytest.mark.parametrize("group", ["forward", "gradients", "memory"])
def test_one_wrong_layer_misses_the_bars(bars_of, monkeypatch, group):
    right = contenders.ours

    def ours(work):
        factor = 1.2 if work.suite == "unet" and work.stride == (2, 2) else 1
        return lambda *tensors: tuple(factor * x for x in right(work)(*tensors))

    monkeypatch.setattr(contenders, "ours", ours)
    assert all(math.isnan(bar.figure) and not bar.holds for bar in bars_of(group))


@pytest.mark.parametrize(("extra", "holds"), [(64 << 20, True), ((64 << 20) + 1, False)])
def test_the_results_do_not_count_as_extra_memory(bars_of, monkeypatch, extra, holds):
    monkeypatch.setattr(
        steps, "peak_bytes", lambda call, tensors: extra + sum(x.nbytes for x in call(*tensors))
    )
    assert [bar.holds for bar in bars_of("memory")] == [holds] * 2


def test_a_decoder_with_one_mirrored_kernel_gets_no_figure(bars_of, monkeypatch):
    right = convolution_bars._converted

    def converted(model):
        weight = model[4].conv1.weight.data
        weight.copy_(weight.flip(2))
        return right(model)

    monkeypatch.setattr(convolution_bars, "_converted", converted)
    assert [math.isnan(bar.figure) for bar in bars_of("model")] == [True] * 2


def test_the_decoder_is_stable_diffusions_and_its_layers_are_listed():
    model, layers = convolution_bars._new_decoder("meta", "channels-last"), set()

    def note(module, inputs):
        batch, channels, size, _ = inputs[0].shape
        layers.add(square(batch, channels, module.out_channels, size, module.kernel_size[0]))

    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(note)
    image = model(torch.empty(convolution_bars._LATENTS, dtype=torch.bfloat16, device="meta"))
    assert image.shape == (4, 3, 512, 512) and layers == set(convolution_bars._DECODER)
    assert sum(x.numel() for x in model.parameters()) == 49_490_199
