"""The plain loss's kernel, against the general objective in PyTorch."""

import itertools
import math

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.ops.classifier.objective import Classes, Objective, Settings, Statistics
from hopper_gemm.ops.classifier.running_loss import GeneralLoss, PlainLoss
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.classifier.softmax import PlainLossSpec
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import BF16, assert_same
from tests.ops.classifier.losses import IGNORED, targets

VOCAB = 1003
REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum"])


def random_statistics(tokens):
    return Statistics(*(8 * torch.randn(tokens, device="cuda") for _ in range(2)))


def slopes_and_loss(loss, statistics, bounds):
    chunks = itertools.starmap(slice, itertools.pairwise(bounds))
    slopes = [loss.add(Statistics(statistics.target[x], statistics.others[x]), x) for x in chunks]
    return [x[:2] for x in slopes], loss.result()


def assert_agree(target, statistics, bounds, reduction, ignore_index=IGNORED):
    settings = Settings(reduction, ignore_index, 0.0)
    general = GeneralLoss(Objective(target, Classes.of(target, VOCAB, None), None, settings))
    got, again = (
        slopes_and_loss(PlainLoss(target, VOCAB, settings), statistics, bounds) for _ in range(2)
    )
    want = slopes_and_loss(general, statistics, bounds)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-36, equal_nan=True)
    assert_same(again, got)


@pytest.mark.gpu
@REDUCTIONS
@pytest.mark.parametrize("bounds", [(0, 1), (0, 33, 1057, 1058), (0, 8192), (0, 9000, 70001)])
@pytest.mark.parametrize("ignore_index", [IGNORED, 0, 2**32])
def test_chunks_of_any_length(reduction, bounds, ignore_index):
    target = targets(bounds[-1:], VOCAB, "cuda")
    target[target == IGNORED] = ignore_index
    assert_agree(target, random_statistics(len(target)), bounds, reduction, ignore_index)


@pytest.mark.gpu
@REDUCTIONS
@pytest.mark.parametrize("odd", [IGNORED, -5, VOCAB, 2**32 + 1])
@pytest.mark.parametrize("where", [slice(2000, 2001), slice(None)], ids=["one", "all"])
def test_targets_that_are_ignored_or_out_of_range(reduction, odd, where):
    target, statistics = targets((2101,), VOCAB, "cuda"), random_statistics(2101)
    target[where], statistics.target[where] = odd, -math.inf
    assert_agree(target, statistics, (0, 1024, 2101), reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("odds", [-math.inf, -200, -40, -17, 0, 21, 200, math.inf, math.nan])
@pytest.mark.parametrize("target", [0, IGNORED])
def test_extreme_odds(odds, target):
    others = torch.full((1,), float(odds), device="cuda")
    statistics = Statistics(torch.zeros_like(others), others)
    assert_agree(torch.full((1,), target, device="cuda"), statistics, (0, 1), "sum")


@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({}, 2),
        ({"reduction": "sum", "softcap": 3.0, "temperature": 0.7, "return_argmax": True}, 2),
        ({"label_smoothing": 0.1}, 0),
        ({"z_loss": 0.01}, 0),
        ({"weight": torch.empty(50257, device="meta")}, 0),
        ({"token_weight": torch.empty(8192, device="meta")}, 0),
    ],
)
def test_only_a_plain_loss_takes_the_kernel_and_once_a_chunk(options, launches):
    x, weight = (
        torch.empty(rows, 768, dtype=BF16, device="meta", requires_grad=True)
        for rows in (8192, 50257)
    )
    with rehearsing(H100) as kernels:
        hg.linear_cross_entropy(x, weight, x.new_empty(8192, dtype=torch.long), **options)
    assert kernels.count(PlainLossSpec()) == launches
