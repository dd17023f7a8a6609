"""FP8 products. Scales are powers of two wherever a result must be exact."""

import dataclasses
import math

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FORMULAS,
    FP16,
    FP32,
    assert_rounded_once,
    assert_same,
    error,
    exact,
    integers,
    operands,
)
from tests.ops.float8.problems import HYBRID, KINDS, problem

DECODE = Config(tile_m=64, tile_n=16, tile_k=128, stages=10, swap_ab=True, cluster=2)


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
def test_unscaled_and_mixed(device, dtypes):
    for sizes, config in [((2600, 2312, 720), HYBRID), ((5, 520, 1040), DECODE)]:
        pair = operands(*sizes, device=device)
        a, b = (x.to(dtype) for x, dtype in zip(pair, dtypes, strict=True))
        assert_same(hg.matmul(a, b, config=config), exact(*pair))
        assert_same(hg.scaled_mm(a, b, config=config, use_fast_accum=True), exact(*pair))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_any_layout_shape_and_batch(device, layout):
    for m, n, k in [(1, 1, 1), (131, 77, 200), (264, 272, 9), (40, 48, 0)]:
        pair = operands(m, n, k, layout, device=device)
        assert_same(hg.matmul(*(x.to(E4M3) for x in pair)), exact(*pair))
    a, b = integers(2, 3, 40, 64, device=device), integers(3, 64, 48, device=device)
    assert_same(hg.matmul(a.to(E4M3), b.to(E4M3)), exact(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
def test_under_the_planner(fast):
    for sizes in [(1, 4096, 4096), (100, 2048, 4096), (1024, 1024, 1024), (768, 768, 16384)]:
        pair = operands(*sizes)
        got = hg.scaled_mm(*(x.to(E4M3) for x in pair), use_fast_accum=fast)
        assert_same(got, exact(*pair))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_scale_with_ragged_blocks(device, kind):
    for sizes in [(260, 48, 64), (520, 776, 1040)]:
        arguments, want = problem(kind, *sizes, device)
        assert_same(hg.scaled_mm(*arguments, out_dtype=FP32), want.float())


@pytest.mark.gpu
@pytest.mark.parametrize("config", [HYBRID, DECODE], ids=["hybrid", "decode"])
@pytest.mark.parametrize("kind", KINDS)
def test_scales_under_every_schedule(kind, config):
    sizes = (2600, 2312, 1168) if config is HYBRID else (9, 1040, 2064)
    arguments, want = problem(kind, *sizes)
    for spread in [{}, {"stream_k": True}, {"cluster": None, "persistent": False}]:
        got = hg.scaled_mm(*arguments, config=dataclasses.replace(config, **spread))
        assert_same(got, want.to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile",
    [
        {"tile_n": 224},
        {"tile_m": 256, "tile_n": 128},
        {"tile_n": 96, "tile_k": 32, "pingpong": True},
    ],
    ids=str,
)
def test_tiles_that_do_not_line_up_with_the_blocks(tile):
    arguments, want = problem("1x128 by 128x128", 1300, 1400, 528)
    config = Config(**{"tile_k": 128, "cluster": 2} | tile)
    assert_same(hg.scaled_mm(*arguments, config=config), want.to(BF16))


@pytest.mark.parametrize("kind", ["row", "1x128 by 1x128"])
def test_scales_may_have_any_strides(device, kind):
    (a, b, scale_a, scale_b), want = problem(kind, 300, 272, 400, device)
    stepped = torch.stack([scale_a, scale_a * math.nan], -1)[..., 0]
    got = hg.scaled_mm(a, b, stepped, scale_b.contiguous(), config=HYBRID)
    assert_same(got, want.to(BF16))


@pytest.mark.parametrize("sizes", [(260, 48, 64), (1, 208, 7392), (3, 208, 7392), (130, 208, 7392)])
def test_row_wise_scales_on_random_data(device, sizes):
    m, n, k = sizes
    (a, scale_a), (b, scale_b) = (
        hg.quantize(torch.randn(rows, k, device=device), block=(1, None)) for rows in (m, n)
    )
    want = (a.double() * scale_a) @ (b.double() * scale_b).T
    got = hg.scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=FP32)
    assert (got - want).abs().max() < 2e-3 * math.sqrt(k)


def test_promotion_keeps_long_positive_sums_accurate(device):
    a, b = (torch.rand(256, 16384, device=device).to(E4M3) for _ in range(2))
    got = hg.scaled_mm(a, b.T, out_dtype=FP32, config=HYBRID)
    assert error(got, exact(a, b.T, torch.float64)) < 5e-4


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("config", [HYBRID, DECODE], ids=["hybrid", "decode"])
def test_an_fp8_result_saturates_and_keeps_nan(device, dtype, config):
    a, b = (x * 32 for x in operands(140, 272, 128, device=device))
    a[7, 3] = math.nan
    largest = torch.finfo(dtype).max
    want = exact(a, b, FP32)
    assert want[:7].abs().max() > largest
    got = hg.matmul(a.to(E4M3), b.to(E4M3), out_dtype=dtype, config=config)
    assert_same(got.float(), want.clamp(-largest, largest).to(dtype).float())


@pytest.mark.parametrize("kind", ["tensor", "row", "256x256"])
@pytest.mark.parametrize(
    "n", [512, 400]
)  # with 400, a block straddles the gates and their partners
def test_a_bias_and_a_gate_follow_the_scales(device, kind, n):
    (a, b, scale_a, scale_b), want = problem(kind, 264, n, 400, device)
    bias = integers(n, device=device, dtype=FP16)
    options = {"bias": bias, "epilogue": ep.SwiGLU(), "config": HYBRID, "out_dtype": FP16}
    want = FORMULAS["swiglu"](want / 64 + bias)
    assert_rounded_once(hg.scaled_mm(a, b, scale_a / 64, scale_b, **options), want)
    if n == 512:
        scales = (scale_b, scale_b) if kind == "tensor" else scale_b.chunk(2, 1)
        assert_rounded_once(hg.scaled_mm(a, b.chunk(2, 1), scale_a / 64, scales, **options), want)


def test_scales_of_a_narrow_gated_product_under_the_planner(device):
    (a, b, scale_a, scale_b), want = problem("1x128 by 1x128", 5, 272, 1040, device)
    got = hg.scaled_mm(a, b, scale_a / 64, scale_b, epilogue=ep.SwiGLU())
    assert_rounded_once(got, FORMULAS["swiglu"](want / 64))


MISTAKES = {
    r"scale_a is \(7, 2\).*\(1, 1\) for the tensor, \(300, 1\) for each row, \(300, 4\) for "
    r"1x128 blocks, \(3, 4\) for 128x128 blocks, \(2, 2\) for 256x256": lambda a, b, s: {
        "scale_a": s.expand(7, 2)
    },
    r"scale_b is \(272, 1\).*\(1, 272\) for each column": lambda a, b, s: {
        "scale_b": s.expand(272, 1)
    },
    "scale_a is torch.float16": lambda a, b, s: {"scale_a": s.half()},
    "scale_b is a float": lambda a, b, s: {"scale_b": 1.0},
    "scale_result is not supported": lambda a, b, s: {"scale_result": s},
    "a is torch.bfloat16.*FP8 matrix": lambda a, b, s: {"a": a.bfloat16()},
    r"bias is \(5,\)": lambda a, b, s: {"bias": s.expand(5)},
    "scale_b is not": lambda a, b, s: {"b": (b, b), "epilogue": ep.SwiGLU()},
    "a pair of two kinds": lambda a, b, s: {
        "b": (b, b),
        "scale_b": (s.expand(2, 2), s.expand(4, 3)),
        "epilogue": ep.SwiGLU(),
    },
    "Put Quantize last": lambda a, b, s: {"epilogue": ep.Quantize() >> ep.Relu()},
    "unlike Quantize's": lambda a, b, s: {"epilogue": ep.Quantize(), "out_dtype": E5M2},
}


@pytest.mark.parametrize("message", MISTAKES, ids=lambda text: text[:20])
def test_a_mistake_is_named(device, message):
    a, b = (x.to(E4M3) for x in operands(300, 272, 400, device=device))
    one = torch.ones((), device=device)
    arguments = {"a": a, "b": b, "scale_a": one, "scale_b": one} | MISTAKES[message](a, b, one)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hg.scaled_mm(**arguments)


@pytest.mark.parametrize("function", [hg.matmul, hg.scaled_mm, hg.linear])
def test_fp8_operands_have_no_gradient(function):
    a = torch.ones(16, 16).to(E4M3).requires_grad_()
    with torch.autocast("cpu"), pytest.raises(NotImplementedError, match="Float8Linear"):
        function(a, a).sum().backward()
