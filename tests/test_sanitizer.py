import re
import shutil
import subprocess
import sys

import pytest
import torch

import hopper_gemm as hg
from hopper_gemm import Config
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, E4M3, FP32, ROOT


def ragged_calls():
    """Operands come from the CPU, so that nearly every kernel that is checked is ours."""

    def new(*shape, dtype=BF16):
        return torch.ones(shape, dtype=dtype).cuda()

    elastic = [Config(width=136, stream_k=True, swap_ab=swap_ab) for swap_ab in (False, True)]
    for m, n, k in [(2049, 2056, 72), (2055, 2051, 131), (3, 1001, 1000)]:
        for config in (Config(), Config(cluster=16), Config(stream_k=True), None, *elastic):
            assert (hg.matmul(new(m, k), new(n, k).T, config=config).cpu() == k).all()
    hg.matmul(new(2, 33, 35, dtype=FP32), new(35, 37, dtype=FP32))
    epilogue = ep.Residual(new(131, 262)) >> ep.ColumnSum() >> ep.SwiGLU() >> ep.RowMax()
    hg.matmul(new(131, 72), new(262, 72).T, epilogue=epilogue, config=Config())
    hg.transpose(new(3, 129, 67))
    for block in [(1, 128), (256, 256), None]:
        _, _, data, scales = hg.quantize(new(131, 257), block=block, transposed=True)
        quantize = ep.Quantize((256, 256))
        hg.scaled_mm(data, data.T, scales, scales.T, epilogue=quantize, config=Config(tile_k=128))
    for ends in ([0, 131, 259], [200, 100, 260], [0, 131, 2**31 - 1]):
        offs = torch.tensor(ends, dtype=torch.int32).cuda()
        hg.grouped_mm(new(260, 72), new(3, 136, 72).mT, offs=offs, bias=new(3, 136))
        hg.grouped_mm(new(260, 72).T, new(260, 35), offs=offs)
        a, b = new(260, 144, dtype=E4M3), new(3, 136, 144, dtype=E4M3).mT
        hg.scaled_grouped_mm(a, b, new(260, 2, dtype=FP32), new(3, 2, 2, dtype=FP32), offs=offs)
    for tokens in (3, 700):
        ids = torch.tensor([[0, 2, -1, 3, 99]] * tokens).cuda()
        tensors = [new(*x).requires_grad_() for x in [(tokens, 72), (3, 80, 72), (3, 72, 40)]]
        hg.moe(*tensors, ids, new(tokens, 5)).backward(new(tokens, 72))
    for name in ("int4", "mxfp4", "int8"):
        weight = hg.quantize_weight(new(138, 328), name)
        hg.linear(new(3, 328).requires_grad_(), weight).backward(new(3, 138))
    experts = [hg.quantize_weight(new(*x), "int4") for x in [(3, 96, 72), (3, 72, 48)]]
    hg.moe(new(3, 72), *experts, ids[:3], new(3, 5))
    heads = [new(260, 2, 72).requires_grad_() for _ in range(3)]
    hg.scaled_dot_product_attention(*(x.transpose(0, 1) for x in heads)).backward(new(2, 260, 72))
    for ends in ([0, 131, 259], [200, 100, 260], [0, 131, 2**31 - 1]):
        offs = torch.tensor(ends, dtype=torch.int32).cuda()
        hg.varlen_attention(*heads, offs, offs, 131, 131).backward(new(260, 2, 72))
    for channels, stride, groups in [(72, 2, 1), (3, 1, 1), (12, 2, 3)]:
        layer = new(3, 13, 11, channels), new(24, 3, 3, channels // groups)
        x, weight = (each.movedim(-1, 1).requires_grad_() for each in layer)
        result = hg.conv2d(x, weight, new(24), stride, 1, groups=groups)
        result.backward(result.detach())
    target = torch.tensor([0, 20010, -5, 20011, -100] * 60).cuda()
    hg.fused_classifier(new(300, 20011), target, probs=new(300, 20011))
    hg.cross_entropy(new(300, 20011).requires_grad_(), target).backward()
    for budget in (None, 1):
        layer = new(300, 72).requires_grad_(), new(20011, 72).requires_grad_()
        hg.linear_cross_entropy(*layer, target, workspace_bytes=budget).backward()
    hg.linear_cross_entropy(layer[0], new(20011, 72), target, workspace_bytes=11 << 20).backward()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_on_ragged_sizes(monkeypatch):
    ragged_calls()  # compiles outside the sanitizer
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # each tensor gets its own bounds
    code = "from tests.test_sanitizer import ragged_calls; ragged_calls()"
    command = ["compute-sanitizer", "--tool=memcheck", sys.executable, "-c", code]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    # cuda-python, as it loads, asks the driver for functions that may be newer than the driver.
    probes = len(re.findall(r"Program hit .* API call to cuGetProcAddress", run.stdout))
    findings = set(re.findall(r"^=+ (\S.*)", run.stdout, re.MULTILINE))
    assert run.returncode == 0, run.stderr
    assert f"ERROR SUMMARY: {probes} error" in run.stdout, findings
