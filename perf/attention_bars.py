"""The bars of attention. Each group is short, and compiles only what it runs."""

import dataclasses
import math
import statistics
import sys
from collections.abc import Iterator, Mapping

import torch
from torch.nn.attention import SDPBackend

from hopper_gemm.bench.attention import contenders
from hopper_gemm.bench.attention.arguments import CAUSAL, FULL
from hopper_gemm.bench.attention.commands import compile_ours, measure
from hopper_gemm.bench.attention.contenders import CUDNN, FLASH, OURS
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.meter import Contender, Unusual
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors, WrongResultError
from perf import steps
from perf.bar import LONG, SHORT, Bar, speed

_COPY = "copy"


def _causal(batch: int, length: int, size: int = 128) -> Attention:
    return Attention(Shape(length, length, size, batch=batch), is_causal=True)


def _training(*works: Attention) -> list[Attention]:
    return [dataclasses.replace(work, has_backward=True) for work in works]


def _both(work: Attention) -> list[Attention]:
    return [work, *_training(work)]


# Every call of ours that each group makes. `commands.kernels_of` gives their kernels.
WORKS = {
    "attention_causal": _both(CAUSAL),
    "attention_full": _both(FULL),
    "attention_short": _both(_causal(16, 1024)),
    "attention_64": _both(_causal(4, 4096, 64)),
    "attention_256": _both(dataclasses.replace(_causal(4, 4096, 256), heads=16)),
    "attention_window": _both(dataclasses.replace(_causal(1, 16384), window=1024)),
    "attention_packed": _both(dataclasses.replace(_causal(16, 4000), shortest=100)),
    "attention_decoding": [Attention(Shape(1, 8192, 128, batch=16))],
    "attention_memory": _training(*(_causal(1, length) for length in (16384, 32768, 131072))),
    "attention_error": _training(
        _causal(2, 2048),
        dataclasses.replace(_causal(2, 2048), dtype="fp16"),
        Attention(Shape(1000, 3001, 128, batch=2)),
        _causal(2, 2048, 64),
        dataclasses.replace(_causal(2, 2048, 256), heads=16),
    ),
}


def attention_causal(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_causal", {FLASH: 1.0, CUDNN: 1.08})


def attention_full(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_full", {FLASH: 1.0, CUDNN: 1.08})


# To be level with the faster of two peers is to be level with each.
def attention_short(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_short", {FLASH: 1.0, CUDNN: 1.0})


def attention_64(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_64", {FLASH: 1.0, CUDNN: 1.0})


def attention_256(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_256", {FLASH: 1.0, CUDNN: 1.0})


def attention_window(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_window", {FLASH: 1.0})


def attention_packed(runner: Runner) -> Iterator[Bar]:
    return _over_each(runner, "attention_packed", {FLASH: 1.0})


def attention_decoding(runner: Runner) -> Iterator[Bar]:
    """A copy of the keys moves as many bytes as a read of the keys and the values."""
    [work] = _compiled("attention_decoding")
    copy = Unusual(
        lambda query, key, value: key.clone(),
        expected=lambda query, key, value: work.sample(key).float(),
    )
    case = measure(runner, work, SHORT, {_COPY: copy})
    yield speed(f"{_title(work)}, over a copy's bandwidth", _over(case, _COPY), 0.85)
    for peer in case.measurements[1:-1]:
        yield Bar(f"{_title(work)}, over {peer.contender}", _over(case, peer.contender))


def attention_memory(runner: Runner) -> Iterator[Bar]:
    """What a step allocates for each token, over the same at the shortest length."""
    first, *others = _compiled("attention_memory")
    base = _bytes_per_token(first)
    yield Bar(f"{_title(first)}, KiB for each token", base / 1024)
    for work in others:
        name = f"{_title(work)}, memory for each token over that at {first.shape.m}"
        yield Bar(name, _bytes_per_token(work) / base, most=1.05)


def attention_error(runner: Runner) -> Iterator[Bar]:
    """Against float64. Each figure is the worst of the result's and the three gradients'."""
    for work in _compiled("attention_error"):
        tensors = work.new_tensors()
        exact = work.expected(tensors, torch.float64)
        ours, theirs = (
            _errors(work, contender, tensors, exact)
            for contender in (
                contenders.ours(work),
                contenders.pytorch(work, SDPBackend.FLASH_ATTENTION),
            )
        )
        figures = (ours / theirs).amax(0).tolist()
        for kind, figure in zip(("RMS", "largest"), figures, strict=True):
            yield Bar(f"{_title(work)}, {kind} error over PyTorch's flash", figure, most=2)


GROUPS = [
    *(attention_causal, attention_full, attention_short, attention_64, attention_256),
    *(attention_window, attention_packed, attention_decoding, attention_memory, attention_error),
]


def _compiled(group: str) -> list[Attention]:
    compile_ours(WORKS[group])
    return WORKS[group]


def _title(work: Attention) -> str:
    return f"{work.op}, {work.shape} {work.dtype}"


def _over_each(runner: Runner, group: str, floors: Mapping[str, float]) -> Iterator[Bar]:
    for work in _compiled(group):
        case = measure(runner, work, LONG)
        for peer, least in floors.items():
            if peer != FLASH or contenders.flash_module():
                yield speed(f"{_title(work)}, over {peer}", _over(case, peer), least)


def _over(case: Case, peer: str) -> float:
    """From the rounds, since a case has no ratios at all if its first contender failed."""
    rounds = {result.contender: result.round_seconds for result in case.measurements}
    if not (rounds.get(peer) and rounds.get(OURS)):
        return math.nan
    return statistics.median(x / y for x, y in zip(rounds[peer], rounds[OURS], strict=True))


def _bytes_per_token(work: Attention) -> float:
    """NaN if the step is wrong."""
    tensors, step = work.new_tensors(), contenders.ours(work)
    try:
        for result, expected in zip(step(*tensors), work.expected(tensors), strict=True):
            work.check(result, expected)
    except WrongResultError as error:
        print(f"{_title(work)}: {error}", file=sys.stderr)
        return math.nan
    return steps.peak_bytes(step, tensors) / work.shape.m


def _errors(
    work: Attention, contender: Contender, tensors: Tensors, exact: Tensors
) -> torch.Tensor:
    """For each result, its error's norm and its largest error. NaN if the contender fails."""
    try:
        results = contender(*tensors)
    except RuntimeError as error:
        print(f"{_title(work)}: {error}", file=sys.stderr)
        return torch.full((len(exact), 2), math.nan)
    errors = (work.sample(got) - want for got, want in zip(results, exact, strict=True))
    return torch.tensor([[float(x.norm()), float(x.abs().max())] for x in errors])
