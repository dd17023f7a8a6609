import math

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from tests.helpers import BF16, FP16, FP32, assert_same, error


def results(function, x, shape, weight, dtype=None):
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in (x, weight)]
    y = function(leaves[0], shape, leaves[1], 1e-5)
    upstream = torch.arange(y.numel(), device=x.device).view(y.shape) % 7 - 3
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream.to(y.dtype))]


def assert_accurate(x, shape, weight):
    exact = results(functional.rms_norm, x, shape, weight, torch.float64)
    got = results(hg.rms_norm, x, shape, weight)
    assert [each.dtype for each in got] == [x.dtype, x.dtype, weight.dtype]
    for ours, want in zip(got, exact, strict=True):
        assert error(ours, want) <= max(1.05 * error(want.to(ours.dtype), want), 1e-6)


@pytest.mark.parametrize(
    ("rows", "width"), [(20000, 40), (700, 768), (700, 4096), (3, 5120), (300, 16392), (9, 8201)]
)
def test_rows_of_any_width_are_rounded_once(device, rows, width):
    x = torch.randn(rows, width, device=device) * torch.rand(rows, 1, device=device)
    assert_accurate(x.to(BF16), (width,), torch.randn(width, device=device).to(BF16))


VIEWS = {
    "heads": lambda x: x.transpose(1, 2),
    "sliced": lambda x: x[:, 1:, ::2, :, 1:34],
    "scattered": lambda x: x.permute(3, 2, 1, 0, 4),
    "column-major": lambda x: x[0, 0].mT,
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1, -1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_with_nan_beside_them(device, view):
    x = VIEWS[view](torch.full((2, 3, 4, 5, 40), math.nan, device=device, dtype=BF16))
    (x[:1] if view == "expanded" else x).normal_()
    assert_accurate(x, x.shape[-1:], torch.randn(x.shape[-1], device=device).to(BF16))


@pytest.mark.parametrize("dtypes", [(FP16, FP32), (FP32, FP32)], ids=str)
def test_other_dtypes_over_two_axes(device, dtypes):
    x, weight = torch.randn(50, 6, 24, device=device), torch.randn(6, 24, device=device)
    assert_accurate(x.to(dtypes[0]), (6, 24), weight.to(dtypes[1]))


@pytest.mark.parametrize("shape", [(5, 40), (40,), (0, 40), (5, 0)], ids=str)
def test_the_defaults_are_pytorchs(device, shape):
    x = (1e-4 * torch.randn(shape, device=device)).to(BF16)
    torch.testing.assert_close(hg.rms_norm(x, shape[-1:]), functional.rms_norm(x, shape[-1:]))


def test_nan_stays_in_its_row(device):
    x = torch.ones(9, 40, device=device, dtype=BF16)
    x[4, 7] = math.nan
    assert_same(hg.rms_norm(x, (40,)).isnan(), x.isnan().any(1, keepdim=True).expand_as(x))


def test_second_derivatives():
    def penalty(function):
        x, weight = (each.clone().requires_grad_() for each in tensors)
        [slope] = torch.autograd.grad(function(x, (8,), weight).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    tensors = torch.randn(3, 8), torch.randn(8)
    torch.testing.assert_close(penalty(hg.rms_norm), penalty(functional.rms_norm))


def test_it_compiles_whole():
    x, weight = torch.randn(3, 5, 8), torch.randn(8)
    compiled = torch.compile(hg.rms_norm, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(results(compiled, x, (8,), weight), results(hg.rms_norm, x, (8,), weight))


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    x = torch.ones(2**19 + 8, 4096, dtype=BF16, device="cuda")
    weight, last = x[0].clone(), x[-8:].normal_()
    assert_same(hg.rms_norm(x, (4096,), weight)[-8:], hg.rms_norm(last, (4096,), weight))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 3), (2,)), r"normalized_shape is \(2,\)"),
        ((torch.ones(2, 3), ()), r"normalized_shape is \(\)"),
        ((torch.ones(2, 3), 3), "Pass a list of sizes"),
        ((torch.ones(2, 3), (3,), torch.ones(1)), r"weight is \(1,\)"),
        ((torch.ones(2, 3).double(), (3,)), "input is torch.float64"),
        ((torch.ones(2, 3), (3,), torch.ones(3, device="meta")), "weight is on meta"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        hg.rms_norm(*arguments)
