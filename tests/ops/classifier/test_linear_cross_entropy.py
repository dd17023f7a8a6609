"""The loss that is fused with its layer, by each of its three routes."""

import functools
import inspect
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm.gemm import engine, memo, planning
from hopper_gemm.ops.classifier import shards, statistics
from hopper_gemm.ops.classifier.head import Gradients, Head, Measured, Wanted
from hopper_gemm.ops.classifier.objective import Classes, Objective, Settings, Statistics
from hopper_gemm.ops.classifier.tokens import scratch_matrix
from hopper_gemm.plan.card import H200
from hopper_gemm.plan.classifier.route import AHEAD, KEEP, RECOMPUTE, Sizes
from hopper_gemm.plan.gemm import planner, tilings
from tests.helpers import BF16, FP16, FP32, assert_same, error
from tests.ops.classifier.losses import (
    IGNORED,
    assert_gradient,
    assert_matches,
    exact_linear_loss,
    layer,
    targets,
)

TOKENS, VOCAB, WIDTH = 2101, 1003, 72
ROUTES = pytest.mark.parametrize("route", [KEEP, AHEAD, RECOMPUTE])
OPTIONS = {
    "linear_bias": lambda new: new(VOCAB),
    "weight": lambda new: new(VOCAB).abs() + 0.5,
    "token_weight": lambda new: new(TOKENS).clamp(min=-0.5) + 0.5,
    "label_smoothing": lambda new: 0.1,
    "softcap": lambda new: 3.0,
    "z_loss": lambda new: 0.01,
    "temperature": lambda new: 0.7,
    "return_log_probs": lambda new: True,
    "return_entropy": lambda new: True,
    "return_argmax": lambda new: True,
}
SHAPING = list(OPTIONS)[:7]


def budget_for(route, dtype=BF16):
    """Each gives several chunks, at the default sizes."""
    scale = 8 if dtype == FP32 else 1
    budget = {KEEP: 8 << 20, AHEAD: 2500 << 10, RECOMPUTE: 1 << 20}[route] * scale
    assert Sizes.of(TOKENS, VOCAB, WIDTH, dtype.itemsize, budget).route(True, True) == route
    return budget


def assert_right(x, weight, target, /, trains=None, function=hg.linear_cross_entropy, **options):
    bias = options.pop("linear_bias", None)

    def bound(loss):
        return lambda x, w, b=None: loss(x, w, target, linear_bias=b, **options)

    tensors = [x, weight] if bias is None else [x, weight, bias.to(x.dtype)]
    return assert_matches(bound(function), bound(exact_linear_loss), tensors, trains)


def run(device, route, names, dtype=BF16, **options):
    options |= {name: OPTIONS[name](lambda n: torch.randn(n, device=device)) for name in names}
    tensors = layer(TOKENS, VOCAB, WIDTH, device, dtype)
    return assert_right(*tensors, workspace_bytes=budget_for(route, dtype), **options)


@ROUTES
@pytest.mark.parametrize("name", [None, *OPTIONS])
def test_each_option(device, route, name):
    run(device, route, [name] if name else [])


@ROUTES
@pytest.mark.parametrize("without", ["softcap", "label_smoothing", "nothing"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_options_together(device, route, without, reduction):
    extras = list(OPTIONS)[7:] if without == "nothing" else ["return_argmax"]
    run(device, route, [x for x in SHAPING if x != without] + extras, reduction=reduction)


@pytest.mark.cardless
@ROUTES
def test_every_combination(route):
    for chosen in itertools.product([False, True], repeat=len(SHAPING)):
        run("cpu", route, list(itertools.compress(SHAPING, chosen)), FP32)


@ROUTES
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_other_dtypes(device, route, dtype):
    run(device, route, ["linear_bias"], dtype, reduction="sum")


@ROUTES
@pytest.mark.parametrize(
    "trains", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_frozen_tensors_cost_no_gemm(device, route, trains):
    with FlopCounterMode(display=False) as counter:
        run(device, route, ["linear_bias"], trains=trains)
    ours = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "head" in str(op))
    recomputes = Sizes.of(TOKENS, VOCAB, WIDTH, 2, budget_for(route)).route(True, trains[1])
    assert ours == (1 + sum(trains[:2]) + (recomputes == RECOMPUTE)) * 2 * TOKENS * VOCAB * WIDTH


@ROUTES
def test_the_gemms_that_run(route, monkeypatch):
    flops, multiply = [], engine.reference

    def counted(request, results):
        flops.append(request.a.data.numel() * request.b.data.shape[1])
        return multiply(request, results)

    monkeypatch.setattr(engine, "reference", counted)
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, "cpu")
    loss = functools.partial(hg.linear_cross_entropy, workspace_bytes=budget_for(route))

    def gemms():
        count = sum(flops) / (TOKENS * VOCAB * WIDTH)
        flops.clear()
        return count

    loss(x, weight.requires_grad_(), target).backward()
    assert gemms() == 2 + (route == RECOMPUTE)
    loss(x.requires_grad_(), weight, target).backward()
    assert gemms() == 3 + (route == RECOMPUTE)
    with torch.no_grad():
        assert not loss(x, weight, target).requires_grad and gemms() == 1
        bias = torch.zeros(VOCAB, dtype=BF16).index_fill(0, torch.tensor(0), -math.inf)
        loss(x, weight, target.where(target != 0, 1), linear_bias=bias)
        assert gemms() == 1  # a banned class does not make an ignored row look out of range


@pytest.mark.parametrize("size", [(1, 1003, 72), (9, 50257, 72), (300, 9, 75), (131, 2, 1)])
@pytest.mark.parametrize("budget", [None, 1])
def test_small_and_odd_sizes(device, size, budget):
    assert_right(*layer(*size, device), workspace_bytes=budget, return_argmax=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", tilings.TILINGS + tilings.FILLING_TILINGS, ids=str)
def test_under_every_tiling(tiling, monkeypatch):
    config = hg.Config.parse(f"{tiling},stream_k=true".removeprefix("default,"))
    monkeypatch.setattr(planner, "choose", lambda *_: config)
    memo.forget()
    try:
        x, weight, target = layer(2101, 5003, 200, "cuda")
        x[5] *= 60  # so that the second pass runs
        assert_right(x, weight, target, trains=[True, False], return_argmax=True)
    finally:
        memo.forget()


def test_leading_dimensions_and_strides(device):
    x, weight, target = layer(4 * 34, VOCAB, WIDTH, device)
    x, target = x.view(4, 34, WIDTH)[:, :-1], target.view(4, 34)[:, 1:]

    def exact(x, w):
        return exact_linear_loss(x.flatten(0, 1), w, target.flatten(), reduction="none").view(4, 33)

    ours = functools.partial(hg.linear_cross_entropy, target=target.int(), reduction="none")
    assert_matches(ours, exact, [x, weight.T.contiguous().T])
    one = functools.partial(hg.linear_cross_entropy, target=target[0, 1], reduction="none")
    assert_matches(
        one, lambda x, w: exact_linear_loss(x[None], w, target[0, 1:2]), [x[0, 0], weight]
    )


def test_a_k_dimensional_weight(device):
    x, weight, _ = layer(33, 50 * 6, WIDTH, device, FP32)
    target, bias = targets((33, 2, 3), 50, device), torch.randn(50, 2, 3, device=device)

    def exact(x, w, b):
        logits = functional.linear(x, w.flatten(0, 2), b.flatten()).view(33, 50, 2, 3)
        return functional.cross_entropy(logits, target, reduction="none")

    def ours(x, w, b):
        return hg.linear_cross_entropy(x, w, target, linear_bias=b, reduction="none")

    assert_matches(ours, exact, [x, weight.view(50, 2, 3, WIDTH), bias])


def test_no_tokens_no_features_and_one_class(device):
    x, weight, target = (each.detach() for each in layer(5, 7, 8, device))
    weight.requires_grad_()
    hg.linear_cross_entropy(x[:0], weight, target[:0], reduction="sum").backward()
    assert hg.linear_cross_entropy(x[:0], weight, target[:0]).isnan() and not weight.grad.any()
    assert hg.linear_cross_entropy(x[:, :0], weight[:, :0], target).item() == pytest.approx(
        math.log(7)
    )
    assert hg.linear_cross_entropy(x, weight[:1], 0 * target) < 1e-18


@ROUTES
def test_ignoring_every_target(device, route):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    leaves = x.requires_grad_(), weight.requires_grad_()
    ways = {"ignore_index": 3}, {"token_weight": torch.zeros(TOKENS, device=device)}
    for arguments, z_loss in itertools.product(ways, (0.0, 0.1)):
        options = {"z_loss": z_loss, "workspace_bytes": budget_for(route), **arguments}
        total, mean = (
            hg.linear_cross_entropy(*leaves, target.fill_(3), reduction=name, **options)
            for name in ("sum", "mean")
        )
        assert total == 0 and mean.isnan()
        assert not any(g.any() for loss in (total, mean) for g in torch.autograd.grad(loss, leaves))


@ROUTES
@pytest.mark.parametrize("wrong", [-5, VOCAB, 2**32 + 1])
def test_a_target_out_of_range_gives_nan(device, route, wrong):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    target[2000] = wrong
    x.requires_grad_(), weight.requires_grad_()
    options = {"workspace_bytes": budget_for(route)}
    assert hg.linear_cross_entropy(x, weight, target, **options).isnan()
    loss = hg.linear_cross_entropy(x, weight, target, reduction="sum", **options)
    loss.backward()
    assert loss.isnan() and x.grad.isnan().any(1).nonzero().tolist() == [[2000]]
    _, log_probs = hg.linear_cross_entropy(x, weight, target, return_log_probs=True)
    assert log_probs.isnan().nonzero().tolist() == [[2000]]


@ROUTES
def test_tiny_and_huge_losses_and_infinite_logits(device, route):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    target = target.where(target == IGNORED, target % 800 + 1)
    own = weight[target].float()
    for tokens, logit in [
        (slice(2, 700, 7), 34),
        (slice(3, 700, 7), 150),
        (slice(2004, 2009), -400),
    ]:
        x[tokens] = (logit * own / own.square().sum(1, keepdim=True))[tokens].to(BF16)
    bias = torch.zeros(VOCAB, device=device, dtype=BF16)
    bias[0] = bias[801:] = -math.inf
    want = exact_linear_loss(x.double(), weight.double(), target, bias.double(), reduction="none")
    assert ((want > 1e-7) & (want < 1e-5)).any() and want.max() > 500
    options = {"linear_bias": bias, "workspace_bytes": budget_for(route)}
    got = hg.linear_cross_entropy(x, weight, target, reduction="none", **options)
    torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-14)
    _, (grad, *_) = assert_right(x, weight, target, **options)
    assert grad[(want > 1e-12) & (want < 1e-5)].any(1).all()
    assert_right(x, weight, target, return_entropy=True, **options)


def test_a_gradient_that_reaches_the_target_alone(device):
    x, weight, target = layer(TOKENS, 131, WIDTH, device)

    def ours(x, w):
        head = Head(w, None, None, 0.0, 1.0)
        return statistics.measure(x, head, target.abs(), Wanted(), True, 1 << 30).statistics.target

    assert_matches(ours, lambda x, w: (x * w[target.abs()]).sum(1), [x, weight])


@ROUTES
@pytest.mark.parametrize("upstream", [1, 3])
def test_backward_twice(device, route, upstream):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    leaves = x.requires_grad_(), weight.requires_grad_()
    loss = upstream * hg.linear_cross_entropy(
        *leaves, target, z_loss=0.01, workspace_bytes=budget_for(route)
    )
    first = [x.clone() for x in torch.autograd.grad(loss, leaves, retain_graph=True)]
    assert_same(list(torch.autograd.grad(loss, leaves)), first)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_mean_is_as_accurate_when_recomputed(device, dtype):
    # 1/1020 is as far as can be from a bf16, and a probability over 1020 underflows in fp16.
    x, weight, _ = layer(1020, 8192, WIDTH, device, dtype)
    target = targets((1020,), 8192, device, ignores=False)
    assert_right(x * (4 if dtype == FP16 else 0.25), weight / 4, target, workspace_bytes=1 << 20)


@ROUTES
def test_smoothing_that_nearly_cancels_the_softmax(device, route):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    assert_right(x + 1, weight / 64, target, label_smoothing=0.9, workspace_bytes=budget_for(route))


def test_meta_tensors_give_shapes():
    x, weight = (torch.empty(rows, 8, device="meta", requires_grad=True) for rows in (5, 7))
    hg.linear_cross_entropy(x, weight, torch.empty(5, dtype=torch.long, device="meta")).backward()
    assert (x.grad.shape, weight.grad.shape) == ((5, 8), (7, 8))


def test_many_chunks_are_as_accurate_as_one(device):
    x, weight, target = layer(65536, 256, WIDTH, device)
    exact = weight.double().requires_grad_()
    exact_linear_loss(x.double(), exact, target).backward()
    errors = []
    for budget in (None, 800 << 10):
        loss = hg.linear_cross_entropy(x, weight.requires_grad_(), target, workspace_bytes=budget)
        errors.append(error(torch.autograd.grad(loss, weight)[0], exact.grad))
    sizes = Sizes.of(65536, 256, WIDTH, 2, budget)
    assert sizes.route(True, True) == AHEAD and len(sizes.tokens_ahead(True)) == 64
    assert errors[1] < 1.1 * errors[0] < 4e-3


@pytest.mark.parametrize("keeps", [False, True])
def test_shards_taken_in_turn(device, keeps):
    x, weight, target = layer(300, VOCAB, WIDTH, device)
    firsts = [0, 256, 257, 700]
    want = Wanted(total=True, entropy=not keeps, argmax=True)
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "return_entropy": want.entropy}

    def sharded(x, w):
        wide = x.float()  # so that the shards' gradients are added in fp32
        parts = [
            statistics.measure(
                wide.to(BF16), Head(own, None, None, 0.0, 1.0), target - first, want, keeps, 1 << 30
            )
            for first, own in zip(firsts, w.tensor_split(firsts[1:]), strict=True)
        ]
        whole, argmax = shards.merge(parts, torch.tensor(firsts, device=device))
        classes, settings = Classes.of(target, VOCAB, None), Settings("mean", IGNORED, 0.1, 0.01)
        loss = Objective(target, classes, None, settings).loss(whole)
        return loss, *([whole.whole_entropy()] if want.entropy else []), argmax

    exact = functools.partial(exact_linear_loss, target=target, return_argmax=True, **options)
    assert_matches(sharded, exact, [x, weight])


@ROUTES
def test_compiled(device, route):
    torch.compiler.reset()
    compiled = torch.compile(
        hg.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    run(device, route, ["linear_bias", "z_loss", "return_argmax"], function=compiled)


@pytest.mark.parametrize("keeps", [False, True])
def test_opcheck(device, keeps):
    x, weight, target = layer(40, 128, WIDTH, device)
    head = x.requires_grad_(), weight.requires_grad_(), None, None, target
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    operator, options = torch.ops.hopper_gemm.head_statistics, (False, False, False, keeps, 1 << 20)
    torch.library.opcheck(operator, (*head, 0.0, 1.0, *options))
    options = None, 0.0, 1.0, "mean", -100, 0.0, 0.0, 1 << 20, keeps, [True, keeps, False]
    torch.library.opcheck(torch.ops.hopper_gemm.head_loss, (*head, *options), test_utils=checks)


@ROUTES
def test_autocast_and_checkpointing(device, route):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    loss = functools.partial(hg.linear_cross_entropy, workspace_bytes=budget_for(route))
    narrow, wide = (
        [each.detach().to(dtype).requires_grad_() for each in (x, weight)] for dtype in (BF16, FP32)
    )
    want = loss(*narrow, target)
    with torch.autocast(device, BF16):
        got = checkpoint(loss, *wide, target, use_reentrant=False)
    assert_same(got, want)
    grads = torch.autograd.grad(want, narrow)
    assert_same(list(torch.autograd.grad(got, wide)), [grad.float() for grad in grads])


@pytest.mark.gpu
@ROUTES
def test_a_graph_repairs_rows_that_overflow_only_in_a_replay(route):
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, "cuda")

    def step():
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        loss = hg.linear_cross_entropy(*leaves, target, workspace_bytes=budget_for(route))
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for factor in (1, 64, 1 / 64):
        x[::100] *= factor
        graph.replay()
        assert_same(results, step())
        assert all(each.isfinite().all() for each in results)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [5 << 30, None, 128 << 20])
def test_the_last_of_more_than_two_to_the_31_logits_within_the_budget(budget):
    x, weight, target = layer(16896, 128256, 64, "cuda")
    target[:-64] = IGNORED
    leaves = x.requires_grad_(), weight.requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grads = torch.autograd.grad(
        hg.linear_cross_entropy(*leaves, target, workspace_bytes=budget), leaves
    )
    extra = torch.cuda.max_memory_allocated() - before - x.nbytes - weight.nbytes
    assert extra <= (budget or 480 << 20) + (32 << 20)
    exact = x.detach()[-64:].double().requires_grad_(), weight.detach().double().requires_grad_()
    want = torch.autograd.grad(exact_linear_loss(*exact, target[-64:]), exact)
    assert_gradient(grads[0][-64:], want[0])
    assert_gradient(grads[1], want[1])


@pytest.mark.parametrize(("tokens", "cuts"), [(4096, False), (256, True)])
def test_a_gradients_gemm_takes_a_workspace_only_for_a_large_gain(tokens, cuts, monkeypatch):
    plans = []

    def plan(request):
        plans.append(planning.plan_for(planning.problem_of(request), None, H200))

    monkeypatch.setattr("hopper_gemm.gemm.engine.run", plan)
    x, weight = (torch.empty(rows, 768, dtype=BF16, device="meta") for rows in (tokens, 50257))
    each = x.new_empty(tokens, dtype=FP32)
    slopes, into = Statistics(each, each, None, None), Gradients(x, weight.float(), None)
    Head(weight, None, None, 0, 1).differentiate(
        x, scratch_matrix(x, tokens, 50257), Measured(slopes, each, each), slopes, into
    )
    assert [plan.workspace_bytes > 0 for plan in plans] == [cuts, False]


@given(st.integers(1, 10**6), st.integers(1, 300_000), st.integers(1, 8192), st.integers(1, 2**33))
def test_chunks_cover_everything_once(tokens, vocab, width, budget):
    sizes = Sizes.of(tokens, vocab, width, 2, budget)
    cuts = [(sizes.tokens_to_measure(2), tokens), (sizes.classes_to_recompute(True), vocab)]
    for chunks, size in [*cuts, (sizes.tokens_ahead(True), tokens)]:
        assert [0] + [x.stop for x in chunks] == [x.start for x in chunks] + [size]
        assert all(0 < x.stop - x.start <= chunks[0].stop for x in chunks)
    if sizes.route(True, True) == AHEAD:
        assert 2 * vocab * (sizes.tokens_ahead(True)[0].stop + width) <= budget


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="needs torch 2.13")
def test_the_signatures_and_the_state_dict_are_pytorchs():
    pairs = [
        (hg.linear_cross_entropy, functional.linear_cross_entropy),
        (hg.nn.LinearCrossEntropyLoss, torch.nn.LinearCrossEntropyLoss),
    ]
    for pair in pairs:
        ours, theirs = (
            [(x.name, x.kind, x.default) for x in inspect.signature(each).parameters.values()]
            for each in pair
        )
        assert ours[: len(theirs)] == theirs
    options = {"out_features": (3,), "bias": True, "weight": torch.rand(7), "label_smoothing": 0.1}
    ours, theirs = (module(8, 7, **options) for module in pairs[1])
    ours.load_state_dict(theirs.state_dict())
    x, target = torch.randn(5, 8), targets((5, 3), 7, "cpu")
    torch.testing.assert_close(ours(x, target), theirs(x, target))


def test_the_module(device):
    options = {"softcap": 3.0, "z_loss": 0.01, "temperature": 0.7, "reduction": "sum"}
    module = hg.nn.LinearCrossEntropyLoss(WIDTH, VOCAB, device=device, dtype=BF16, **options)
    x, weight, target = layer(TOKENS, VOCAB, WIDTH, device)
    module.linear.weight = torch.nn.Parameter(weight)
    want = hg.linear_cross_entropy(x, module.linear.weight, target, return_argmax=True, **options)
    assert_same(module(x, target, return_argmax=True), want)


X, W, T = torch.zeros(4, 8), torch.zeros(10, 8), torch.zeros(4, dtype=torch.long)
MISTAKES = [
    ({"input": [1.0]}, TypeError, "input is a list"),
    (
        {"input": X.half()},
        RuntimeError,
        "input is torch.float16 and linear_weight is torch.float32",
    ),
    ({"linear_weight": W.T}, RuntimeError, r"linear_weight is \(8, 10\)"),
    ({"linear_weight": W[:0]}, RuntimeError, "linear_weight has 0 classes"),
    ({"linear_bias": X[0]}, RuntimeError, r"linear_bias is \(8,\)"),
    ({"target": T[:, None]}, ValueError, r"target is \(4, 1\)"),
    ({"token_weight": X[0]}, RuntimeError, r"token_weight is \(8,\)"),
    ({"ignore_index": 0.5}, TypeError, "ignore_index is a float"),
    ({"softcap": 0}, ValueError, "softcap is 0"),
    ({"temperature": math.nan}, ValueError, "temperature is nan"),
    ({"z_loss": -1}, ValueError, "z_loss is -1"),
    ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes is a float"),
]


@pytest.mark.parametrize(("wrong", "error", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_mistake_is_named(wrong, error, message):
    with pytest.raises(error, match=message):
        hg.linear_cross_entropy(**{"input": X, "linear_weight": W, "target": T, **wrong})


def test_a_second_derivative_is_refused():
    x = X.clone().requires_grad_()
    for loss in (hg.linear_cross_entropy(x, W, T), hg.cross_entropy(x, T)):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(loss, x, create_graph=True)
