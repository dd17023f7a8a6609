"""Streams, threads, graphs and a shared card."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm.runtime import driver
from tests.helpers import BF16, FP32, assert_same, exact, integers, operands, run_python

pytestmark = pytest.mark.gpu

CONFIGS = [Config(), Config(stream_k=True), Config(stream_k=True, atomic=True), None]
PRELUDE = """
import threading, torch, hopper_gemm as hg
from tests.helpers import *
a, b = operands(2600, 2600, 1001)
config = hg.Config(stream_k=True)
"""


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_call_is_ordered_on_the_current_stream(config):
    a, b = operands(2600, 2600, 512)
    hg.matmul(a, b, config=config)
    late = torch.zeros_like(a)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        result = hg.matmul(late, b, config=config).clone()
    side.synchronize()
    assert_same(result, exact(a, b))


def test_a_warm_call_does_not_wait_for_the_gpu():
    a, b = operands(2600, 2600, 1001)
    hg.matmul(a, b, config=CONFIGS[1])
    torch.cuda._sleep(1_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    hg.matmul(a, b, config=CONFIGS[1])
    assert not asleep.query()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("m", [16, 2560])
def test_each_call_sees_all_of_the_one_before(config, m):
    # With 25 blocks, the second launch of the hybrid pair finishes long before the first.
    order = torch.randperm(2560, device="cuda")
    shuffle = torch.eye(2560, dtype=BF16, device="cuda")[:, order]
    want = integers(m, 2560)
    buffers = [want.clone(), torch.empty_like(want)]
    for step in range(20):
        hg.matmul(buffers[step % 2], shuffle, out=buffers[1 - step % 2], config=config)
    for _ in range(20):
        want = want[:, order]
    assert_same(buffers[0], want)


def test_streams_do_not_share_a_workspace():
    config = Config(cluster=None, stream_k=True, workers=30)
    pairs = [operands(384, 512, 8192) for _ in range(4)]
    streams = [torch.cuda.Stream() for _ in pairs]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for pair, stream in zip(pairs, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append((pair, hg.matmul(*pair, out_dtype=FP32, config=config)))
    torch.cuda.synchronize()
    for pair, result in results:
        assert_same(result, exact(*pair, FP32))


def test_threads_may_call_at_once():
    pairs = [operands(300 + 8 * index, 520, 2048) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: hg.matmul(*pair), pairs))
    for pair, result in zip(pairs, results, strict=True):
        assert_same(result, exact(*pair))


def test_a_stream_k_graph_replays_the_same_bits():
    a, b = (torch.randn(shape, device="cuda").to(BF16) for shape in [(512, 4096), (4096, 512)])
    config = Config(stream_k=True)
    want = hg.matmul(a, b, out_dtype=FP32, config=config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = hg.matmul(a, b, out_dtype=FP32, config=config)
    larger = operands(3000, 2600, 4096)
    for _ in range(100):
        hg.matmul(*larger, config=config)
        result.zero_()
        graph.replay()
        assert_same(result, want)


FIRST_CALLS = {
    "in a new thread": """
out = torch.empty_like(exact(a, b))
torch.empty(64 << 20, dtype=torch.uint8, device="cuda")  # so that the thread allocates nothing
thread = threading.Thread(target=lambda: hg.matmul(a, b, out=out, config=config))
thread.start()
thread.join()
print(torch.equal(out, exact(a, b)))
""",
    "inside a capture": """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = hg.matmul(a, b, config=config)
a.neg_()
graph.replay()
print(torch.equal(out, exact(a, b)))
""",
    "with no cache folder": """
import os
os.environ["HOPPER_GEMM_CACHE_DIR"] = "/dev/null/cache"
print(torch.equal(hg.matmul(a, b, config=config), exact(a, b)))
""",
}


@pytest.mark.parametrize("where", FIRST_CALLS)
def test_a_first_call(where):
    assert run_python(PRELUDE + FIRST_CALLS[where]) == "True"


def test_blocking_launches():
    code = PRELUDE + "assert_exact(a, b, config=config); assert_exact(a, b, config=hg.Config())"
    assert run_python(code + "; print('exact')", CUDA_LAUNCH_BLOCKING=1) == "exact"


# Spins until the host sets its flag, or for about 20 s.
HOLDER = b"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry hold(.param .u64 flag) {
    .reg .u64 address, deadline, now;
    .reg .u32 released;
    .reg .pred spin;
    ld.param.u64 address, [flag];
    mov.u64 deadline, %globaltimer;
    add.u64 deadline, deadline, 20000000000;
again:
    ld.volatile.u32 released, [address];
    mov.u64 now, %globaltimer;
    setp.eq.u32 spin, released, 0;
    setp.lt.and.u64 spin, now, deadline, spin;
    @spin bra again;
}\0"""


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_another_kernel_holding_20_sms(config):
    a, b = operands(2600, 2600, 1024)
    out = hg.matmul(a, b, config=config).zero_()
    hold = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", HOLDER), b"hold")
    smem = 200 << 10
    attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", hold, attribute, smem)
    flag = torch.zeros(1, dtype=torch.int32).pin_memory()
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    arguments = ((flag.data_ptr(),), (ctypes.c_void_p,))
    driver.call("cuLaunchKernel", hold, 20, 1, 1, 32, 1, 1, smem, other.cuda_stream, arguments, 0)
    hg.matmul(a, b, out=out, config=config)
    torch.cuda.current_stream().synchronize()
    was_held_throughout = not other.query()
    flag.fill_(1)
    other.synchronize()
    assert was_held_throughout
    assert_same(out, exact(a, b))
