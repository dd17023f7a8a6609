"""A planned call: which tensors it allocates, and which addresses it hands the kernel."""

import itertools
from collections.abc import Sequence

import torch

from hopper_gemm.epilogues.recipe import combine, join
from hopper_gemm.ops.fusion import Fusion, Signature
from hopper_gemm.ops.planning import Parts
from hopper_gemm.plan import outputs
from hopper_gemm.plan.plan import Plan
from hopper_gemm.plan.problem import View
from hopper_gemm.plan.program import FULL
from hopper_gemm.runtime import gpu
from hopper_gemm.runtime.launch import BoundGemm


class Call:
    def __init__(self, plan: Plan, signature: Signature, parts: Parts, device: int) -> None:
        self._gemm = BoundGemm(plan, device)
        self._signature = signature
        kinds = [slot.name for slot in parts.fusion.recipe.outputs] if parts.fusion else [FULL]
        self._new_out, *self._new_matrices = (
            (shape, View.contiguous(shape).strides, dtype)
            for kind, (shape, dtype) in zip(kinds, signature, strict=True)
            if kind == FULL
        )
        shapes = [
            outputs.partial(plan.problem, plan.spec, x)[0]
            for _, x in plan.problem.program.reductions
        ]
        self._new_partials = [(shape, (shape[1], 1), torch.float32) for shape in shapes]
        self._places = parts.places

    def __call__(
        self,
        stream: int,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None,
        fusion: Fusion | None,
    ) -> list[torch.Tensor]:
        if out is None:
            out = gpu.empty_strided(*self._new_out)
        if fusion is None:
            self._gemm(stream, a.data_ptr(), b.data_ptr(), out.data_ptr(), None)
            return [out]
        matrices = fusion.outs or [gpu.empty_strided(*new) for new in self._new_matrices]
        partials = [gpu.empty_strided(*new) for new in self._new_partials]
        owners = (b, *fusion.operands(), *matrices)
        more: list[float] = [owners[owner].data_ptr() + offset for owner, offset in self._places]
        more += map(torch.Tensor.data_ptr, partials)
        more += fusion.scalars
        self._gemm(stream, a.data_ptr(), b.data_ptr(), out.data_ptr(), more or None)
        return self._reduced(fusion, [out, *matrices], partials) if partials else [out, *matrices]

    def _reduced(
        self, fusion: Fusion, matrices: list[torch.Tensor], partials: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Every output, in the recipe's order."""
        results, unread = [], iter(partials)
        for (kind, is_wide), (shape, _) in zip(fusion.recipe.outputs, self._signature, strict=True):
            if kind == FULL:
                results.append(matrices.pop(0))
                continue
            parts = list(itertools.islice(unread, 1 + is_wide))
            lines = torch.cat(parts) if is_wide and kind.startswith("row") else join(parts)
            results.append(combine(kind, lines).view(shape))
        return results
