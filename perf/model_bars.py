"""The bars of whole models, and of `accelerate`. Each model is a slice, as `bench --model` cuts."""

import functools
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender
from hopper_gemm.bench.model import contenders, measuring
from hopper_gemm.bench.model.building import Setup, build, twin
from hopper_gemm.bench.model.contenders import COMPILED, EAGER, LIGER, OURS, OURS_COMPILED
from hopper_gemm.bench.runner import BASELINE, Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.runtime import background
from perf import convergence, steps
from perf.bar import LONG, Bar, host_time, measure, ratio, speed

LLAMA = "llama3-8b"
_HOST_RATIO_MARGIN = 0.03  # of two host times that were taken in turn
_PROMPT_TOKENS, _NEW_TOKENS = 128, 32
_RANDOM_STEPS, _SHORTEST = 200, 64
_TINY_CALLS = 100  # few enough that the launch queue never fills


def models(runner: Runner) -> Iterator[Bar]:
    for name in (LLAMA, "qwen3-8b"):
        yield from _against_liger(runner, name, Setup(name), 1.1, most_memory=1.0)


def other_models(runner: Runner) -> Iterator[Bar]:
    for name in ("gemma2-9b", "llama3.2-1b"):
        yield from _against_liger(runner, name, Setup(name), 1.05)


def fine_tuning(runner: Runner) -> Iterator[Bar]:
    yield from _against_liger(runner, "checkpointing", Setup(LLAMA, checkpointing=True), 1.05)
    yield from _against_liger(runner, "LoRA of rank 16", Setup(LLAMA, lora_rank=16), 1.05)


def compiled_model(runner: Runner) -> Iterator[Bar]:
    case = measuring.measure(runner, Setup(LLAMA), [COMPILED, OURS_COMPILED], LONG)
    yield speed(
        f"{LLAMA} compiled, over the stock model compiled", ratio(case, OURS_COMPILED), 1.08
    )


def generation(runner: Runner) -> Iterator[Bar]:
    """Eager and greedy. The host sets the pace, so this goes by the clock on the wall."""
    stock, step = build(Setup(LLAMA), "cuda")
    ours = contenders.convert(twin(stock.eval()))
    background.wait()
    for batch in (1, 16):
        prompt = torch.randint(step.vocabulary, (batch, _PROMPT_TOKENS), device="cuda")
        theirs, own = (_generate(x, prompt, output_logits=True).logits[0] for x in (stock, ours))
        is_right = bool((own - theirs).norm() < 0.05 * theirs.norm())
        before, after = (functools.partial(_seconds, _generate, x, prompt) for x in (stock, ours))
        figure = _speed_over(before, after, rounds=7) if is_right else math.nan
        yield speed(f"generate, batch {batch}, over stock", figure, 1.1, _HOST_RATIO_MARGIN)


def accelerated(runner: Runner) -> Iterator[Bar]:
    """Two bare layers of PyTorch's, forward and backward; and products that all go back to it."""
    shape = Shape(8192, 14336, 4096)
    with torch.device("meta"):
        layers = nn.Sequential(
            nn.Linear(shape.k, shape.n, False), nn.Linear(shape.n, shape.k, False)
        )
    script = steps.training_step(layers, layers)
    x, up = steps.layer(shape)
    tensors = [x, x, up, ((shape.k, shape.n), shape.n**-0.5)]
    step = steps.Step(script, tensors, 6 * Gemm(shape).flops)
    both = {BASELINE: script, OURS: _under_accelerate(script)}
    case = measure(runner, "two layers under accelerate", shape, step, both, LONG)
    yield speed("a GEMM-bound script under accelerate, over stock", ratio(case), 1.04)

    a, b, _ = Gemm(Shape(64, 64, 64)).new_tensors()
    loop = functools.partial(_seconds, lambda: [a @ b for _ in range(_TINY_CALLS)])
    figure = _speed_over(loop, _under_accelerate(loop), rounds=31)
    yield speed("tiny products under accelerate, over stock", figure, 0.78, _HOST_RATIO_MARGIN)


def cold_start(runner: Runner) -> Iterator[Bar]:
    """In a new process, with an empty cache. The bars are for 16 cores."""
    first, stalls = _with_empty_cache(_waits)
    yield host_time("convert and the first step, in s", first, most=15)
    yield host_time(f"stalls in {_RANDOM_STEPS} steps of random lengths, in s", stalls, most=20)
    yield Bar("ResNet-50, convert and the first step, in s", _with_empty_cache(_resnet_wait))


def model_loss(runner: Runner) -> Iterator[Bar]:
    figure = convergence.final_loss(None, is_fused=True) / convergence.final_loss(None)
    yield Bar("loss after 300 steps, over the stock model's", figure, 0.995, 1.005)


def _against_liger(
    runner: Runner, title: str, setup: Setup, least: float, most_memory: float = math.inf
) -> Iterator[Bar]:
    case = measuring.measure(runner, setup, [LIGER, OURS, EAGER], LONG)
    peaks = {result.contender: result.peak_bytes for result in case.measurements}
    memory = (peaks.get(OURS) or math.nan) / (peaks.get(LIGER) or math.nan)
    yield speed(f"{title}, a step, over Liger", ratio(case), least)
    yield Bar(f"{title}, peak memory, over Liger's", memory, most=most_memory)


def _generate(model: Any, prompt: torch.Tensor, **options: bool) -> Any:
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_NEW_TOKENS,  # a slice has no token that ends a text
        do_sample=False,
        return_dict_in_generate=True,
        **options,
    )


def _under_accelerate(function: Contender) -> Contender:
    def run(*tensors: torch.Tensor) -> Any:
        with hg.accelerate():
            return function(*tensors)

    return run


def _with_empty_cache(function: Callable[[], Any]) -> Any:
    torch.cuda.empty_cache()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_cache, (cache,)) as child,
    ):
        return child.submit(function).result()


def _use_cache(folder: str) -> None:
    os.environ["HOPPER_GEMM_CACHE_DIR"] = folder


def _resnet_wait() -> float:
    from transformers import ResNetConfig, ResNetModel

    images = torch.randn(128, 224, 224, 3, dtype=torch.bfloat16, device="cuda").movedim(-1, 1)
    model: Any = ResNetModel(ResNetConfig())
    model.to(images, memory_format=torch.channels_last)
    return _seconds(lambda: hg.nn.convert(model)(images).pooler_output.sum().backward())


def _waits() -> tuple[float, float]:
    """The seconds of `convert` with the first step, and those that later steps lose to stalls."""
    model, size = build(Setup(LLAMA), "cuda")
    tokens = torch.randint(size.vocabulary, (size.batch, size.length), device="cuda")
    step = contenders.Step(model, model)
    first = _seconds(lambda: (contenders.convert(model), step(tokens)))
    lengths = random.Random(0).choices(range(_SHORTEST, size.length + 1), k=_RANDOM_STEPS)
    batches = [tokens[:, :length].contiguous() for length in lengths]
    # cuDNN's attention prepares anew for each length, which is no stall of ours.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        cold, warm = (_seconds(lambda: list(map(step, batches))) for _ in range(2))
    return first, cold - warm


def _speed_over(theirs: Callable[[], float], ours: Callable[[], float], rounds: int) -> float:
    """Of two functions that time themselves: the median of interleaved rounds."""
    return statistics.median(theirs() / ours() for _ in range(rounds))


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start
