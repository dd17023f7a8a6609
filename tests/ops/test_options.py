import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.settings import Limits, limits
from tests.helpers import BF16, FORMULAS, FP32, assert_exact, assert_same, meta, operands


def test_a_with_block_restores_only_what_it_set():
    with hg.options(max_sms=100):
        with hg.options(batch_invariant=True):
            assert limits() == Limits(100, True)
        with hg.options(max_sms=None):
            assert limits() == Limits(None, False)
        assert limits() == Limits(100, False)
    assert limits() == Limits()


def test_a_bare_call_holds_for_the_process():
    hg.options(max_sms=64)
    try:
        assert hg.explain(*meta(4096, 4096, 4096)).config.sms == 64
    finally:
        hg.options(max_sms=None)


@pytest.mark.parametrize("bad", [{"max_sms": 0}, {"max_sms": 1.5}, {"batch_invariant": 1}])
def test_a_bad_option_changes_nothing(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        hg.options(**{"max_sms": 8, "batch_invariant": True} | bad)
    assert limits() == Limits()


def test_a_block_inside_a_compiled_function_holds(monkeypatch):
    def function(a):
        with hg.options(max_sms=8):
            return hg.matmul(a, a, config=hg.Config())

    caps, make_plan = [], planning.make_plan
    monkeypatch.setattr(planning, "make_plan", lambda *x: caps.append(x[1].sms) or make_plan(*x))
    torch.compile(function, backend="aot_eager")(torch.ones(8, 8))
    assert caps == [8] and limits() == Limits()


def test_options_override_an_explicit_config():
    with hg.options(max_sms=50, batch_invariant=True):
        config = hg.explain(*meta(512, 512, 8192), config=hg.Config(stream_k=True)).config
    assert config == hg.Config(sms=50, reverse_k=False)


@pytest.mark.gpu
@pytest.mark.parametrize("max_sms", [1, 7, 100])
def test_a_cap_on_sms_is_exact(max_sms):
    with hg.options(max_sms=max_sms):
        assert_exact(*operands(1500, 2600, 1024))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_rows_bits_do_not_depend_on_the_batch(device, dtype):
    tokens, n, k = (5000, 2048, 4104) if device == "cuda" else (130, 71, 300)
    x, w = (torch.randn(rows, k, device=device).to(dtype) for rows in (tokens, n))
    with hg.options(batch_invariant=True):
        whole = hg.matmul(x, w.T, out_dtype=FP32)
        for m in (1, 16, 17, 64, 129, 700, 2048):
            assert_same(hg.matmul(x[-m:], w.T, out_dtype=FP32), whole[-m:])
        assert_same(hg.matmul(x[0], w.T, out_dtype=FP32), whole[0])


@pytest.mark.parametrize("activation", FORMULAS)
def test_nor_do_they_after_an_activation_on_the_cpu(activation):
    x, w, bias = torch.randn(2, 35, 50), torch.randn(46, 50) / 7, torch.randn(46)
    with hg.options(batch_invariant=True):
        whole = hg.linear(x, w, bias, activation=activation)
        rows = [hg.linear(row, w, bias, activation=activation) for row in x.flatten(0, 1)]
    assert_same(torch.stack(rows).view_as(whole), whole)
    torch.testing.assert_close(whole, FORMULAS[activation](x @ w.T + bias))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_options_reach_backward_and_compiled_code(monkeypatch, compiled):
    a, b = (x.requires_grad_() for x in operands(1096, 1104, 1112))
    function = torch.compile(hg.matmul, backend="aot_eager") if compiled else hg.matmul
    function(a, b).sum().backward()
    caps = []
    make_plan = planning.make_plan
    monkeypatch.setattr(planning, "make_plan", lambda *x: caps.append(x[1].sms) or make_plan(*x))
    with hg.options(max_sms=40 + compiled):
        function(a, b).sum().backward()
    assert caps == [40 + compiled] * 3
