"""The bars of the fused classifier."""

import functools
import math
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors
from perf import heads, peers, steps
from perf.bar import COMPILED, OURS, SPEED_MARGIN, Bar, measure, ratio, speed

SMALL, LARGE = Shape(8192, 50257, 768), Shape(8192, 128256, 4096)
FLOOR, LEAN, LONG = "three cuBLAS GEMMs", "ours in 128 MiB", "ours on 10x the tokens"
EAGER = "ours outside a graph"
_MIB = 2**20


def classifier(runner: Runner) -> Iterator[Bar]:
    yield from _on_logits(runner, 50257, 50304, 0.95)
    yield from _on_logits(runner, 128256, 128256, 0.9)
    yield from _head(runner, SMALL, {OURS: (0.95, 570), EAGER: (0.97, 570)})
    yield from _head(runner, LARGE, {OURS: (1.0, 3200), LEAN: (0.72, 1350)})


def rivals(runner: Runner) -> Iterator[Bar]:
    """Outside a graph, since some read back to the host. Some refuse 50257, so it is padded too."""
    shapes = SMALL, Shape(SMALL.m, 50304, SMALL.k), LARGE
    ours = heads.training_step(hg.linear_cross_entropy)
    for shape in shapes:
        ours(*heads.head(shape).new_tensors())  # compiles
    others = {"eager": heads.stock_loss, COMPILED: torch.compile(heads.stock_loss, dynamic=False)}
    others |= peers.losses()
    for shape in shapes:
        contenders = {OURS: ours, **{name: heads.training_step(x) for name, x in others.items()}}
        timed = {name: Unusual(x, is_captured=False) for name, x in contenders.items()}
        workload, method = heads.head(shape), Method("sustained", 1.0, 2)
        case = measure(
            runner, "head", shape, workload, {FLOOR: heads.floor(shape), **timed}, method
        )
        tensors = workload.new_tensors()
        for name, contender in contenders.items():
            if not math.isnan(figure := ratio(case, name)):
                yield Bar(f"{_title(shape)}, {name}, over the floor", figure)
                yield Bar(
                    f"{_title(shape)}, {name}, MiB", steps.peak_bytes(contender, tensors) / _MIB
                )


def gpt2(runner: Runner) -> Iterator[Bar]:
    torch.cuda.empty_cache()
    example = Path(__file__).parent.parent / "examples/gpt2.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    print(output, file=sys.stderr)
    rows = re.findall(r"(\d+) tokens/s, (\d+) MiB, loss (\S+)", output)
    tokens, memory, loss = (float(ours) / float(stock) for stock, ours in zip(*rows, strict=True))
    yield speed("GPT-2, over the stock model", tokens, 1.08)
    yield Bar("GPT-2, peak memory, over the stock model's", memory, most=1.0)
    yield Bar("GPT-2, loss, over the stock model's", loss, 0.99, 1.01)


def _head(runner: Runner, shape: Shape, limits: dict[str, tuple[float, float]]) -> Iterator[Bar]:
    title, workload = _title(shape), heads.head(shape)
    budgets = {OURS: None, EAGER: None, LEAN: 128 * _MIB}
    contenders = {
        name: heads.training_step(
            functools.partial(hg.linear_cross_entropy, workspace_bytes=budgets[name])
        )
        for name in limits
    }
    if EAGER in contenders:
        contenders[EAGER] = Unusual(contenders[EAGER], is_captured=False)
    # Its own copy of the tokens is made from the first tensors that it is given.
    timed = {FLOOR: heads.floor(shape), **contenders, LONG: heads.repeated(contenders[OURS], 10)}
    case = measure(runner, "head", shape, workload, timed, Method("sustained", 1.6, 4))
    tensors = workload.new_tensors()
    exact = workload.expected(tensors)
    peaks = {name: steps.peak_bytes(step, tensors) / _MIB for name, step in contenders.items()}
    for name, (least, most) in limits.items():
        yield speed(f"{title}, {name}, over the floor", ratio(case, name), least)
        yield Bar(f"{title}, {name}, MiB", peaks[name], most=most)
        yield from _errors(f"{title}, {name}", contenders[name](*tensors), exact)
    yield Bar(
        f"{title}, time a token at 10x",
        ratio(case) / ratio(case, LONG) / 10,
        most=1.05,
        margin=SPEED_MARGIN,
    )
    growth = steps.peak_bytes(heads.repeated(contenders[OURS], 10), tensors) - peaks[OURS] * _MIB
    beyond = (growth - 9 * tensors[0].nbytes) / (9 * shape.m)
    yield Bar(f"{title}, bytes for each further token, beyond its gradient", beyond, most=64)


def _errors(title: str, got: Tensors, exact: Tensors) -> Iterator[Bar]:
    yield Bar(
        f"{title}, the loss's error in millionths", 1e6 * float(abs(got[0] - exact[0])), most=100
    )
    rows = [((x - y).norm(dim=1), y.norm(dim=1)) for x, y in zip(got[1:], exact[1:], strict=True)]
    in_norm = max(float(errors.norm() / norms.norm()) for errors, norms in rows)
    yield Bar(f"{title}, a gradient's error in thousandths", 1e3 * in_norm, most=4)
    worst = max(float((errors / norms).max()) for errors, norms in rows)
    yield Bar(f"{title}, its worst row's", 1e3 * worst, most=16)


def _on_logits(runner: Runner, vocab: int, padded: int, least: float) -> Iterator[Bar]:
    """It works in place, so each call gets fresh logits from a copy, whose time is taken out."""

    def classify(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        logits = logits.clone()
        hg.fused_classifier(logits, target, vocab_size=vocab)
        return logits

    copies = Unusual(lambda logits, _: logits.clone().clone(), lambda logits, _: logits.float())
    contenders: dict[str, Contender] = {"two copies": copies, OURS: classify}
    shape, workload = Shape(8192, padded, 1), heads.logits(8192, vocab, padded)
    both = ratio(
        measure(runner, "copy and classify", shape, workload, contenders, Method.of("burst", 0.2))
    )
    yield speed(f"fused_classifier, vocabulary {vocab}, over a copy", both / (2 - both), least)


def _title(shape: Shape) -> str:
    return f"head of {shape.n}x{shape.k}"
