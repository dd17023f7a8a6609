"""Plans, bound to their compiled kernels. All that can be done once is done here, not per call."""

import torch

from hopper_gemm.epilogues.scale_cast import ScaleCast
from hopper_gemm.plan.plan import Plan
from hopper_gemm.plan.spec import GemmArguments
from hopper_gemm.plan.staging import Copy
from hopper_gemm.runtime import cache, compiler, counters
from hopper_gemm.runtime.compiler import Kernel


def kernels_of(plan: Plan, scales: bool = False) -> list[Kernel]:
    """The GEMM kernel, then those that repack its operands."""
    copies = [operand.copy for operand in (plan.operands.a, plan.operands.b) if operand.copy]
    return [Kernel(plan.spec, ScaleCast(scales)), *(Kernel(copy.spec) for copy in copies)]


class BoundCopy:
    def __init__(self, copy: Copy, device: int) -> None:
        self._launch = cache.launcher(Kernel(copy.spec))
        self._arguments = (compiler.freeze(copy.source), compiler.freeze(copy.target), copy.ctas)
        self._bytes = copy.bytes
        self._device = device

    def __call__(self, stream: int, source: int, target: int) -> None:
        self._launch(*self._arguments, source, target, stream)

    def into_scratch(self, stream: int, source: int, scratch: list[torch.Tensor]) -> int:
        scratch.append(torch.empty(self._bytes, dtype=torch.uint8, device=self._device))
        target = scratch[-1].data_ptr()
        self(stream, source, target)
        return target


class BoundGemm:
    def __init__(self, plan: Plan, scales: bool, device: int) -> None:
        a, b = plan.operands.a, plan.operands.b
        self._launch = cache.launcher(kernels_of(plan, scales)[0])
        self._arguments = [
            compiler.freeze(GemmArguments(a.layout, b.layout, plan.out, plan.schedule, launch))
            for launch in plan.launches
        ]
        self._copy_a = a.copy and BoundCopy(a.copy, device)
        self._copy_b = b.copy and BoundCopy(b.copy, device)
        self._swaps = plan.config.swap_ab
        self._workspace_bytes = plan.workspace_bytes
        self._new_workspace = torch.zeros if plan.spec.reduction == "atomic" else torch.empty
        self._device = device

    def __call__(self, stream: int, a: int, b: int, out: int, alpha: float) -> None:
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
            scratch.append(
                self._new_workspace(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            )
            partials, arrivals = scratch[-1].data_ptr(), counters.address(self._device, stream)
        for arguments in self._arguments:
            self._launch(arguments, a, b, out, partials, arrivals, alpha, stream)
