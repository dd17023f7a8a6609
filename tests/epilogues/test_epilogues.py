"""Each epilogue against a float64 formula of its own, under each schedule."""

import dataclasses
import math

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.ops.linear.activations import ACTIVATIONS, GATED
from tests.helpers import (
    BF16,
    FORMULAS,
    FP16,
    FP32,
    assert_rounded_once,
    assert_same,
    clamped_swiglu,
    integers,
    operands,
)

TILINGS = {
    "cooperative": Config(),
    "ping-pong": Config(tile_n=128, pingpong=True),
    "decode": Config(tile_m=64, tile_n=16, tile_k=128, swap_ab=True, cluster=2),
}
SPREADS = [{}, {"stream_k": True}, {"stream_k": True, "cluster": None, "persistent": False}]


def derivative(formula, grad, pre):
    pre = pre.double().expand(*grad.shape[:-1], -1).requires_grad_()
    return torch.autograd.grad(formula(pre), pre, grad)[0]


def gated_derivative(formula, grad, gate, up):
    return derivative(formula, grad, torch.cat([gate, up], -1)).tensor_split(2, -1)


def with_sums(x):
    return x, x, x.sum(-1), x.amax(-1), x.flatten(0, -2).sum(0), x.flatten(0, -2).amax(0)


def case(name, new, m, n):
    """An epilogue, and what it makes of the float64 product."""
    row, col, full, other = new(m), new(n), new(m, n), new(m, n)
    taps = ep.Keep() >> ep.RowSum() >> ep.RowMax() >> ep.ColumnSum() >> ep.ColumnMax()
    if name in ACTIVATIONS:
        return ep.Bias(col) >> ACTIVATIONS[name].piece(), lambda x: FORMULAS[name](x + col)
    if (base := name.removesuffix("'")) in ACTIVATIONS:
        piece = ACTIVATIONS[base].derivative
        if base in GATED:
            return piece(full, other), lambda x: gated_derivative(FORMULAS[base], x, full, other)
        return piece(full), lambda x: derivative(FORMULAS[base], x, full)
    return {
        "scales": (
            ep.Scale(0.5) >> ep.RowScale(row) >> ep.ColumnScale(col),
            lambda x: 0.5 * x * row[:, None] * col,
        ),
        "clamped": (ep.ClampedSwiGLU(1.5, 0.75), clamped_swiglu),
        "clamped'": (
            ep.ClampedSwiGLUGrad(full, other, 1.5, 0.75),
            lambda x: gated_derivative(clamped_swiglu, x, full, other),
        ),
        "residual": (ep.Residual(full, alpha=2, beta=-0.5), lambda x: 2 * x - 0.5 * full),
        "taps": (taps, with_sums),
        "taps round a gate": (
            taps >> ep.SwiGLU() >> ep.RowScale(row),
            lambda x: (FORMULAS["swiglu"](x) * row[:, None], *with_sums(x)[1:]),
        ),
    }[name]


CASES = [*ACTIVATIONS, *(f"{name}'" for name in ACTIVATIONS)]
CASES += ["scales", "clamped", "clamped'", "residual", "taps", "taps round a gate"]


def run(name, device, m, n, k, batch=(), dtype=BF16, **options):
    # Sums of integers over 32 are exact, and lie where the activations bend.
    a = integers(*batch, m, k, device=device, dtype=dtype) / 32
    b = integers(*batch, k, n, device=device, dtype=dtype, layout="t")
    epilogue, formula = case(name, lambda *s: torch.randn(s, device=device).to(dtype), m, n)
    got = hg.matmul(a, b, epilogue=epilogue, **options)
    assert_rounded_once(got, formula(a.double() @ b.double()))


@pytest.mark.parametrize("name", CASES)
def test_the_reference(name):
    run(name, "cpu", 37, 48, 72, batch=(2,))


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", CASES)
def test_under_every_schedule(name, tiling):
    sizes = [(9, 1040, 2056)] if tiling == "decode" else [(2600, 2320, 328), (200, 272, 1032)]
    for spread in SPREADS:
        for size in sizes:
            run(name, "cuda", *size, config=dataclasses.replace(TILINGS[tiling], **spread))


@pytest.mark.parametrize("name", ["residual", "swiglu'", "taps round a gate"])
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_odd_sizes_batches_and_other_dtypes(device, name, dtype):
    run(name, device, 131, 262 if "gate" in name else 131, 75, batch=(2, 3), dtype=dtype)


INPUTS = {
    "column-major": lambda new: new(264, 136).T,
    "off alignment": lambda new: new(136, 265)[:, 1:],
    "one number": lambda new: new(1)[0],
    "one for each batch": lambda new: new(2, 3, 2, 1, 1),
    "scattered batches": lambda new: new(2, 1, 2, 136, 264),
}


@pytest.mark.parametrize("form", INPUTS)
def test_an_input_of_any_strides(device, form):
    a, b = integers(2, 3, 2, 136, 40, device=device), integers(40, 264, device=device)
    bias = INPUTS[form](lambda *shape: integers(*shape, device=device))
    got = hg.matmul(a, b, epilogue=ep.Bias(bias), config=Config())
    assert_same(got, (a.double() @ b.double() + bias).to(BF16))


@pytest.mark.parametrize("layouts", ["tt", "nn", "nt"])
@pytest.mark.parametrize("m", [3, 300])
def test_a_pair_of_weights_equals_their_concatenation(device, layouts, m):
    a = integers(m, 200, device=device) / 32
    pair = tuple(integers(200, 328, device=device, layout=layout) for layout in layouts)
    want = FORMULAS["swiglu"](a.double() @ torch.cat(pair, 1).double())
    assert_rounded_once(hg.matmul(a, pair, epilogue=ep.SwiGLU()), want)
    assert_rounded_once(hg.matmul(a, torch.cat(pair, 1), epilogue=ep.SwiGLU()), want)


def test_gated_weights_are_not_copied():
    x, gate, up = (torch.empty(4096, 4096, dtype=BF16, device="meta") for _ in range(3))
    for weights in [(gate.T, up.T), torch.cat([gate, up]).T]:
        assert "copies         none" in str(hg.explain(x, weights, epilogue=ep.SwiGLU()))


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name not in GATED])
def test_an_activation_over_all_of_its_range(device, name):
    sizes = torch.cat([torch.logspace(-6, 4, 500), torch.tensor([0, 1e9, 3e18, math.nan])])
    x = torch.cat([sizes, -sizes]).to(device, BF16)[:, None].expand(-1, 8).contiguous()
    piece = ACTIVATIONS[name].piece()
    identity = torch.eye(8, dtype=BF16, device=device)
    got = hg.matmul(x, identity, epilogue=piece, out_dtype=FP32, config=Config())
    want = FORMULAS[name](x.double())
    for ours in (got, piece.apply(x.float())):
        torch.testing.assert_close(ours.double(), want, rtol=4e-6, atol=1e-6, equal_nan=True)


class EveryOperation(ep.Epilogue):
    y: torch.Tensor
    shift: float

    def apply(self, x):
        y, size = self.y, x.abs() + self.shift
        smooth = size.log() + size.sqrt() - size.rsqrt() + (-x).erf() + y.tanh() / size - 2 / size
        picks = x.where((x < y) | (x >= 2), y) + y.where((x == y) & ~(x > 1), 7.0)
        smooth += x.sin() - (9 * y).cos() + x**2 / 9 + size**0.3 + y.pow(3) + 0.9**x
        return smooth + picks + (1 - y).exp().clamp(0.5, 3) + x.sigmoid().where(x != y, -y)


def test_every_operation_means_what_a_tensors_does(device):
    a, b = operands(72, 136, 8, device=device)
    y = integers(72, 136, device=device)
    got = hg.matmul(a, b, epilogue=EveryOperation(y, 0.25), out_dtype=FP32)
    assert_rounded_once(got, EveryOperation(y.double(), 0.25).apply(a.double() @ b.double()))


def test_comparisons_and_scalar_fields_are_values_like_any_other(device):
    class Steps(ep.Epilogue):
        k: float
        differentiable = True

        def apply(self, x):
            return x * ((x > 0) + (x > 1)) * self.k.exp().where(self.k > 0, 1.0)

    a = torch.full((1, 1), 3.0, device=device, requires_grad=True)
    result = hg.matmul(a, torch.ones_like(a), epilogue=Steps(-1.0))
    assert (result.item(), torch.autograd.grad(result, a)[0].item()) == (6, 2)


def test_a_compiled_gradient_follows_an_edit_outside_the_class():
    class Mine(ep.Epilogue):
        differentiable = True

        def apply(self, x):
            return x * factor

    function = torch.compile(lambda a: hg.matmul(a, a, epilogue=Mine()), backend="aot_eager")
    for factor in (2.0, 3.0):
        a = torch.ones(1, 1, requires_grad=True)
        assert torch.autograd.grad(function(a), a)[0].item() == 2 * factor


def test_an_empty_k_leaves_the_epilogues_terms(device):
    bias = integers(8, device=device)
    got, sums = hg.matmul(*operands(5, 8, 0, device=device), epilogue=ep.Bias(bias) >> ep.RowSum())
    assert_same(got, bias.expand(5, 8))
    assert_same(sums, bias.float().sum().expand(5))


def test_gradients_pass_through_a_chain(device):
    def gradients(function, dtype):
        torch.manual_seed(0)
        shapes = [(2, 24, 40), (40, 32), (40, 32), (64,), (24,)]
        leaves = [torch.randn(x, device=device).to(dtype).requires_grad_() for x in shapes]
        result, sums = function(*leaves)
        return torch.autograd.grad(result.square().sum() + sums.sum(), leaves)

    def ours(a, gate, up, bias, scale):
        epilogue = ep.Bias(bias) >> ep.SwiGLU() >> ep.RowScale(scale) >> ep.ColumnSum()
        return hg.matmul(a, (gate, up), epilogue=epilogue)

    def theirs(a, gate, up, bias, scale):
        result = functional.silu(a @ gate + bias[:32]) * (a @ up + bias[32:]) * scale[:, None]
        return result, result.sum((0, 1))

    for got, want in zip(gradients(ours, FP32), gradients(theirs, torch.float64), strict=True):
        assert_rounded_once(got, want)


def test_without_a_declared_backward_a_gradient_is_an_error():
    a, b = operands(8, 8, 8, device="cpu")
    result = hg.matmul(a.requires_grad_(), b, epilogue=EveryOperation(b, 1.0))
    with pytest.raises(NotImplementedError, match="EveryOperation declares no backward"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda self, x: x if x > 0 else -x, "cannot branch"),
        (lambda self, x: x + torch.ones(1), "declare a tensor as a field"),
        (lambda self, x: (x, x), "returned 2 values"),
    ],
)
def test_a_mistake_in_apply_is_explained(body, message):
    mistaken = type("Mistaken", (ep.Epilogue,), {"apply": body})
    with pytest.raises(TypeError, match=message):
        hg.matmul(*operands(8, 8, 8, device="cpu"), epilogue=mistaken())


def test_every_shipped_piece_is_among_the_cases():
    chains = (case(name, torch.ones, 2, 2)[0] for name in CASES)
    tested = {piece for x in chains for piece in recipe_of(ep.base.flatten(x)[0]).pieces}
    assert {piece.__name__ for piece in tested} == set(ep.__all__) - {
        "COLUMN",
        "ROW",
        "Rope",  # in test_columns.py
        "Epilogue",
        "Gated",
        "Quantize",
    }
