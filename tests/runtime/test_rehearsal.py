import threading

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from hopper_gemm.gemm import memo, planning
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime import cache, streams
from hopper_gemm.runtime.rehearsal import rehearsing
from tests.calls import NAMES, every_op
from tests.helpers import CARDS, assert_same, exact, meta, operands, problem_for

# The start of each launch's name, for calls whose kernels are not all GEMMs.
LAUNCHES = {
    "matmul": "gemm gemm gemm",
    "matmul, repacked": "copy copy gemm",
    "transpose": "transpose",
    "quantize": "absmax quantize",
    "scaled_mm, by block": "pack gemm",
    "cross_entropy": "softmax softmax",
    "fused_classifier": "softmax",
}


def kinds(kernels):
    return [kernel.name.split("_")[0] for kernel in kernels]


def layouts(tensors):
    return [(x.shape, x.dtype) for x in tensors]


@pytest.mark.parametrize("name", NAMES)
def test_every_op_lists_its_kernels_and_compiles_none(name, monkeypatch):
    monkeypatch.setattr(cache, "launcher", None)
    memo.forget()
    with rehearsing(H100) as kernels:
        results = every_op("meta")[name].run()
    assert kernels and not memo._prepared
    assert layouts(results) == layouts(every_op("cpu")[name].run())
    if name in LAUNCHES:
        assert kinds(kernels) == LAUNCHES[name].split()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear, gated", "Float8Linear", "linear_cross_entropy, ahead"])
def test_a_rehearsal_lists_what_the_card_launches(name, monkeypatch):
    call, launched, launcher = every_op("cuda")[name], set(), cache.launcher
    monkeypatch.setattr(cache, "launcher", lambda kernel: launched.add(kernel) or launcher(kernel))
    memo.forget()
    call.run()
    stand_ins = [torch.empty_like(x, device="meta") for x in call.tensors]
    with rehearsing(streams.current_card(torch.cuda.current_device())) as kernels:
        every_op("meta")[name].run(stand_ins)
    assert set(kernels) == launched


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_plan_is_that_of_the_given_card(card):
    a, b = meta(1500, 1536, 4096)
    with rehearsing(card) as kernels:
        hg.matmul(a, b)
    assert kernels == list(planning.plan_for(problem_for(a, b), None, card).kernels())


def test_an_operator_is_rehearsed_behind_the_dispatcher():
    a, b = meta(256, 256, 256)
    with rehearsing(H100) as kernels:
        hg.matmul(a.requires_grad_(), b, epilogue=ep.Gelu()).sum().backward()
    assert "gelu" in kernels[0].name and kinds(kernels).count("gemm") == 3


def test_a_norm_is_the_row_kernel_forward_and_backward():
    x, _ = meta(512, 512, 1024)
    with rehearsing(H100) as kernels:
        hg.rms_norm(x.requires_grad_(), (1024,), x[0].detach()).backward(torch.empty_like(x))
    assert kinds(kernels) == ["rows", "rows"]


def test_a_loss_ahead_lists_each_of_its_small_kernels():
    x, weight = meta(16384, 32768, 2048)
    target = torch.empty(len(x), dtype=torch.long, device="meta")
    with rehearsing(H100) as kernels:
        hg.linear_cross_entropy(x, weight.T.requires_grad_(), target).backward()
    assert set(kinds(kernels)) == {"target", "gemm", "row", "plain", "scale", "rescale"}


def test_out_overlaps_an_input_only_if_they_share_a_storage():
    a, b = (x.contiguous() for x in meta(4096, 4096, 4096))
    with rehearsing(H100) as apart:
        hg.matmul(a, b, out=torch.empty_like(a).T)
    with rehearsing(H100) as overlapping:
        hg.matmul(a, b, out=a.T)
    with rehearsing(H100) as fresh:
        hg.matmul(a, b)
    assert apart != overlapping == fresh


def test_the_cpus_autocast_applies():
    a, b = meta(256, 256, 256, torch.float32)
    with rehearsing(H100) as kernels, torch.autocast("cpu", torch.float16):
        hg.matmul(a, b)
    assert [kernel.dtype for kernel in kernels] == ["float16"]


def test_other_tensors_and_other_threads_are_left_alone():
    a, b = operands(8, 8, 8, device="cpu")
    with rehearsing(H100) as kernels:
        assert_same(hg.matmul(a, b), exact(a, b))
        (thread := threading.Thread(target=hg.matmul, args=meta(64, 64, 64))).start()
        thread.join()
    hg.matmul(*meta(64, 64, 64))
    assert kernels == []
