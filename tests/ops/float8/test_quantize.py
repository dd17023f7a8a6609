"""`quantize`, and the epilogue that does the same."""

import math

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, assert_same, integers, operands
from tests.ops.float8.problems import HYBRID, problem

BLOCKS = [(1, 128), (128, 1), (128, 128), (256, 256), (1, None), (None, 1), None]


def varied(rows, cols, device, dtype=BF16):
    """No two blocks have the same absmax."""
    sizes = torch.rand(rows, 1, device=device) * torch.rand(cols, device=device)
    return (torch.randn(rows, cols, device=device) * 100 * sizes).to(dtype)


def assert_quantized(x, block, data, scales):
    """Spells the meaning out block by block, where that is quick, and else line by line."""
    largest = torch.finfo(data.dtype).max
    x, (rows, cols) = x.float().cpu(), block or (None, None)
    rows, cols = rows or x.shape[0], cols or x.shape[1]
    bands = torch.stack([band.abs().amax(0) for band in x.split(rows)])
    absmax = torch.stack([part.amax(1) for part in bands.split(cols, 1)], 1)
    want = (absmax * (1 / largest)).clamp(min=2.0**-126)
    assert_same(scales.cpu(), want)
    each = want.reciprocal().repeat_interleave(rows, 0).repeat_interleave(cols, 1)
    values = (x * each[: x.shape[0], : x.shape[1]]).clamp(-largest, largest)
    assert_same(data.cpu().float(), values.to(data.dtype).float())
    assert data.is_contiguous()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("shape", [(520, 776), (131, 257)], ids=str)
def test_each_block_with_the_transposed_copy(device, block, shape):
    x = varied(*shape, device)
    data, scales, data_t, scales_t = hg.quantize(x, block=block, transposed=True)
    assert_quantized(x, block, data, scales)
    assert_quantized(x.T, block, data_t, scales_t)


@pytest.mark.parametrize("cols", [8, 1544, 4096, 14336, 16392])
def test_rows_of_any_length(device, cols):
    x = varied(43, cols, device)
    assert_quantized(x, (1, None), *hg.quantize(x, block=(1, cols)))


@pytest.mark.parametrize("length", [8, 1544, 16392])
def test_rows_of_any_length_that_lie_across_memory(device, length):
    """As a backward pass has them."""
    x = varied(length, 40, device).T
    assert_quantized(x, (1, None), *hg.quantize(x, block=(1, None)))


@pytest.mark.parametrize("block", [(1, 128), (256, 256), (1, None)], ids=str)
def test_other_strides_and_dtypes(device, block):
    for x, dtype in [
        (varied(392, 264, device, FP32).T, E5M2),
        (varied(9, 600, device, FP16)[:, 1::2], E4M3),
    ]:
        assert_quantized(x, block, *hg.quantize(x, block=block, dtype=dtype))


@pytest.mark.parametrize("block", [(1, 128), (256, 256), None], ids=str)
def test_zeros_nan_and_inf(device, block):
    x = torch.zeros(520, 776, dtype=BF16, device=device)
    data, scales, *_ = hg.quantize(x, block=block, transposed=True)
    assert (data.float() == 0).all() and (scales > 0).all() and scales.isfinite().all()
    x[3, 4], x[3, 5], x[300, 700] = math.nan, 1, -math.inf
    data, scales, *_ = hg.quantize(x, block=block, transposed=True)
    assert_same(data.float().isnan(), x.isnan())
    assert data[300, 700].float() == -448 and scales.isfinite().all()


def test_an_empty_matrix(device):
    results = hg.quantize(torch.empty(0, 200, device=device), transposed=True)
    assert [x.shape for x in results] == [(0, 200), (0, 2), (200, 0), (200, 0)]


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    x = torch.ones(32776, 65536, dtype=BF16, device="cuda")
    x[-8:] = varied(8, 65536, "cuda")
    data, scales, data_t, _ = hg.quantize(x, block=(256, 256), transposed=True)
    assert_quantized(x[-8:], (256, 256), data[-8:], scales[-1:])
    assert_same(data_t[:, -8:].float(), data[-8:].float().T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": (1, 64)}, r"block is \(1, 64\). Use \(1, 128\)"),
        ({"block": 128}, "block is 128"),
        ({"dtype": BF16}, "dtype is torch.bfloat16"),
        ({"x": torch.ones(2, 3, 4)}, "flatten"),
        ({"x": torch.ones(2, 3).int()}, "x is torch.int32"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        hg.quantize(**{"x": torch.ones(2, 3)} | options)


def is_fused(a, b, epilogue, config):
    return "quantize" in hg.explain(a, b, epilogue=epilogue, config=config).kernel_name


@pytest.mark.parametrize(
    ("block", "config", "fuses"),
    [
        ((256, 256), None, True),
        ((256, 256), Config(cluster=2, sms=6), True),
        ((256, 256), Config(cluster=(2, 8)), True),
        ((256, 256), Config(cluster=16), True),
        ((256, 256), Config(cluster=None), False),
        ((256, 256), Config(stream_k=True), False),
        ((1, 128), Config(stream_k=True), True),
        ((1, 128), Config(tile_n=128, pingpong=True), True),
        ((128, 128), Config(), False),
    ],
    ids=str,
)
def test_the_epilogue_means_the_same_fused_or_not(device, block, config, fuses):
    a, b = operands(2180, 2320, 200, device=device)
    rows, bias = torch.rand(2180, device=device), 64 * integers(2320, device=device)
    chain = ep.Bias(bias) >> ep.RowScale(rows)
    data, scales = hg.matmul(a, b, epilogue=chain >> ep.Quantize(block), config=config)
    assert is_fused(a, b, chain >> ep.Quantize(block), config) == fuses
    assert_quantized((a.float() @ b.float() + bias) * rows[:, None], block, data, scales)


@pytest.mark.parametrize("sizes", [(2600, 2320, 528), (100, 70, 64), (8, 16, 0)], ids=str)
def test_tiles_in_and_tiles_out(device, sizes):
    arguments, want = problem("256x256", *sizes, device)
    epilogue = ep.Quantize((256, 256), E5M2)
    assert_quantized(want, (256, 256), *hg.scaled_mm(*arguments, epilogue=epilogue, config=HYBRID))


def test_further_outputs_keep_their_dtype_and_come_before_the_scales(device):
    a, b = operands(264, 512, 72, device=device)
    data, pre, scales = hg.matmul(a, b, epilogue=ep.Keep() >> ep.Relu() >> ep.Quantize())
    assert_same(pre, (a.float() @ b.float()).to(BF16))
    assert_quantized((a.float() @ b.float()).relu(), (1, 128), data, scales)


def test_it_compiles_whole(device):
    def function(x, w):
        (a, scale_a), (b, scale_b) = hg.quantize(x), hg.quantize(w, block=(128, 128))
        data, scales = hg.scaled_mm(a, b.T, scale_a, scale_b.T, epilogue=ep.Quantize())
        return data.float(), scales + 0

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for m in (200, 300):
        x, w = varied(m, 400, device), varied(272, 400, device)
        assert_same(compiled(x, w), function(x, w))
