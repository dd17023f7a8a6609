"""Streams, threads, graphs and a shared card."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm.runtime import counters, driver, streams
from tests.helpers import (
    BF16,
    FP32,
    assert_same,
    destroy_stream,
    exact,
    integers,
    new_stream,
    operands,
    run_python,
)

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
    config = Config(cluster=None, stream_k=True, workers=31)
    pairs = [operands(384, 512, 8192) for _ in range(4)]
    assert hg.explain(*pairs[0], config=config).workspace_bytes
    sides = [torch.cuda.Stream() for _ in pairs]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for pair, stream in zip(pairs, sides, strict=True):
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


@pytest.mark.parametrize(
    ("shape", "config"), [((1024, 1024, 2048), CONFIGS[1]), ((768, 3072, 4096), None)], ids=str
)
def test_threads_may_share_a_stream_and_a_hybrid_stream_k(shape, config):
    def wrong_results(pair):
        want = exact(*pair)
        return sum((hg.matmul(*pair, config=config) != want).any() for _ in range(320))

    pairs = [operands(*shape) for _ in range(4)]
    hg.matmul(*pairs[0], config=config)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(wrong_results, pairs)) == 0


def test_streams_that_are_destroyed_while_they_run():
    config = Config(cluster=None, stream_k=True, workers=31)  # several such calls fit at once
    pairs = [operands(384, 512, 65536) for _ in range(2)]
    assert hg.explain(*pairs[0], config=config).workspace_bytes
    hg.matmul(*pairs[0], out_dtype=FP32, config=config)
    torch.cuda.synchronize()
    handles, results = set(), []
    for turn in range(400):
        with torch.cuda.stream(stream := new_stream()):
            results += [hg.matmul(*pairs[turn % 2], out_dtype=FP32, config=config) for _ in "ab"]
        handles.add(stream.cuda_stream)
        destroy_stream(stream)
    torch.cuda.synchronize()
    assert len(handles) < 400
    wants = [exact(*pair, FP32) for pair in pairs]
    assert all(torch.equal(got, wants[index // 2 % 2]) for index, got in enumerate(results))


def test_graphs_that_have_gone_give_their_counters_back(monkeypatch):
    (a, b), config = operands(256, 256, 4096), CONFIGS[1]
    want, kept, slabs, new_slab = exact(a, b), [], [], counters._new_slab
    hg.matmul(a, b, config=config)
    monkeypatch.setattr(counters, "_new_slab", lambda: slabs.append(1) or new_slab())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for turn in range(600):  # a slab has 170 sets
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=kept[0][0].pool() if kept else None)
            result = hg.matmul(a, b, config=config)
            address = streams.run_on(0, lambda stream, _: stream.counters(), None)
            graph.capture_end()
            assert address not in [own for _, own in kept]
            kept += [(graph, address)] * (turn % 100 == 0)
            graph.replay()
            assert torch.equal(result, want)
    assert len(slabs) <= 1


GREEN = """
from torch.cuda.green_contexts import GreenContext
pairs = [operands(*shape) for shape in [(4096, 4096, 1024), (768, 3072, 4096), (16, 4096, 8192)]]
wants = [exact(*pair) for pair in pairs]

def check():
    results = [hg.matmul(*pair) for pair in pairs]
    logits = torch.zeros(8, 200_000, device="cuda")  # a row takes a cluster of 8
    loss = hg.cross_entropy(logits, torch.zeros(8, dtype=torch.int64, device="cuda"))
    assert all(map(torch.equal, results, wants)) and abs(loss.exp() - 200_000) < 1
    print(str(hg.explain(*pairs[0])).split(" SMs")[0].split()[-1])
    torch.cuda.current_stream().synchronize()

check()
for sms in (16, 64, 24):
    context = GreenContext.create(num_sms=sms, device_id=0)
    context.set_context()
    check()
    context.pop_context()
    with torch.cuda.stream(context.Stream()):  # while the primary context is current
        check()
    check()
"""


def test_each_green_context_is_planned_for():
    whole = str(torch.cuda.get_device_properties(0).multi_processor_count)
    seen = run_python(PRELUDE + GREEN).split()
    assert seen == [whole, "16", "16", whole, "64", "64", whole, "24", "24", whole]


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


def load_holder():
    """Returns a function that launches it. Each CTA takes a whole SM, as NCCL's would."""
    hold = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", HOLDER), b"hold")
    smem = 200 << 10
    attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", hold, attribute, smem)

    def launch(sms, flag, stream):
        arguments = (flag.data_ptr(),), (ctypes.c_void_p,)
        grid = sms, 1, 1, 32, 1, 1
        driver.call("cuLaunchKernel", hold, *grid, smem, stream.cuda_stream, arguments, 0)

    return launch


@pytest.mark.parametrize("config", [None, Config(cluster=2)], ids=str)
def test_a_cap_keeps_the_spare_sms_free_between_calls(config):
    """A count of the calls that end first, not a time, so other processes cannot spoil it."""
    (a, b), hold, calls = operands(8192, 8192, 4096), load_holder(), 200
    released, other = torch.ones(1, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    outs = torch.zeros(2, 8192, 8192, dtype=BF16, device="cuda")
    with hg.options(max_sms=torch.cuda.get_device_properties(0).multi_processor_count - 16):
        hg.matmul(a, b, out=outs[0], config=config)
        with torch.cuda.stream(other):  # loading a kernel, or allocating, would synchronise
            hold(8, released, other)
            outs[1, :128, :256].clone()
        torch.cuda.synchronize()
        for call in range(calls):  # nothing may come between them, not even an event
            hg.matmul(a, b, out=outs[call // (calls // 2)], config=config)
    with torch.cuda.stream(other):
        for _ in range(3 * calls):  # one alone could slip in as a call ends
            hold(8, released, other)
        had_reached_the_second_half = outs[1, :128, :256].clone()
    torch.cuda.synchronize()
    assert not had_reached_the_second_half.any() and outs[1].any()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_another_kernel_holding_20_sms(config):
    (a, b), hold = operands(2600, 2600, 1024), load_holder()
    out = hg.matmul(a, b, config=config).zero_()
    flag = torch.zeros(1, dtype=torch.int32).pin_memory()
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    hold(20, flag, other)
    hg.matmul(a, b, out=out, config=config)
    torch.cuda.current_stream().synchronize()
    was_held_throughout = not other.query()
    flag.fill_(1)
    other.synchronize()
    assert was_held_throughout
    assert_same(out, exact(a, b))
