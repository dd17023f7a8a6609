"""The planner of products with packed weights."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.gemm import planning, unpacking
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.gemm.settings import Limits, Settings
from hopper_gemm.plan.card import H100
from hopper_gemm.plan.gemm.plan import UnsupportedError, make_plan
from hopper_gemm.plan.hardware import SMEM_BYTES
from hopper_gemm.plan.packed import planner
from tests.helpers import BF16, CARDS
from tests.ops.packed.random_weights import INT4, KINDS, Kind, random_weight


def problem_of(kind, m, n, k, is_gated=False, experts=0):
    weight = random_weight(kind, *[experts] * bool(experts), n, k, device="meta")._packed
    x, epilogue = torch.empty(m, k, dtype=BF16, device="meta"), (ep.SwiGLU(),) * is_gated
    request = Request.with_epilogue(
        Operand(x), unpacking.operand_of([weight]), ep.base.Chain(epilogue), packing=weight.packing
    )
    request.offs = torch.empty(experts, dtype=torch.int32, device="meta") if experts else None
    return planning.problem_of(request)


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS),
    st.tuples(st.integers(1, 40) | st.integers(1, 9000), st.integers(1, 900), st.integers(1, 9000)),
    st.booleans(),
    st.sampled_from([0, 0, 1, 64]),
    st.sampled_from(CARDS),
    st.builds(Limits, st.none() | st.integers(1, 140), st.booleans()),
)
def test_any_product_on_any_card_gets_a_plan_within_its_limits(
    kind, sizes, gated, experts, card, limits
):
    m, n, k = sizes
    problem = problem_of(kind, m, 32 * n, k, gated, experts)
    assert planner.decodes(problem, None)
    plan = planning.plan_for(problem, None, card, Settings(limits, False, False))
    ctas = plan.schedule.workers.value * math.prod(plan.config.cluster)
    assert plan.spec.decoding and plan.stages >= 3 and plan.spec.smem_bytes <= SMEM_BYTES
    assert ctas <= (limits.max_sms or math.inf) or limits.max_sms >= card.sms
    assert ctas <= card.sms * plan.spec.ctas_per_sm
    assert not (limits.batch_invariant and plan.schedule.split_blocks)


def test_whole_waves_are_not_counted_twice():
    assert planner.ranked(problem_of(INT4, 128, 132 * 128, 4096), H100)[0].tile_n == 128


def test_what_the_kernel_cannot_read_is_dequantised():
    assert not planner.decodes(problem_of(Kind("int4", 96), 1, 64, 960), None)
    assert not planner.decodes(problem_of(INT4, 1, 70, 256, is_gated=True), None)
    assert not planner.decodes(problem_of(INT4, 1, 64, 256), hg.Config())


@pytest.mark.parametrize("text", ["pingpong=true", "tile_m=192", "tile_k=32", "width=8"])
def test_a_config_that_cannot_decode_is_refused(text):
    config = hg.Config.parse(f"tile_n=16,swap_ab=true,cluster=none,{text}")
    with pytest.raises(UnsupportedError, match="a packed weight needs"):
        make_plan(problem_of(INT4, 1, 64, 256), config, H100)


def test_a_stage_never_spans_two_block_scales():
    a, scales = torch.ones(128, 512).to(torch.float8_e4m3fn), torch.ones(128, 4)
    config = hg.Config(tile_m=64, tile_n=128, tile_k=256)
    with pytest.raises(UnsupportedError, match="only a packed weight takes a tile_k of 256"):
        hg.scaled_mm(a, a.T, scales, scales[:1].T, config=config)
