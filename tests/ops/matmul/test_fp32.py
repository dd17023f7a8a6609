import dataclasses
import math
import random

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from tests.helpers import FP32, assert_exact, assert_same, error, exact, operands

pytestmark = pytest.mark.gpu

IN_KERNEL = [
    Config(tile_m=128, tile_n=16, presplit=False, cluster=None),
    Config(tile_m=64, tile_n=32, tile_k=32, presplit=False, cluster=None),
    Config(tile_m=128, tile_n=128, tile_k=32, presplit=False, cluster=None),
]
either_split = pytest.mark.parametrize(
    "config", [Config(), IN_KERNEL[0]], ids=["ahead", "in kernel"]
)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("tiling", IN_KERNEL, ids=str)
def test_splitting_in_the_kernel_is_exact_on_ragged_sizes(tiling, layout):
    draw = random.Random(0)
    for _ in range(12):
        m, n, k = (4 * math.ceil(2 ** draw.uniform(0, 8.5)) for _ in range(3))
        a, b = operands(m, n, k, layout, dtype=FP32)
        cluster = draw.choice([(1, 1), (2, 1), (1, 2), (2, 4)])
        config = dataclasses.replace(tiling, cluster=cluster, stream_k=draw.random() < 0.5)
        assert_exact(a * 1021, b, config=config)  # which fills two terms


@either_split
@pytest.mark.parametrize("k", [32, 300, 8192])
@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
def test_split_terms_keep_fp32s_accuracy(k, sample, config):
    a, b = sample(2048, k, device="cuda"), sample(k, 2048, device="cuda")
    want = exact(a, b, torch.float64)
    assert error(hg.matmul(a, b, config=config), want) <= 2 * error(a @ b, want)


@either_split
def test_all_24_bits_survive_a_product_with_the_identity(config):
    a = torch.randn(300, 300, device="cuda") * 10.0 ** torch.randint(-20, 30, (300, 300)).cuda()
    identity = torch.eye(300, device="cuda")
    assert_same(hg.matmul(a, identity, config=config), a)
    assert_same(hg.matmul(identity, a, config=config), a)


@either_split
def test_inf_nan_and_overflow_come_out_as_in_pytorch(config):
    specials = [math.inf, -math.inf, math.nan, 0.0, 1.0, -1.1, 1.2345e30, -3.3e38, 1e-44]
    values = torch.tensor(specials, device="cuda")
    quiet_low_bits = torch.tensor([0x7F800001], dtype=torch.int32, device="cuda").view(FP32)
    column = torch.cat([values, quiet_low_bits])[:, None]
    got, want = hg.matmul(column, column.T, config=config), column * column.T
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert_same(kind(got), kind(want))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_tf32_is_exact_on_integers(allow_tf32, layout):
    assert_exact(*operands(520, 776, 333, layout, dtype=FP32), config=hg.Config(tile_k=32))
    assert_exact(*operands(8, 776, 512, layout, dtype=FP32))


def test_tf32_rounds_its_operands(allow_tf32):
    a, b = torch.rand(1024, 512, device="cuda"), torch.rand(1024, 512, device="cuda").T
    want = exact(a, b, torch.float64)
    assert 1e-6 < error(hg.matmul(a, b), want) <= 2 * error(a @ b, want)
