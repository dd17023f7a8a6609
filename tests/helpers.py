import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.epilogues.base import Chain
from hopper_gemm.gemm import planning
from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.card import H100, Card
from hopper_gemm.runtime import driver

ROOT = Path(__file__).parent.parent
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CANARY = 77.0

CARDS = [
    H100,
    Card("114 SMs", (114, 57, 26, 12, 5), 50 << 20, 2e12),
    Card("78 SMs", (78, 39, 18, 8, 0), 60 << 20, 4e12),
    Card("16 SMs", (16, 8, 4, 2, 1), 6 << 20, 4e11),
    Card("no cluster of 8", (14, 7, 2, 0, 0), 6 << 20, 4e11),
]


def gated(activation):
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def clamped_swiglu(pre, alpha=1.5, limit=0.75):
    gate, up = pre.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)


FORMULAS = {
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": gated(functional.silu),
    "geglu": gated(functional.gelu),
    "geglu_tanh": gated(lambda x: functional.gelu(x, approximate="tanh")),
}


def integers(*shape, device="cuda", dtype=BF16, layout="n"):
    """Small integers, whose products sum exactly in fp32."""
    if layout == "t":
        return integers(*shape[:-2], shape[-1], shape[-2], device=device, dtype=dtype).mT
    return torch.randint(-3, 4, shape, device=device, dtype=dtype)


def operands(m, n, k, layout="nt", **options):
    return integers(m, k, layout=layout[0], **options), integers(k, n, layout=layout[1], **options)


def meta(m, n, k, dtype=BF16):
    a, w = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return a, w.T


def problem_for(a, b, epilogue=None, scales=(None, None), **options):
    """What the planner is given for this product. `options` are those of a request."""
    operands = Operand(a, scales[0]), Operand(b, scales[1])
    return planning.problem_of(Request.with_epilogue(*operands, epilogue or Chain(()), **options))


def exact(a, b, dtype=None):
    return (a.double() @ b.double()).to(dtype or a.dtype)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_exact(a, b, out_dtype=None, config=None):
    """Multiplies into NaNs between canaries, and compares every element."""
    want = exact(a, b, out_dtype)
    margin = 512
    memory = torch.full((want.numel() + 2 * margin,), CANARY, dtype=want.dtype, device=a.device)
    out = memory[margin:-margin].view(want.shape).fill_(math.nan)
    assert hg.matmul(a, b, out=out, out_dtype=out_dtype, config=config) is out
    assert_same(out, want)
    assert (memory[:margin] == CANARY).all() and (memory[-margin:] == CANARY).all()


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


def assert_as_accurate(ours, theirs, exact):
    """Each of our tensors is at most twice as far from float64 as PyTorch's."""
    for index, (got, peer, want) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (got.shape, got.dtype) == (peer.shape, peer.dtype), index
        assert error(got, want) <= 2 * error(peer, want), index


def with_gradients(function, tensors, dtype=None):
    """The result, then the gradient of each tensor, under a fixed upstream gradient."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    result = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    upstream = torch.randint(-2, 3, result.shape, generator=generator).to(result)
    return [result.detach(), *torch.autograd.grad(result, leaves, upstream)]


def torchscript():
    """`torch.jit`. The test is skipped where PyTorch can no longer script or trace."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")
    return torch.jit


def new_stream():
    """One of the driver's. PyTorch never destroys its own."""
    flags = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
    torch.cuda.current_stream().query()  # gives a new thread its context
    return torch.cuda.ExternalStream(int(driver.call("cuStreamCreate", flags)))


def destroy_stream(stream):
    driver.call("cuStreamDestroy", stream.cuda_stream)


def start_python(code, *arguments, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, err = process.communicate(timeout=500)
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *arguments, **environment):
    return output_of(start_python(code, *arguments, **environment))


def assert_rounded_once(got, want):
    got, want = (x if isinstance(x, tuple) else (x,) for x in (got, want))
    for ours, exact in zip(got, want, strict=True):
        rounding = max(0.51 * torch.finfo(ours.dtype).eps, 1e-5)
        slack = 2e-6 * max(1.0, float(exact.abs().max()))
        torch.testing.assert_close(ours.double(), exact, rtol=rounding, atol=slack)


def package_sources():
    """The text of each module, by its path within the package."""
    package = ROOT / "hopper_gemm"
    return {x.relative_to(package).as_posix(): x.read_text() for x in package.rglob("*.py")}
