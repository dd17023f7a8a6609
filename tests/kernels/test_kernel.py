"""The kernel under every kind of config, exact on small integers."""

import dataclasses
import math
import random

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm.gemm import planning
from hopper_gemm.plan.card import CLUSTER_SIZES, H100
from hopper_gemm.plan.gemm import planner
from hopper_gemm.runtime import compiler, driver, gpu, streams
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    assert_exact,
    assert_same,
    integers,
    meta,
    operands,
    problem_for,
)
from tests.plan.strategies import CLUSTERS

pytestmark = pytest.mark.gpu

TILINGS = dict.fromkeys(
    tiling for m in (16, 136) for tiling in planner.tilings(problem_for(*meta(m, 4096, 4096)), H100)
)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("tile_k", [32, 64, 128])
@pytest.mark.quick
def test_layouts_and_depths_under_the_hybrid_launch(layout, tile_k):
    assert_exact(*operands(2600, 2312, 712, layout), FP32, Config(tile_k=tile_k))


@pytest.mark.parametrize("out_dtype", [FP32, BF16], ids=str)  # only 16-bit stores are deferred
@pytest.mark.parametrize("k", [1, 8, 56, 64, 72, 136, 256, 264, 320, 328])
def test_k_around_the_pipelines_length_and_the_deferred_stores(k, out_dtype):
    assert_exact(*operands(4200, 2304, k), out_dtype, Config())


@pytest.mark.parametrize("cluster", [8, 16])
@pytest.mark.parametrize("stream_k", [False, True])
def test_a_deferred_store_outlasts_tiles_that_store_nothing(cluster, stream_k):
    a, b = integers(3, 2700, 136), integers(3, 136, 2312, layout="t")
    assert_exact(a, b, BF16, Config(cluster=cluster, stream_k=stream_k))


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.parametrize("config", [Config(), Config(cluster=2), Config(stream_k=True)], ids=str)
def test_sizes_around_a_tile_a_cluster_a_supertile_and_a_wave(step, config):
    for m, n in [(128, 256), (512, 512), (2048, 2048), (1536, 2816)]:
        for rows in (m - step, m, m + step):
            for cols in (n - step, n, n + step):
                assert_exact(*operands(rows, cols, 328), FP32, config)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_operands_shorter_than_a_tile(cluster):
    for m, n in [(1, 8), (7, 3000), (9, 40), (37, 136), (3000, 24), (127, 248)]:
        assert_exact(*operands(m, n, 200), FP32, Config(cluster=cluster))


def random_schedule(draw):
    stream_k = draw.random() < 0.6
    limits = [{}, {"persistent": False}, {"sms": draw.randint(8, 132)}]
    return {
        "cluster": draw.choice(CLUSTERS),
        "hybrid": draw.random() < 0.7,
        "traversal": draw.choice(["serpentine", "raster"]),
        "supertile_m": draw.choice([1, 700, 2048]),
        "reverse_k": draw.random() < 0.5,
        "stream_k": stream_k,
        "max_splits": draw.choice([None, 2, 3, 7]) if stream_k else None,
        **draw.choice([*limits, {}, {"workers": draw.randint(1, 30)}]),
    }


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_and_configs(seed):
    draw = random.Random(seed)
    dtype, out_dtype = draw.choice([BF16, BF16, FP16, FP32]), draw.choice([BF16, FP16, FP32, FP32])
    layout, multiple = draw.choice(["nn", "nt", "tn", "tt"]), draw.choice([8, 8, 8, 1])
    atomic, swap_ab = draw.random() < 0.25, draw.random() < 0.25
    tile = None
    while not tile or not hg.supports(*meta(64, 64, 64, dtype), config=Config(cluster=1, **tile)):
        tile = {
            "tile_m": draw.choice([64, 128, 192, 256]),
            "tile_n": draw.randrange(16, 257, 16),
            "tile_k": draw.choice([32, 64, 128]),
            "stages": draw.choice([None, 2, 3]),
            "pingpong": draw.random() < 0.4,
        }
    runs = 0
    while runs < 12:
        m, n, k = (math.ceil(2 ** draw.uniform(2, 11.7) / multiple) * multiple for _ in range(3))
        batch = draw.choice([(), (), (3,)])
        a = integers(*batch, m, k + 8, layout=layout[0], dtype=dtype)[..., :k]
        b = integers(*batch, k, n, layout=layout[1], dtype=dtype)
        schedule = random_schedule(draw)
        config = Config(**tile, **schedule, swap_ab=swap_ab, atomic=atomic and schedule["stream_k"])
        if hg.supports(a, b, config=config, out_dtype=out_dtype):
            assert_exact(a, b, out_dtype, config)
            runs += 1


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_under_the_planner(seed):
    draw = random.Random(seed)
    for _ in range(40):
        m = math.ceil(2 ** draw.uniform(0, 12.5))
        n, k = (math.ceil(2 ** draw.uniform(0, 10)) * 8 for _ in range(2))
        assert_exact(*operands(m, n, k))


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.quick
def test_each_of_the_planners_tilings_with_stream_k(tiling):
    config = dataclasses.replace(tiling, cluster=2, stream_k=True)
    assert_exact(*operands(2504, 3000, 1096), config=config)


@pytest.mark.parametrize("splits", [2, 3, 7, None])
def test_stream_k_gives_the_same_bits_each_time(splits):
    a, b = torch.randn(640, 8192, device="cuda").to(BF16), torch.randn(8192, 768, device="cuda")
    config = Config(cluster=None, stream_k=True, max_splits=splits)
    first, *others = (hg.matmul(a, b.to(BF16), out_dtype=FP32, config=config) for _ in range(30))
    for other in others:
        assert_same(other, first)


def test_a_data_parallel_plan_allocates_only_its_output():
    a, b = operands(4096, 4096, 512)
    hg.matmul(a, b, config=Config())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = hg.matmul(a, b, config=Config())
    assert torch.cuda.max_memory_allocated() - before == result.nbytes


def test_the_card_fits_the_real_kernel_as_it_fits_the_probe(tmp_path):
    card = streams.current_card(0)
    plan = planning.plan_for(problem_for(*meta(8, 8, 8)), Config(), card)
    compiler.build(plan.kernels()[0], keep_cubin_in=tmp_path)
    [cubin] = tmp_path.glob("*.cubin")
    module = driver.call("cuModuleLoadData", cubin.read_bytes())
    [function] = driver.call("cuModuleEnumerateFunctions", 1, module)
    driver.call("cuFuncLoad", function)
    launch = (function, plan.spec.threads, plan.spec.smem_bytes)
    assert card.clusters == tuple(gpu.cluster_capacity(*launch, size) for size in CLUSTER_SIZES)
