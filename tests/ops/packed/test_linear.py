import math
import random

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.ops.packed import product
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.helpers import (
    BF16,
    FORMULAS,
    FP16,
    FP32,
    assert_as_accurate,
    assert_rounded_once,
    assert_same,
    integers,
    with_gradients,
)
from tests.ops.packed.random_weights import INT4, KINDS, MXFP4, Kind, meant, random_weight


def assert_exact(x, weight):
    assert_same(hg.linear(x, weight), (x.double() @ meant(weight).T).to(x.dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_weight_is_decoded_as_it_is_meant(device, kind, dtype):
    weight, rows = (
        random_weight(kind, 200, 584, device=device),
        torch.eye(584, device=device, dtype=dtype),
    )
    want = weight._packed.reference().to(dtype)
    least = 2**-24 * (dtype is FP16)  # its step, to which a tiny scale is rounded first
    for got in (
        weight.dequantize(dtype),
        torch.cat([hg.linear(x, weight) for x in rows.split(8)]).T,
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=8 * least)


@pytest.mark.parametrize("kind", [INT4, Kind("int8", None)], ids=str)
def test_any_size_is_exact(device, kind):
    draw = random.Random(0)
    sizes = [(1, 1, 1), (3, 7, 31), (17, 129, 257), (2100, 136, 200), (0, 8, 8), (5, 0, 8)]
    if device == "cuda":
        for rows in (1, 15, 16, 17, 33, 64, 65, 129, 255, 257, 700):
            sizes += [(rows, 8 * draw.randint(1, 700), 8 * draw.randint(33, 700)) for _ in range(2)]
    for m, n, k in sizes:
        assert_exact(
            integers(m, k, device=device), random_weight(kind, n, k, device=device, exact=True)
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        "tile_m=64,tile_n=16,tile_k=64",
        "tile_m=128,tile_n=64,tile_k=256",
        "tile_m=256,tile_n=128,tile_k=128",
    ],
)
def test_any_cluster_and_split_is_exact(config):
    x, weight = integers(300, 1736), random_weight(INT4, 1000, 1736, exact=True)
    want = (x.double() @ meant(weight).T).to(BF16)
    for cluster in ("none", "2x1", "1x2", "2x4"):
        for rest in ("", ",stream_k=true", ",stream_k=true,max_splits=2", ",sms=16"):
            text = f"{config},swap_ab=true,cluster={cluster}{rest}"
            assert_same(product.multiply(x, [weight._packed], config=text)[0], want)


def test_groups_that_no_stage_fits_and_fp32_are_dequantised(device):
    weight = random_weight(Kind("int4", 96, True), 40, 200, device=device, exact=True)
    assert_exact(integers(5, 200, device=device), weight)
    assert_exact(integers(5, 200, device=device, dtype=FP32), weight)


def test_any_layout_of_x_with_nan_beside_it(device):
    weight = random_weight(INT4, 72, 264, device=device, exact=True)
    memory = torch.full((4, 7, 300), math.nan, dtype=BF16, device=device)
    for x in (
        memory[0, 0, :264],
        memory[1, 1:, 8:272],
        memory[:, -1:, 1:265],
        memory[:, 1:4, :264],
    ):
        assert_exact(x.copy_(integers(*x.shape, device=device)), weight)
    assert_exact(integers(9, 264, device=device, layout="t"), weight)
    assert_exact(integers(1, 264, device=device).expand(3, -1), weight)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("kind", [INT4, Kind("int4", 64, True, FP16)], ids=str)
def test_it_is_as_accurate_as_a_dense_gemm(device, kind, rows):
    x, weight = (
        torch.randn(rows, 2048, device=device).to(BF16),
        random_weight(kind, 512, 2048, device=device),
    )
    dense = functional.linear(x, weight.dequantize(BF16))
    assert_as_accurate([hg.linear(x, weight)], [dense], [x.double() @ meant(weight).T])


@pytest.mark.parametrize(("rows", "cols"), [(3, 288), (3, 70), (200, 288)])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_bias_and_an_activation(device, activation, rows, cols):
    x, bias = integers(rows, 264, device=device) / 16, integers(cols, device=device)
    weight = random_weight(INT4, cols, 264, device=device, exact=True)
    want = FORMULAS[activation](x.double() @ meant(weight).T + bias)
    assert_rounded_once(hg.linear(x, weight, bias, activation=activation), want)


@pytest.mark.parametrize("other", [INT4, MXFP4], ids=str)
def test_a_gate_as_a_pair_that_need_not_be_alike(device, other):
    x = integers(3, 264, device=device) / 16
    pair = tuple(random_weight(kind, 72, 264, device=device, exact=True) for kind in (INT4, other))
    want = FORMULAS["swiglu"](x.double() @ torch.cat(list(map(meant, pair))).T)
    assert_rounded_once(hg.linear(x, pair, activation="swiglu"), want)


def test_an_epilogue_and_its_further_outputs(device):
    x, residual = integers(2, 5, 264, device=device), integers(2, 5, 72, device=device)
    weight = random_weight(INT4, 72, 264, device=device, exact=True)
    want = x.double() @ meant(weight).T + residual
    got = hg.linear(x, weight, out_dtype=FP32, epilogue=ep.Residual(residual) >> ep.RowSum())
    assert_same(got, (want.float(), want.sum(-1).float()))


@pytest.mark.cardless
def test_a_vector_has_further_outputs_without_an_axis_of_rows():
    x, weight = integers(264, device="cpu"), random_weight(INT4, 72, 264, device="cpu", exact=True)
    want = (meant(weight) @ x.double()).float()
    got = hg.linear(x, weight, out_dtype=FP32, epilogue=ep.Keep() >> ep.RowSum() >> ep.Relu())
    assert [each.shape for each in got] == [(72,), (72,), ()]
    assert_same((got[0], got[2]), (want.relu(), want.sum()))


@pytest.mark.parametrize("rows", [3, 200])
def test_an_fp8_result_and_a_column_sum_beside_a_gate(device, rows):
    x = integers(rows, 264, device=device) / 64
    weight = random_weight(INT4, 288, 264, device=device, exact=True)
    want, fp8 = x.double() @ meant(weight).T, torch.float8_e4m3fn
    assert want.abs().max() < torch.finfo(fp8).max
    assert_same(hg.linear(x, weight, out_dtype=fp8).float(), want.float().to(fp8).float())
    gated, sums = hg.linear(x, weight, epilogue=ep.SwiGLU() >> ep.ColumnSum())
    want = FORMULAS["swiglu"](want)
    assert_rounded_once(gated, want)
    assert ((sums - want.sum(0)).abs() <= 1e-3 * want.abs().sum(0) + 1e-4).all()


def test_columns_in_another_order(device):
    stored, order = (
        random_weight(INT4, 72, 264, device=device, exact=True),
        torch.randperm(264, device=device),
    )
    weight = hg.PackedWeight(stored._packed._replace(order=order.int()))
    dense = torch.empty_like(meant(stored)).index_copy_(1, order, meant(stored)).to(BF16)
    assert_same(weight.dequantize(), dense)
    x = [integers(5, 264, device=device)]
    assert_same(*(with_gradients(lambda x, w=w: hg.linear(x, w), x) for w in (weight, dense)))


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_input_and_the_bias_have_gradients_and_no_dense_weight_is_saved(device, activation):
    weight, saved = random_weight(INT4, 288, 264, device=device), []
    tensors = torch.randn(2, 3, 264, device=device).to(BF16), integers(288, device=device)

    def dense(x, bias):
        pre = functional.linear(x, meant(weight).to(x.dtype), bias)
        return FORMULAS[activation](pre) if activation else pre

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours = with_gradients(lambda x, b: hg.linear(x, weight, b, activation=activation), tensors)
    assert_as_accurate(
        ours, with_gradients(dense, tensors), with_gradients(dense, tensors, torch.float64)
    )
    assert saved and all(x.dtype is torch.uint8 or x.numel() < 288 * 264 for x in saved)


def test_autocast_and_the_flop_count(device):
    x, weight = (
        integers(5, 264, device=device, dtype=FP32),
        random_weight(INT4, 72, 264, device=device),
    )
    with torch.autocast(device, BF16), FlopCounterMode(display=False) as counter:
        got = hg.linear(x, weight)
    assert_same(got, hg.linear(x.to(BF16), weight))
    assert counter.get_total_flops() == 2 * 5 * 72 * 264


def test_it_compiles_once_for_any_rows(device):
    weight = random_weight(INT4, 288, 264, device=device)

    def layer(x):
        return hg.linear(x, weight, activation="swiglu")

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = [integers(rows, 264, device=device)]
        with torch.compiler.set_stance(stance):
            assert_same(with_gradients(compiled, x), with_gradients(layer, x))


def test_the_operators_pass_opcheck(device):
    packed, x = random_weight(INT4, 72, 264, device=device)._packed, integers(3, 264, device=device)
    tensors, operators = product.tensors_of(packed), torch.ops.hopper_gemm
    arguments = x.requires_grad_(), tensors, [], *packed.packing, 1, "", [], None, ""
    torch.library.opcheck(operators.packed_product, arguments)
    torch.library.opcheck(operators.dequantize, (tensors, *packed.packing, BF16))


def test_a_row_does_not_depend_on_the_batch_where_that_is_asked(device):
    x, weight = (
        torch.randn(1500, 1024, device=device).to(BF16),
        random_weight(INT4, 64, 1024, device=device),
    )
    with hg.options(batch_invariant=True):
        assert_same(hg.linear(x[:1], weight), hg.linear(x, weight)[:1])


@pytest.mark.gpu
def test_it_sees_a_weight_that_was_written_just_before():
    x, weights = integers(1, 4096), [random_weight(INT4, 4096, 4096, exact=True) for _ in range(2)]
    used, wanted = random_weight(INT4, 4096, 4096), [hg.linear(x, each) for each in weights]
    graph, got = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for source in weights * 4:
            for own, other in zip(used._packed[:3], source._packed[:3], strict=True):
                own.copy_(other)
            got.append(hg.linear(x, used))
    graph.replay()
    assert_same(got, wanted * 4)


@pytest.mark.gpu
def test_a_weight_past_two_to_the_31_bytes():
    last = random_weight(Kind("int8", None), 16, 16384, exact=True)._packed
    codes, scales = last.codes.repeat(8200, 1), last.scales.repeat(1, 8200)
    codes[:-16] = 128
    weight, x = hg.PackedWeight(last._replace(codes=codes, scales=scales)), integers(1, 16384)
    got = hg.linear(x, weight)
    assert_same(got[:, -16:], (x.double() @ last.reference().double().T).to(BF16))
    assert not got[:, :-16].any()
    assert_same(weight.dequantize()[-16:], last.reference().to(BF16))


@pytest.mark.parametrize("rows", [1, 256, 8192])
def test_it_takes_one_launch_unless_many_rows_have_a_residual(rows):
    weight, x = (
        random_weight(INT4, 4096, 4096, device="meta"),
        torch.empty(rows, 4096, dtype=BF16, device="meta"),
    )
    with rehearsing(H100) as kernels:
        hg.linear(x, weight), hg.linear(x, weight, epilogue=ep.Residual(x))
    second = ["dequantize", "gemm"] if rows > 1024 else ["gemm"]
    assert [kernel.name.split("_")[0] for kernel in kernels] == ["gemm", *second]


def test_bad_arguments_are_named(device):
    weight, x = random_weight(INT4, 16, 64, device=device), integers(3, 64, device=device)
    experts, shorter = (
        random_weight(INT4, 2, 16, 64, device=device),
        random_weight(INT4, 8, 64, device=device),
    )
    gated = {"activation": "swiglu"}
    for arguments, options, kind, words in [
        ((x[:, 1:], weight), {}, RuntimeError, r"x is \(3, 63\) and weight is \(16, 64\)"),
        ((x, experts), {}, RuntimeError, r"weight as \(out, in\)"),
        ((x.double(), weight), {}, NotImplementedError, "x is torch.float64"),
        ((x.tolist(), weight), {}, TypeError, "x is a list"),
        ((x.to("meta"), weight), {}, RuntimeError, r"weight.to\(x.device\)"),
        ((x, weight, x[0]), {}, RuntimeError, r"bias is \(64,\)"),
        ((x, weight, 1.0), {}, TypeError, "bias is a float"),
        ((x, weight), {"weight_grad": x}, ValueError, "Drop weight_grad"),
        ((x, weight), {"activation": "swish"}, ValueError, "activation is 'swish'"),
        ((x, (weight, weight)), {}, TypeError, "for a gated activation"),
        ((x, (weight, weight.dequantize())), gated, TypeError, "a pair of them"),
        ((x, (weight, shorter)), gated, RuntimeError, "Give both one shape"),
    ]:
        with pytest.raises(kind, match=words):
            hg.linear(*arguments, **options)


@pytest.mark.cardless
def test_other_ops_say_which_take_a_packed_weight():
    weight, x = random_weight(INT4, 64, 64, device="cpu"), integers(3, 64, device="cpu")
    for op in (hg.matmul, hg.explain, hg.grouped_mm, lambda x, w: hg.rms_norm(x, [64], w)):
        with pytest.raises(TypeError, match=r"is a PackedWeight. Pass its dequantize\(\)"):
            op(x, weight)
