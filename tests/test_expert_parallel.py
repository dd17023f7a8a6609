"""The example that spreads experts over ranks computes what one process's `moe` does."""

import os
import runpy
import sys

import pytest
import torch
from torch import distributed

import hopper_gemm as hg
from tests.helpers import ROOT, output_of, start_python

EXAMPLE = ROOT / "examples/expert_parallel.py"
EXPERTS, TOKENS, WIDTH, DEPTH, TOP_K = 6, 22, 32, 16, 3
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def check(parallel_moe, device, ids):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    shapes = (TOKENS, WIDTH), (EXPERTS, 2 * DEPTH, WIDTH), (EXPERTS, WIDTH, DEPTH), ids.shape
    whole = [torch.randn(shape).to(device) / 4 for shape in shapes]
    ids, upstream = ids.to(device), torch.randn(TOKENS, WIDTH).to(device)

    def results(function, share_of):
        x, gate_up, down, weights = leaves = [share_of(each).requires_grad_() for each in whole]
        result = function(x, gate_up, down, share_of(ids), weights)
        return [result, *torch.autograd.grad(result, leaves, share_of(upstream))]

    def mine(tensor):
        return tensor.detach().chunk(size)[rank]

    want = [mine(each) for each in results(hg.moe, torch.Tensor.detach)]
    torch.testing.assert_close(results(parallel_moe, mine), want, rtol=1e-4, atol=1e-5)


def main():
    device, store, rank, size = sys.argv[1:]
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(size))
    parallel_moe = runpy.run_path(EXAMPLE)["parallel_moe"]
    torch.manual_seed(0)
    ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices
    check(parallel_moe, device, ids)
    check(parallel_moe, device, ids % (EXPERTS // 2))  # the second rank receives nothing
    check(parallel_moe, device, ids.where(ids % 2 == 0, -1))
    print("checked", flush=True)
    os._exit(0)  # or gloo's threads may abort the process while Python shuts down


def test_the_result_and_its_gradients_are_those_of_one_process(device, tmp_path):
    size, code = 1 if device == "cuda" else 2, "from tests.test_expert_parallel import main; main()"
    processes = [
        start_python(code, device, tmp_path / "store", rank, size, **LOOPBACK)
        for rank in range(size)
    ]
    assert [output_of(process).splitlines()[-1] for process in processes] == ["checked"] * size


@pytest.mark.cardless
def test_the_script_runs(tmp_path):
    code = """
        import functools, runpy, sys
        from torch import distributed
        script, store, rank = sys.argv[1:]
        meeting = {"init_method": f"file://{store}", "rank": int(rank), "world_size": 2}
        distributed.init_process_group = functools.partial(
            distributed.init_process_group, **meeting
        )
        runpy.run_path(script, run_name="__main__")
    """
    processes = [start_python(code, EXAMPLE, tmp_path / "store", x, **LOOPBACK) for x in "01"]
    first, second = (output_of(process).split() for process in processes)
    assert first[3] != second[3] and float(first[-1]) == float(second[-1]) > 0
