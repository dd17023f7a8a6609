"""The losses on logits that exist."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hopper_gemm as hg
from hopper_gemm.plan.classifier.softmax import MAX_CTAS, MAX_WARPS, THREAD_VECTORS, RowPartition
from tests.helpers import BF16, CANARY, FP16, FP32, assert_same
from tests.ops.classifier.losses import IGNORED, assert_matches, targets

DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
# Within a vector; round a warp's, a CTA's and a cluster's share; past what registers hold.
VOCABS = [1, 2, 7, 8, 9, 17, 1025, 2048, 2049, 2058, 16385, 50257, 131073, 524300, 1100001]


def assert_rounded(got, want):
    limits = torch.finfo(got.dtype)
    slack = max(limits.smallest_normal * limits.eps, 1e-14)
    torch.testing.assert_close(got.double(), want, rtol=max(0.52 * limits.eps, 3e-5), atol=slack)


def assert_classifies(logits, target, dlosses=None, vocab=None, **options):
    real = logits[..., :vocab].double().flatten(0, -2).requires_grad_()
    want = functional.cross_entropy(real, target.flatten(), reduction="none")
    want.backward(torch.full_like(want, 1 / len(want)) if dlosses is None else dlosses.flatten())
    losses = hg.fused_classifier(logits, target, dlosses, vocab_size=vocab, **options)
    assert losses.dtype == FP32 and losses.shape == target.shape
    torch.testing.assert_close(losses.flatten().double(), want.detach(), rtol=2e-5, atol=1e-14)
    for got, right in [(logits, real.grad), (options.get("probs"), real.detach().softmax(1))]:
        if got is not None:
            assert_rounded(
                got.flatten(0, -2), functional.pad(right, (0, got.shape[-1] - real.shape[1]))
            )


@DTYPES
def test_a_padded_vocabulary_whose_padding_is_nan(device, dtype):
    shape = (8, 1024) if device == "cuda" and dtype == FP32 else (2, 16)
    logits = torch.randn(*shape, 50304, device=device)
    logits[:, ::3, ::1000] *= 20
    logits[..., 50257:] = math.nan
    logits = logits.to(dtype)
    assert_classifies(logits, targets(shape, 50257, device), vocab=50257)


@DTYPES
def test_every_width_alignment_and_place_of_the_target(device, dtype):
    for vocab in VOCABS if device == "cuda" else VOCABS[:8]:
        rows, start = 40 if vocab < 20000 else 9, 1 + vocab % 5
        target = torch.arange(rows, device=device)
        target = torch.where(
            target % 3 == 0, target, torch.where(target % 3 == 1, -target, target * 997)
        )
        memory = torch.full((2, rows + 2, (vocab + 7) | 1), CANARY, dtype=dtype, device=device)
        probs = torch.full_like(memory, CANARY)
        logits, own_probs = (x[0, 1:-1, start : start + vocab] for x in (memory, probs))
        logits.normal_(std=3)
        dlosses = torch.rand(rows, device=device) + 0.5
        assert_classifies(logits, target % vocab, dlosses, probs=own_probs)
        logits.fill_(CANARY), own_probs.fill_(CANARY)
        assert (memory == CANARY).all() and (probs == CANARY).all()


LAYOUTS = {
    "column-major": lambda new: new(300, 24).T,
    "stepped": lambda new: new(24, 600)[:, ::2],
    "a shifted sequence": lambda new: new(4, 7, 300)[:, :-1],
    "a slice of padded rows": lambda new: new(24, 304)[:, :301],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    logits = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device).to(BF16))
    target = targets(logits.shape[:-1], logits.shape[-1], device)
    ours, theirs = (
        lambda x, f=f: f(x.movedim(-1, 1), target, reduction="none")
        for f in (hg.cross_entropy, functional.cross_entropy)
    )
    assert_matches(ours, theirs, [logits])
    assert_classifies(logits, target, probs=torch.empty(logits.shape, dtype=BF16, device=device))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_is_pytorchs_loss(device, reduction, smoothing, is_weighted):
    for shape, dtype in [
        ((33, 1001), BF16),
        ((5, 20001), BF16),
        ((3, 11, 4, 5), FP32),
        ((9,), FP32),
    ]:
        vocab = shape[:2][-1]
        logits = (3 * torch.randn(shape, device=device) + 5).to(dtype)
        target = targets(shape[:1] + shape[2:] if len(shape) > 1 else (), vocab, device)
        weight = torch.rand(vocab, device=device) + 0.5 if is_weighted else None
        options = {"target": target, "reduction": reduction, "label_smoothing": smoothing}
        ours = functools.partial(hg.cross_entropy, weight=weight, **options)
        exact_weight = weight if weight is None else weight.double()
        exact = functools.partial(functional.cross_entropy, weight=exact_weight, **options)
        assert_matches(ours, exact, [logits])


@pytest.mark.parametrize("offset", [2.0**20, -(2.0**22)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_label_smoothing_loses_nothing_to_a_common_offset(device, offset, is_weighted):
    for vocab in (1, 9, 1001, 50257):
        logits = 3 * torch.randn(64, vocab, device=device) + offset
        logits[::2, 0] -= 1e4  # a masked class
        target = targets((64,), vocab, device)
        weight = torch.rand(vocab, device=device) + 0.5 if is_weighted else None
        options = {"reduction": "none", "label_smoothing": 0.3}
        exact_weight = weight if weight is None else weight.double()
        want = functional.cross_entropy(logits.double(), target, exact_weight, **options)
        got = hg.cross_entropy(logits, target, weight, **options)
        torch.testing.assert_close(got.double(), want, rtol=6e-7, atol=1e-7)


def test_fp16_and_very_long_rows(device):
    for vocab in (1001, 600_001):
        logits, target = torch.randn(3, vocab, device=device).half(), targets((3,), vocab, device)
        ours, exact = (
            lambda x, f=f, t=target: 1000 * f(x, t, reduction="none")
            for f in (hg.cross_entropy, functional.cross_entropy)
        )
        assert_matches(ours, exact, [logits])


def test_tiny_and_huge_losses_and_infinite_logits(device):
    logits = torch.randn(6, 20001, device=device)
    target = torch.full((6,), 77, device=device)
    logits[0, 77], logits[1, 77], logits[2, 77] = 24.2, -490, 300
    logits[3, 100:] = -math.inf
    logits[4, :77] = logits[4, 78:] = -math.inf
    logits[5] = torch.finfo(FP32).min
    want = functional.cross_entropy(logits.double(), target, reduction="none")
    assert 5e-7 < want[0] < 2e-6 and want[1] > 500
    got = hg.cross_entropy(logits, target, reduction="none")
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=1e-14)
    assert_classifies(logits, target)


def test_ignoring_every_target(device):
    logits = torch.randn(4, 10, device=device, requires_grad=True)
    target = torch.full((4,), 3, device=device)
    total, mean = (
        hg.cross_entropy(logits, target, ignore_index=3, reduction=x) for x in ("sum", "mean")
    )
    assert total == 0 and mean.isnan()
    assert not any(torch.autograd.grad(loss, logits)[0].any() for loss in (total, mean))
    assert (
        not hg.fused_classifier(logits.detach(), target, ignore_index=3).any() and not logits.any()
    )


@pytest.mark.parametrize("wrong", [-5, 10, 2**32 + 1])
def test_a_target_out_of_range_gives_nan(device, wrong):
    logits = torch.randn(3, 10, device=device, requires_grad=True)
    target, weight = torch.tensor([1, wrong, IGNORED], device=device), torch.ones(10, device=device)
    losses = hg.cross_entropy(logits, target, weight, reduction="none")
    losses.sum().backward()
    for each in (
        losses,
        logits.grad[:, 0],
        hg.fused_classifier(logits.detach(), target),
        logits[:, 0],
    ):
        assert each.isnan().tolist() == [False, True, False]


def test_no_rows(device):
    logits = torch.empty(0, 10, device=device, requires_grad=True)
    target = torch.empty(0, dtype=torch.long, device=device)
    hg.cross_entropy(logits, target, reduction="sum").backward()
    assert hg.cross_entropy(logits, target).isnan() and logits.grad.shape == (0, 10)
    assert hg.fused_classifier(logits.detach(), target).shape == (0,)


def test_the_logits_stay_unless_in_place_is_asked_for(device):
    leaf, target = (
        torch.randn(8, 1001, device=device, requires_grad=True),
        targets((8,), 1001, device),
    )
    logits = leaf.clone()
    loss = hg.cross_entropy(logits, target)
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(logits, leaf) and torch.equal(first, second)
    loss = hg.cross_entropy(logits, target, inplace=True)
    [grad] = torch.autograd.grad(loss, logits, retain_graph=True)
    assert grad.data_ptr() == logits.data_ptr() and torch.equal(grad, first)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_in_place_under_checkpointing_spares_logits_that_another_node_needs(device):
    x, target = torch.randn(8, 11, device=device), targets((8,), 11, device)

    def ours(x):
        return checkpoint(
            lambda y: hg.cross_entropy(y.tanh(), target, inplace=True), x, use_reentrant=False
        )

    assert_matches(ours, lambda x: functional.cross_entropy(x.tanh(), target), [x])


def test_what_else_pytorch_takes():
    arguments = torch.randn(5), torch.tensor([3])
    got, want = (
        f(*arguments, ignore_index=np.int64(2))
        for f in (hg.cross_entropy, functional.cross_entropy)
    )
    torch.testing.assert_close(got, want)


def test_compiled(device):
    def both(logits, target):
        scratch = logits.detach() * 1
        losses = hg.fused_classifier(scratch, target)
        return hg.cross_entropy(logits, target, label_smoothing=0.1, inplace=True), losses, scratch

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (8, 13):
        logits = torch.randn(rows, 1001, device=device).to(BF16).requires_grad_()
        target = targets((rows,), 1001, device)
        got, want = (function(logits.clone(), target) for function in (compiled, both))
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(each[0], logits) for each in (got, want)))
    operators = torch.ops.hopper_gemm
    torch.library.opcheck(operators.softmax_summary, (logits, target, None, True, False))
    torch.library.opcheck(
        operators.fused_classifier, (logits.detach(), target, None, None, 1001, -100)
    )


@pytest.mark.gpu
def test_in_a_graph():
    logits, target = torch.zeros(8, 50257, device="cuda", dtype=BF16), targets((8,), 50257, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = (
            hg.cross_entropy(logits, target, reduction="none"),
            hg.fused_classifier(logits, target),
        )
    want = functional.cross_entropy(logits.normal_().float(), target, reduction="none")
    graph.replay()
    torch.testing.assert_close(results, (want, want))


@pytest.mark.gpu
def test_the_last_rows_of_more_than_two_to_the_31_logits():
    logits = torch.empty(16896, 128256, device="cuda", dtype=BF16).normal_()
    target = targets((16896,), 128256, "cuda")
    last = logits[-8:].double().requires_grad_()
    want = functional.cross_entropy(last, target[-8:], reduction="none")
    want.sum().backward()
    separate = hg.cross_entropy(logits, target, reduction="none")
    for losses in (separate, hg.fused_classifier(logits, target, torch.ones_like(separate))):
        torch.testing.assert_close(losses[-8:], want.float())
    assert_rounded(logits[-8:], last.grad)


@given(st.integers(1, 2**24), st.sampled_from([("bfloat16", 8), ("float32", 4)]))
def test_a_partition_holds_its_row(vocab, kind):
    ctas, warps, iterations, _ = RowPartition.of(vocab, kind[0])
    assert ctas <= MAX_CTAS and warps <= MAX_WARPS
    assert ctas * warps * iterations * 32 * THREAD_VECTORS * kind[1] >= vocab
    assert iterations == 1 or vocab * 16 // kind[1] > 2**20


X, T = torch.zeros(4, 10), torch.zeros(4, dtype=torch.long)
MISTAKES = [
    (lambda: hg.cross_entropy(X.double(), T), NotImplementedError, "logits is torch.float64"),
    (lambda: hg.cross_entropy(X, X), NotImplementedError, "class probabilities"),
    (lambda: hg.cross_entropy(X, T[:3]), ValueError, r"target is \(3,\)"),
    (lambda: hg.cross_entropy(X, T.to("meta")), RuntimeError, "target is on meta"),
    (lambda: hg.cross_entropy(X, T, X[0, :9]), RuntimeError, r"weight is \(9,\)"),
    (lambda: hg.cross_entropy(X, T, X[0].clone().requires_grad_()), RuntimeError, "weight.detach"),
    (lambda: hg.cross_entropy(X, T, reduction="max"), ValueError, "reduction is 'max'"),
    (lambda: hg.cross_entropy(X, T, label_smoothing=1.5), RuntimeError, "label_smoothing is 1.5"),
    (lambda: hg.cross_entropy(X[:, :0], T), RuntimeError, "logits has 0 classes"),
    (lambda: hg.fused_classifier(X, T, vocab_size=11), ValueError, "vocab_size is 11"),
    (lambda: hg.fused_classifier(X, T, X[0]), RuntimeError, r"dlosses is \(10,\)"),
    (lambda: hg.fused_classifier(X, T, probs=X), RuntimeError, "probs is logits"),
    (lambda: hg.fused_classifier(X, T, probs=X.half()), RuntimeError, "empty_like"),
    (lambda: hg.fused_classifier(X[:1].expand(4, 10), T), RuntimeError, "logits is expanded"),
    (lambda: hg.fused_classifier(X.clone().requires_grad_(), T), RuntimeError, "logits.detach"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_mistake_is_named_and_changes_nothing(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not X.any()
