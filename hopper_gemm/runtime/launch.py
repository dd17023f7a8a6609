"""Plans, bound to their compiled kernels. All that can be done once is done here, not per call."""

import torch

from hopper_gemm.epilogues.scale_cast import ScaleCast
from hopper_gemm.plan.plan import Plan
from hopper_gemm.plan.problem import View
from hopper_gemm.plan.staging import Copy
from hopper_gemm.runtime import cache, compiler, counters, gpu
from hopper_gemm.runtime.compiler import Kernel


def kernels_of(plan: Plan, scales: bool = False) -> list[Kernel]:
    """The GEMM kernel, then those that repack its operands."""
    copies = [operand.copy for operand in (plan.operands.a, plan.operands.b) if operand.copy]
    return [Kernel(plan.spec, ScaleCast(scales)), *(Kernel(copy.spec) for copy in copies)]


class BoundCopy:
    def __init__(self, copy: Copy) -> None:
        self._launch = cache.launcher(Kernel(copy.spec))
        self._arguments = (compiler.freeze(copy.source), compiler.freeze(copy.target), copy.ctas)
        self._bytes = copy.bytes

    def __call__(self, stream: int, source: int, target: int) -> None:
        self._launch(*self._arguments, source, target, stream)

    def into_scratch(self, stream: int, source: int, scratch: list[torch.Tensor]) -> int:
        scratch.append(_new_bytes(self._bytes))
        target = scratch[-1].data_ptr()
        self(stream, source, target)
        return target


class BoundGemm:
    def __init__(self, plan: Plan, scales: bool, shape: tuple[int, ...], device: int) -> None:
        a, b = plan.operands.a, plan.operands.b
        self._launch = cache.launcher(kernels_of(plan, scales)[0])
        self._arguments = compiler.freeze(plan.arguments())
        self._copy_a = a.copy and BoundCopy(a.copy)
        self._copy_b = b.copy and BoundCopy(b.copy)
        self._swaps = plan.config.swap_ab
        self._workspace_bytes = plan.workspace_bytes
        self._is_atomic = plan.spec.atomic
        self._new_out = (shape, View.contiguous(shape).strides, getattr(torch, plan.spec.out_dtype))
        self._device = device

    def __call__(
        self, stream: int, a: int, b: int, out: torch.Tensor | None, alpha: float
    ) -> torch.Tensor:
        if out is None:
            out = gpu.empty_strided(*self._new_out)
        # Freed on return. PyTorch hands the memory on only to later work on the same stream.
        scratch: list[torch.Tensor] = []
        if self._swaps:
            a, b = b, a
        if self._copy_a:
            a = self._copy_a.into_scratch(stream, a, scratch)
        if self._copy_b:
            b = self._copy_b.into_scratch(stream, b, scratch)
        partials = arrivals = 0
        if self._workspace_bytes:
            workspace = _new_bytes(self._workspace_bytes)
            if self._is_atomic:
                workspace.zero_()
            partials, arrivals = workspace.data_ptr(), counters.address(self._device, stream)
        self._launch(self._arguments, a, b, out.data_ptr(), partials, arrivals, alpha, stream)
        return out


def _new_bytes(size: int) -> torch.Tensor:
    return gpu.empty_strided((size,), (1,), torch.uint8)
