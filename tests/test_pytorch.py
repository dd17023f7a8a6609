"""Autograd, autocast and the compiler."""

import pytest
import torch

import hopper_gemm as hg
from tests.helpers import BF16, FP32, assert_same, exact, integers, operands
from tests.test_matmul import BATCHES


@pytest.mark.parametrize(("a_shape", "b_shape"), BATCHES)
def test_gradients(device, a_shape, b_shape):
    pair = [integers(*shape, device=device).requires_grad_() for shape in (a_shape, b_shape)]
    wide = [x.detach().double().requires_grad_() for x in pair]
    result = hg.matmul(*pair)
    upstream = torch.randint_like(result, -2, 3)
    wanted = torch.autograd.grad(wide[0] @ wide[1], wide, upstream.double())
    for got, want in zip(torch.autograd.grad(result, pair, upstream), wanted, strict=True):
        assert_same(got, want.to(BF16))


def test_second_derivatives(device):
    def penalty(multiply, dtype):
        torch.manual_seed(0)
        a, b = (x.to(dtype).requires_grad_() for x in operands(8, 16, 24, device=device))
        [grad] = torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(grad.sum(), b)[0]

    assert_same(penalty(hg.matmul, FP32), penalty(torch.matmul, torch.float64).float())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast(device, requires_grad):
    a, b = operands(24, 32, 40, device=device, dtype=FP32)
    with torch.autocast(device, BF16):
        result = hg.matmul(a.requires_grad_(requires_grad), b.to(BF16))
    assert_same(result, exact(a, b, BF16))


def test_inference_mode(device):
    with torch.inference_mode():
        a, b = operands(24, 32, 40, device=device)
        assert_same(hg.matmul(a, b, out=hg.matmul(a, -b)), exact(a, b))


@pytest.mark.parametrize("config", [None, hg.Config(cluster=2)], ids=str)
def test_compiles_whole_and_once_for_all_sizes(device, config):
    def function(a, b):
        return hg.transpose(hg.matmul(a, b, config=config)) + 1

    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for index, sizes in enumerate([(24, 32, 40), (136, 72, 264)]):
        a, b = (x.requires_grad_() for x in operands(*sizes, device=device))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = compiled(a, b)
        assert_same(result, exact(a, b).T + 1)
        result.sum().backward()
        assert_same(a.grad, exact(torch.ones_like(result.T), b.T))


def test_out_compiles_too(device):
    a, b = operands(24, 32, 40, device=device)
    out = a.new_empty(24, 32)
    torch.compile(hg.matmul, fullgraph=True, backend="aot_eager")(a, b, out=out)
    assert_same(out, exact(a, b))


@pytest.mark.parametrize(("a_shape", "b_shape"), [((24, 40), (40, 9)), ((2, 1, 8, 16), (3, 16, 8))])
def test_opcheck(device, a_shape, b_shape):
    a, b = (integers(*x, device=device, layout="t").requires_grad_() for x in (a_shape, b_shape))
    for operator, arguments in [("matmul", (a, b, FP32, "")), ("transpose", (a,))]:
        report = torch.library.opcheck(getattr(torch.ops.hopper_gemm, operator), arguments)
        assert set(report.values()) == {"SUCCESS"}
