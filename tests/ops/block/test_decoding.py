"""A block on a few tokens without gradients, where each op is one prepared call."""

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm.gemm import joining
from tests.helpers import BF16, assert_same, error
from tests.ops.block.blocks import KINDS, WIDTH, defined, new_block, ours

pytestmark = pytest.mark.gpu

# How many of the three ops are joined. PyTorch puts several biases, or adapters, together.
JOINED = {"llama": 3, "qwen3": 3, "gemma3": 3, "phi3": 3, "gpt2": 3, "qwen2": 1, "lora": 0}


def new_case(name, batch):
    def new(*shape, mean=0.0, deviation=1 / 16):
        return (mean + deviation * torch.randn(shape, device="cuda")).to(BF16)

    return new_block(KINDS[name], 1, new), new(batch, 1, WIDTH, deviation=3.0)


@pytest.mark.parametrize(("batch", "mode"), [(1, torch.no_grad), (16, torch.inference_mode)])
@pytest.mark.parametrize("name", JOINED)
def test_a_joined_call_gives_the_bits_of_the_separate_ones(name, batch, mode, monkeypatch):
    cases, outcomes, run = [new_case(name, batch) for _ in range(2)], [], joining.run
    monkeypatch.setattr(joining, "run", lambda work: outcomes.append(run(work)) or outcomes[-1])
    with mode():
        joined = [ours(*case) for case in cases]
        assert sum(x is not None for x in outcomes) == len(cases) * JOINED[name]
        monkeypatch.setattr(joining, "run", lambda work: None)
        for got, case in zip(joined, cases, strict=True):
            assert_same(got, ours(*case))
            assert error(got, defined(*case).double()) < 0.02


@torch.no_grad()
def test_it_replays_in_a_graph():
    block, x = new_case("llama", 16)
    graph, other = torch.cuda.CUDAGraph(), x.flip(0)
    want = ours(block, other)
    with torch.cuda.graph(graph):
        got = ours(block, x)
    x.copy_(other)
    graph.replay()
    assert_same(got, want)


@torch.no_grad()
def test_a_recording_sees_each_product():
    block, x = new_case("llama", 1)
    ours(block, x)
    with hg.record() as recording:
        ours(block, x)
    assert sum(recording.products.values()) == 4
