import dataclasses
import math

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.bench.runner import plan_of
from hopper_gemm.bench.shapes import Shape, suite, suite_names
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.gemm.plan import MAX_WORKSPACE_BYTES
from tests.helpers import BF16, FP32, meta


@pytest.mark.parametrize("size", [4096, 8192, 16384])
def test_large_squares_get_the_hybrid_launch_and_no_extra_memory(size):
    text = str(hg.explain(*meta(size, size, size)))
    assert "112 CTAs in clusters of" in text and "16 CTAs in clusters of" in text
    assert "workspace      none" in text and "copies         none" in text


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_no_layout_is_copied(layout):
    plan = plan_of(Gemm(Shape(1000, 2000, 3000, layout)), hg.Config())
    assert plan.operands.copies == [None, None]
    assert f"_{layout}_" in plan.spec.name


@pytest.mark.parametrize("sizes", [(1024, 1024, 1024), (128, 28672, 4096), (128, 4096, 14336)])
def test_a_call_that_is_short_or_bound_by_memory_gets_no_cluster_of_16(sizes):
    assert math.prod(hg.explain(*meta(*sizes)).config.cluster) <= 8


def test_only_a_plain_product_with_a_k_major_b_gets_the_largest_tile():
    a, b = meta(16384, 16384, 16384)
    assert hg.explain(a, b).config.tile_n == 208
    assert hg.explain(a, b.contiguous()).config.tile_n != 208
    assert hg.explain(a, b, out_dtype=FP32).config.tile_n != 208
    assert hg.explain(a, b, epilogue=hg.epilogues.Relu()).config.tile_n != 208


@pytest.mark.parametrize("max_sms", [7, 15, 31, 124])
def test_a_limit_on_sms_is_used_nearly_whole(max_sms):
    with hg.options(max_sms=max_sms):
        plan = plan_of(Gemm(Shape(8192, 8192, 8192)), None)
    used = plan.schedule.workers.value * math.prod(plan.config.cluster)
    assert 0.85 * max_sms <= used <= max_sms


def test_only_tall_blocks_of_fp8_need_ctas_to_pair_up_along_m():
    def cluster(m, block):
        epilogue = hg.epilogues.Quantize(block)
        return hg.explain(*meta(m, 28672, 4096), epilogue=epilogue).config.cluster

    assert cluster(128, (1, 128))[0] == 1
    assert cluster(128, (256, 256))[0] == cluster(640, (256, 256))[0] == 2


def test_decode_swaps_the_operands():
    assert hg.explain(*meta(1, 4096, 14336)).config.swap_ab


@pytest.mark.parametrize("sizes", [(1, 4096, 14336), (3, 3840, 13312), (16, 8192, 8192)])
def test_a_large_weight_is_read_by_most_sms(sizes):
    plan = plan_of(Gemm(Shape(*sizes)), None)
    assert plan.schedule.workers.value * math.prod(plan.config.cluster) > 100


@pytest.mark.parametrize("sizes", [(24, 4900, 2408), (2075, 192, 1828)])
def test_fp32_does_not_double_up_on_only_a_few_sms(sizes):
    """Those SMs would take half as long again as the others."""
    assert plan_of(Gemm(Shape(*sizes), "fp32"), None).config.workers is None


def test_two_ctas_on_an_sm_are_one_wave_and_give_way_only_to_a_real_cap():
    a, b = meta(16, 16384, 4096, FP32)
    free = hg.explain(a, b)
    assert free.config.workers == 264 and "waves          1.00" in str(free)
    with hg.options(max_sms=132):
        assert hg.explain(a, b).config == free.config
    with hg.options(max_sms=116):
        assert "116 CTAs" in str(hg.explain(a, b, config=free.config))


def test_a_weight_gradient_is_cut_along_k():
    explanation = hg.explain(*meta(768, 768, 65536))
    assert explanation.config.stream_k and 0 < explanation.workspace_bytes <= MAX_WORKSPACE_BYTES
    assert explanation.kernel_name.startswith("gemm_bf16_bf16_nt_")


def test_a_short_k_hides_its_epilogue():
    assert hg.explain(*meta(65536, 2304, 768)).config.pingpong


def test_m_from_1_to_4096_needs_a_handful_of_kernels():
    names = {hg.explain(*meta(m, 4096, 4096)).kernel_name for m in range(1, 4097)}
    assert 2 <= len(names) <= 11


@pytest.mark.parametrize("scale", [1, 10])
def test_every_suite_is_planned_within_the_workspace_limit(scale):
    for shape in (shape for name in suite_names() for shape in suite(name)):
        larger = dataclasses.replace(shape, m=shape.m * scale, n=shape.n * scale, k=shape.k * scale)
        assert plan_of(Gemm(larger), None).workspace_bytes <= MAX_WORKSPACE_BYTES


def test_explain_names_copies_and_draws_the_tiles():
    text = str(hg.explain(*meta(256, 512, 4097), config=hg.Config(cluster=2), picture=True))
    assert f"a: {256 * 4160 * 2:,} bytes, by copy_16bit" in text
    assert text.splitlines()[-2:] == ["0a 2a", "1a 3a"]


def test_an_empty_product_is_explained_too():
    assert hg.explain(*meta(0, 8, 8)).kernel_name is None


def test_a_broadcast_operand_is_copied_once():
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(64, 9), (5, 9, 64)])
    assert f"a: {64 * 16 * 2:,} bytes" in str(hg.explain(a, b))


def test_batches_that_share_a_weight_become_one_matrix():
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(4, 5, 6, 64), (64, 8)])
    assert "problem        (120 x 64) @ (64 x 8)" in str(hg.explain(a, b))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"stages": 5}, "holds 4 stages"),
        ({"tile_m": 256, "tile_n": 256}, "accumulator registers"),
        ({"pingpong": True}, "accumulator registers"),
        ({"tile_n": 16}, "smaller cluster"),
        ({"sms": 4}, "no cluster of 8"),
        ({"sms": 16, "workers": 3}, "at most 2"),
        ({"sms": 16, "persistent": False}, "Drop sms"),
        ({"stream_k": True, "workers": 1000}, "fewer workers"),
    ],
)
def test_supports_says_why_not(fields, reason):
    support = hg.supports(*meta(4096, 4096, 4096), config=hg.Config(**fields))
    assert not support and reason in support.reason


def test_supports_says_yes():
    support = hg.supports(*meta(4097, 1, 3), config=hg.Config())
    assert support and support.reason is None


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((2**31, 8, 8), BF16), ((8, 2**31, 8), BF16), ((8, 8, 2**31), BF16), ((8, 8, 2**29), FP32)],
)
def test_sizes_past_the_limit_are_refused(sizes, dtype):
    with pytest.raises(ValueError, match=r"too large.*in parts"):
        hg.matmul(*meta(*sizes, dtype=dtype))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "tf32", "fp8"])
@pytest.mark.parametrize("size", ["m", "n", "k", "batch"])
def test_the_documented_limit_plans_and_one_more_does_not(size, dtype):
    limit = (2**31 - 2**12) // (6 if (size, dtype) == ("k", "fp32") else 1)
    for others in (Shape(1, 1, 1), Shape(8, 8, 8, "tn"), Shape(64, 64, 64)):
        plan = plan_of(Gemm(dataclasses.replace(others, **{size: limit}), dtype), None)
        assert plan.schedule.split_workers.value * plan.schedule.k_steps < 2**31
        with pytest.raises(ValueError, match=f"the limit is {limit:,}"):
            plan_of(Gemm(dataclasses.replace(others, **{size: limit + 1}), dtype), None)


def test_fp32_follows_pytorchs_setting(request):
    operands = meta(512, 512, 512, FP32)
    assert "promoted" in hg.explain(*operands).kernel_name
    request.getfixturevalue("allow_tf32")
    assert "tf32" in hg.explain(*operands).kernel_name


@pytest.mark.parametrize("sizes", [(1, 4096, 4096), (256, 256, 256), (8192, 128, 2048)])
def test_thin_fp32_is_split_in_the_kernel_unless_its_bits_must_not_depend_on_the_batch(sizes):
    assert "copies         none" in str(hg.explain(*meta(*sizes, FP32)))
    with hg.options(batch_invariant=True):
        assert hg.explain(*meta(*sizes, FP32)).config.presplit


def test_large_fp32_is_split_ahead_and_so_is_a_gates():
    assert hg.explain(*meta(8192, 8192, 8192, FP32)).config.presplit
    gated = {"epilogue": hg.epilogues.SwiGLU()}
    assert hg.explain(*meta(16, 256, 256, FP32), **gated).config.presplit
    config = hg.Config(tile_n=64, tile_k=32, cluster=None, presplit=False)
    assert "Drop presplit" in hg.supports(*meta(16, 256, 256, FP32), config=config, **gated).reason


def test_atomic_sums_obey_deterministic_mode():
    config = hg.Config(stream_k=True, atomic=True)
    assert "atomic" in hg.explain(*meta(512, 512, 4096), config=config).kernel_name
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic" not in hg.explain(*meta(512, 512, 4096), config=config).kernel_name
    finally:
        torch.use_deterministic_algorithms(False)
