"""Which functions become one call. `tests/ops/block/test_decoding.py` runs such calls on a card."""

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.gemm import joining
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime import call
from tests.helpers import BF16, assert_same, exact, integers


def two_products(x, w):
    first = hg.matmul(x, w)
    return [hg.matmul(first[:, 64:], w[64:]), first[:, :64], x]


def launches_of(function, monkeypatch):
    """How many the joined call makes, or None. The tensors are the CPU's, and nothing is run."""
    launches = []
    monkeypatch.setattr(call._Launch, "bound", lambda launch: launches.append(launch))
    tensors = [torch.empty(rows, 128, dtype=BF16) for rows in (8, 128)]
    work = joining.Work(lambda given: function(*given), tensors, None)
    return len(launches) if joining._prepare(work, H100, Settings.current()) else None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (two_products, 2),
        (lambda x, w: [hg.matmul(x + 1, w)], None),
        (lambda x, w: [hg.matmul(x, w) + 1], None),
        (lambda x, w: [hg.matmul(x, w).add_(1)], None),
        (lambda x, w: [hg.matmul(x[:, :64].add_(1), w[:64])], None),
        (lambda x, w: [hg.matmul(x, w, out=torch.empty_like(x))], None),
        (lambda x, w: [hg.matmul(w, x)], None),
    ],
    ids=["views", "before", "after", "in place", "on an input", "own memory", "an error"],
)
def test_only_views_may_come_between_the_launches(function, launches, mode, monkeypatch):
    with mode():
        assert launches_of(function, monkeypatch) == launches


@pytest.mark.gpu
def test_each_call_takes_its_own_tensors():
    def run(*tensors):
        return joining.run(joining.Work(lambda given: two_products(*given), tensors, "two"))

    inputs = [(integers(8, 128), integers(128, 128)) for _ in range(3)]
    for (x, w), (second, part, same) in zip(inputs, [run(*x) for x in inputs], strict=True):
        assert_same(part, exact(x, w)[:, :64])
        assert_same(second, exact(exact(x, w)[:, 64:], w[64:]))
        assert same is x
