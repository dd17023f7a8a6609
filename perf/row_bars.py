"""The bars of the row kernel: `rms_norm` and `rope` alone, beside a copy of their input."""

from collections.abc import Iterator

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from perf import steps
from perf.bar import OURS, Bar, measure, ratio, speed

Tensor = torch.Tensor

_TOKENS, _HEADS, _HEAD_SIZE = 16384, 32, 128
_WIDTH = _HEADS * _HEAD_SIZE


def rows(runner: Runner) -> Iterator[Bar]:
    tensors = [((_TOKENS, _WIDTH), 1.0), ((_WIDTH,), 1.0)]
    step = steps.Step(lambda x, weight: functional.rms_norm(x, [_WIDTH], weight), tensors, flops=0)
    yield _beside_a_copy(runner, "rms_norm", step, lambda x, w: hg.rms_norm(x, [_WIDTH], w))

    heads, table = ((_TOKENS, _HEADS, _HEAD_SIZE), 1.0), ((_TOKENS, 1, _HEAD_SIZE), 1.0)
    step = steps.Step(_stock_rope, [heads, table, table], flops=0)
    yield _beside_a_copy(runner, "rope", step, hg.rope)


def _beside_a_copy(runner: Runner, op: str, step: steps.Step, ours: Contender) -> Bar:
    copy = Unusual(lambda x, *_: x.clone(), expected=lambda x, *_: x.float())
    shape, method = Shape(_TOKENS, _WIDTH, 1), Method.of("burst", 0.1)
    case = measure(runner, op, shape, step, {"copy": copy, OURS: ours}, method)
    return speed(f"{op} on {_TOKENS}x{_WIDTH}, over a copy", ratio(case), 0.9)


def _stock_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
