"""`addmm` and `linear`."""

import math

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.gemm import engine
from tests.helpers import (
    BF16,
    FORMULAS,
    FP16,
    FP32,
    assert_as_accurate,
    assert_same,
    error,
    exact,
    integers,
    operands,
    with_gradients,
)


def assert_exact_with_gradients(ours, theirs, tensors):
    wanted = with_gradients(theirs, tensors, torch.float64)
    for got, want in zip(with_gradients(ours, tensors), wanted, strict=True):
        assert_same(got, want.to(got.dtype))


@pytest.mark.parametrize("shape", [(40, 48), (48,), (40, 1), ()])
def test_addmm_broadcasts_its_input(device, shape):
    tensors = integers(1, *shape, device=device)[0], *operands(40, 48, 24, device=device)
    assert_exact_with_gradients(
        lambda *x: hg.addmm(*x, beta=-2, alpha=0.5),
        lambda *x: torch.addmm(*x, beta=-2, alpha=0.5),
        tensors,
    )


@pytest.mark.parametrize("into_out", [False, True])
def test_a_zero_factor_ignores_nan(device, into_out):
    a, b = operands(40, 48, 24, device=device)
    nans, c = a.new_full((40, 48), math.nan), integers(40, 48, device=device)
    out = nans.clone() if into_out else None
    assert_same(hg.addmm(nans, a, b, beta=0, out=out), exact(a, b))
    assert_same(hg.addmm(c, a * math.nan, b, alpha=0, beta=2, out=out), 2 * c)


def test_an_empty_k_leaves_the_other_term(device):
    a, b = operands(40, 48, 0, device=device)
    c = integers(48, device=device)
    assert_same(hg.addmm(c, a, b, beta=3), 3 * c.expand(40, 48))
    assert_same(hg.linear(a, b.T, c), c.expand(40, 48))


@pytest.mark.parametrize("sizes", [(2600, 2312, 72), (264, 272, 8200)])
def test_addmm_accumulates_in_place_in_fp32(device, sizes):
    a, b = operands(*sizes, device=device)
    total = integers(*sizes[:2], device=device, dtype=FP32)
    want = total + exact(a, b, FP32)
    assert hg.addmm(total, a, b, out=total, out_dtype=FP32) is total
    assert_same(total, want)


@pytest.mark.parametrize(
    "shapes",
    [
        [(24, 40), (48, 40), (48,)],
        [(2, 3, 24, 40), (48, 40), (48,)],
        [(2, 24, 40), (48, 40)],
        [(40,), (48, 40), (48,)],
        [(24, 40), (40,)],
        [(40,), (40,)],
        [(24, 40), (48, 40), (24, 1)],
        [(0, 40), (48, 40), (48,)],
        [(2, 9, 7), (5, 7), (5,)],
    ],
    ids=str,
)
def test_linear_means_what_pytorchs_does(device, shapes):
    tensors = [integers(*shape, device=device) for shape in shapes]
    assert_exact_with_gradients(hg.linear, functional.linear, tensors)


@pytest.mark.parametrize(
    ("activation", "dtype"), [*((x, BF16) for x in [None, *FORMULAS]), ("gelu", FP16), (None, FP32)]
)
def test_errors_are_at_most_twice_pytorchs(device, activation, dtype):
    x, w, bias = (torch.randn(s, device=device) for s in [(2, 260, 512), (528, 512), (528,)])
    tensors = [x.to(dtype), (w / 16).to(dtype), bias.to(dtype)]

    def theirs(*tensors):
        return FORMULAS.get(activation, lambda x: x)(functional.linear(*tensors))

    assert_as_accurate(
        with_gradients(lambda *x: hg.linear(*x, activation=activation), tensors),
        with_gradients(theirs, tensors),
        with_gradients(theirs, tensors, torch.float64),
    )


def test_a_pair_of_weights_has_the_gradients_of_their_concatenation(device):
    shapes = [(2, 260, 512), (264, 512), (264, 512), (528,)]
    tensors = [(torch.randn(shape, device=device) / 4).to(BF16) for shape in shapes]

    def theirs(x, gate, up, bias):
        return FORMULAS["swiglu"](functional.linear(x, torch.cat([gate, up]), bias))

    assert_as_accurate(
        with_gradients(lambda x, g, u, b: hg.linear(x, (g, u), b, activation="swiglu"), tensors),
        with_gradients(theirs, tensors),
        with_gradients(theirs, tensors, torch.float64),
    )


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_gradient_that_nobody_needs_is_not_computed(monkeypatch, frozen):
    tensors = [integers(24, 40, device="cpu"), integers(48, 40, device="cpu")]
    wanted = tensors[1 - frozen].requires_grad_()
    result, requests, run = hg.linear(*tensors), [], engine.run
    monkeypatch.setattr(engine, "run", lambda request: requests.append(request) or run(request))
    result.sum().backward()
    assert len(requests) == 1 and wanted.grad.shape == wanted.shape


def test_a_backward_pass_that_does_not_ask_for_the_weight_leaves_its_buffer():
    x, w = (torch.ones(8, 8, requires_grad=True) for _ in range(2))
    buffer = torch.zeros(8, 8)
    torch.autograd.grad(hg.linear(x, w, weight_grad=buffer).sum(), x)
    hg.linear(x, w, weight_grad=buffer).sum().backward(inputs=[x])
    loss = hg.linear(x, w, weight_grad=buffer).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        torch.autograd.grad(loss, x)
    assert not buffer.any() and x.grad.all()


def test_an_fp8_result_passes_a_gradient_through_its_activation():
    x = torch.ones(8, 8, requires_grad=True)
    hg.linear(
        x, x.detach(), activation="relu", out_dtype=torch.float8_e4m3fn
    ).float().sum().backward()
    assert_same(x.grad, torch.full((8, 8), 8.0))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_gradient_accumulates_in_an_fp32_buffer(device, compiled):
    x, w = integers(2, 600, 40, device=device) + 4, integers(48, 40, device=device)
    buffer = torch.ones(48, 40, device=device)

    def layer(x, w):
        return hg.linear(x, w, weight_grad=buffer)

    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for _ in range(2):
        function(x.requires_grad_(), w.requires_grad_()).sum().backward()
    assert w.grad is None and x.grad is not None
    assert_same(buffer, 1 + 2 * x.detach().float().sum((0, 1)).expand(48, 40))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda c, a, b: hg.addmm(c, a, b, alpha=2), lambda c, a, b: c + 2 * a @ b),
        (lambda c, a, b: hg.linear(a, b.T, c), lambda c, a, b: c + a @ b),
    ],
    ids=["addmm", "linear"],
)
def test_second_derivatives(device, ours, theirs):
    tensors = integers(16, device=device), *operands(8, 16, 24, device=device)

    def penalty(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in tensors]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    for got, want in zip(penalty(ours, FP32), penalty(theirs, torch.float64), strict=True):
        assert error(got, want) < 1e-6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: hg.linear(x, x, activation="gelu"),
        lambda x: hg.matmul(x, x, epilogue=hg.epilogues.Gelu()),
        lambda x: hg.linear(x, x, weight_grad=torch.zeros(8, 8)),
    ],
    ids=["activation", "epilogue", "weight_grad"],
)
def test_other_second_derivatives_are_refused(function):
    x = torch.randn(8, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)


MISTAKES = {
    "weight is \\(40, 48\\)": lambda x, w, c: hg.linear(x, w.T),
    "weight.to\\(x.dtype\\)": lambda x, w, c: hg.linear(x, w.half()),
    "bias is \\(47,\\)": lambda x, w, c: hg.linear(x, w, c[1:]),
    "bias is torch.float16": lambda x, w, c: hg.linear(x, w, c.half()),
    "bias is on meta": lambda x, w, c: hg.linear(x, w, c.to("meta")),
    "activation is 'tanh'": lambda x, w, c: hg.linear(x, w, activation="tanh"),
    "needs one shape": lambda x, w, c: hg.linear(x, (w, w[8:]), activation="geglu"),
    "weight_grad is .*float32 tensor": lambda x, w, c: hg.linear(x, w, weight_grad=w),
    "input is \\(47,\\)": lambda x, w, c: hg.addmm(c[1:], x, w.T),
    "input is torch.float16": lambda x, w, c: hg.addmm(c.half(), x, w.T),
    "a is \\(1, 24, 40\\)": lambda x, w, c: hg.addmm(c, x[None], w.T),
    "beta is a str": lambda x, w, c: hg.addmm(c, x, w.T, beta="1"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(device, message):
    tensors = [integers(*shape, device=device) for shape in [(24, 40), (48, 40), (48,)]]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        MISTAKES[message](*tensors)
