"""What `matmul` means. Each test runs on the CPU's reference and on the kernels."""

import math

import pytest
import torch

import hopper_gemm as hg
from tests.helpers import (
    BF16,
    CANARY,
    FP16,
    FP32,
    assert_exact,
    assert_same,
    error,
    exact,
    integers,
    operands,
)
from tests.ops.operands import BATCHES, VIEWS


@pytest.mark.parametrize(("m", "n"), [(0, 5), (5, 0), (0, 0)])
def test_an_empty_side_gives_an_empty_result(device, m, n):
    assert hg.matmul(*operands(m, n, 8, device=device)).shape == (m, n)


def test_an_empty_k_gives_zeros(device):
    a, b = operands(5, 7, 0, device=device)
    assert_exact(a, b)
    assert_same(hg.matmul(a, b, out_dtype=FP32), torch.zeros(5, 7, device=device))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 300, 7), (300, 1, 7), (3, 5, 1), (129, 257, 65)])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_tiny_and_ragged_sizes(device, sizes, dtype):
    assert_exact(*operands(*sizes, device=device, dtype=dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("out_dtype", [BF16, FP16, FP32])
def test_dtypes(device, dtype, out_dtype):
    assert_exact(*operands(264, 520, 200, device=device, dtype=dtype), out_dtype, hg.Config())


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_operands_with_any_strides(device, view, dtype):
    a, b = operands(140, 268, 100, "nn", device=device, dtype=dtype)
    assert_exact(VIEWS[view](a), VIEWS[view](b), FP32)


OUTPUTS = {
    "an aligned slice": lambda x: x[8:148, 16:280],
    "a slice that ends off alignment": lambda x: x[8:148, 16:277],
    "an unaligned slice": lambda x: x[3:143, 5:266],
    "column-major": lambda x: x.T[8:152, 16:280],
    "stepped": lambda x: x[:280:2, :522:2],
}


@pytest.mark.parametrize("view", OUTPUTS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_out_leaves_its_neighbours_alone(device, view, dtype):
    memory = torch.full((544, 544), CANARY, dtype=dtype, device=device)
    want = memory.clone()
    out = OUTPUTS[view](memory)
    a, b = operands(*out.shape, 72, device=device)
    OUTPUTS[view](want).copy_(exact(a, b, dtype))
    hg.matmul(a, b, out=out, out_dtype=dtype)
    assert_same(memory, want)


@pytest.mark.parametrize("shift", [0, 100])
@pytest.mark.parametrize("which", [0, 1])
def test_out_may_overlap_an_input(device, shift, which):
    size = 3000 if device == "cuda" else 200
    memory = integers(size + shift, size, device=device)
    pair = [integers(size, size, device=device)] * 2
    pair[which] = memory[:size]
    want = exact(*pair)
    assert_same(hg.matmul(*pair, out=memory[shift:]), want)


def test_an_empty_out_is_resized(device):
    a, b = operands(9, 16, 8, device=device)
    out = a.new_empty(0)
    hg.matmul(a, b, out=out)
    assert_same(out, exact(a, b))


def test_writing_out_is_noticed_by_autograd(device):
    a, b = operands(8, 8, 8, device=device)
    out = a.new_zeros(8, 8)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    hg.matmul(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(("a_shape", "b_shape"), BATCHES)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_vectors_batches_and_broadcasting(device, a_shape, b_shape, dtype):
    a, b = (integers(*shape, device=device, dtype=dtype) for shape in (a_shape, b_shape))
    result = hg.matmul(a, b)
    assert_same(result, exact(a, b))
    assert result.is_contiguous()
    assert_exact(a, b)


def test_attention_heads_and_a_permuted_out(device):
    q, k = (integers(2, 2, 70, 3, 64, device=device).transpose(2, 3) for _ in range(2))
    assert_exact(q[0], k[0].mT)
    out = q.new_empty(3, 2, 2, 70, 70).permute(2, 1, 0, 3, 4)
    assert_same(hg.matmul(q, k.mT, out=out), exact(q, k.mT))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_nan_and_inf_stay_in_their_row(device, value, dtype):
    a, b = operands(300, 520, 200, device=device, dtype=dtype)
    a[131, 199] = value
    assert_exact(a, b)
    assert hg.matmul(a, b).isfinite().all(1).tolist() == [row != 131 for row in range(300)]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("sizes", [(520, 776, 1000), (8, 1024, 4096)])
def test_error_is_at_most_twice_pytorchs(device, dtype, sizes):
    m, n, k = sizes
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in [(m, k), (k, n)])
    want = exact(a, b, torch.float64)
    ours, theirs = hg.matmul(a, b), a @ b
    assert error(ours, want) <= 2 * error(theirs, want)
    assert (ours - want).abs().max() <= 2 * (theirs - want).abs().max()


def test_a_scale_comes_before_rounding(device):
    a = torch.full((64, 512), 32.0, dtype=FP16, device=device)  # the sums overflow fp16
    assert_same(hg.matmul(a, a.T, epilogue=hg.epilogues.Scale(2**-10)), a.new_full((64, 64), 512.0))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [65536, 65537])
def test_an_output_past_two_to_the_31_elements(n):
    a, b = operands(32776, n, 64)
    assert_same(hg.matmul(a, b)[-300:], exact(a[-300:], b))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [65536, 65537])
def test_an_operand_past_two_to_the_31_elements(k):
    a, b = operands(32776, 64, k)
    assert_same(hg.matmul(a, b, out_dtype=FP32)[-300:], exact(a[-300:], b, FP32))
