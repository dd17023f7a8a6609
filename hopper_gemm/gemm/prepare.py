"""A planned call: which tensors it allocates, and which addresses it hands the kernel."""

import itertools
from collections.abc import Sequence

import torch

from hopper_gemm.epilogues.recipe import combine, join
from hopper_gemm.gemm.planning import Parts
from hopper_gemm.gemm.request import Signature
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.layout import View
from hopper_gemm.plan.program import DISCARD, FULL, SCALES
from hopper_gemm.runtime import gpu
from hopper_gemm.runtime.call import BoundGemm
from hopper_gemm.runtime.streams import Stream


class Call:
    def __init__(self, plan: Plan, signature: Signature, parts: Parts) -> None:
        self._gemm = BoundGemm(plan)
        self._slots = parts.slots
        self._shapes = [shape for shape, _ in signature]
        self._new_out, *self._new_others = (
            (shape, View.contiguous(shape).strides, dtype)
            for slot, (shape, dtype) in zip(parts.slots, signature, strict=True)
            if slot.name == FULL
        )
        if plan.problem.program.delivery == DISCARD:
            self._new_out = (0,), (1,), torch.float32
        self._matrices = 1 + len(self._new_others)
        self._combines = bool(plan.problem.program.reductions) and not parts.keeps_partials
        self._places = list(parts.places)
        for index, (_, kind) in enumerate(plan.problem.program.reductions):
            shape, _ = outputs.partial(plan.problem, plan.spec, kind)
            self._new_others.append((shape, (shape[1], 1), torch.float32))
            self._places.append((parts.owners + index, 0))

    def __call__(
        self,
        stream: Stream,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None = None,
        operands: Sequence[torch.Tensor] = (),
        scalars: Sequence[float] = (),
        outs: Sequence[torch.Tensor] = (),
    ) -> list[torch.Tensor]:
        """The last three are those of a `Fusion`."""
        if out is None:
            out = gpu.empty_strided(*self._new_out)
        others = outs
        if self._new_others:
            others = [*outs, *itertools.starmap(gpu.empty_strided, self._new_others[len(outs) :])]
        more: list[float] = []
        if self._places:
            owners = (b, *operands, *others)
            for owner, offset in self._places:
                more.append(owners[owner].data_ptr() + offset)
        more += scalars
        self._gemm(stream, a.data_ptr(), b.data_ptr(), out.data_ptr(), more or None)
        results = [out, *others]
        return self._reduced(results) if self._combines else results

    def _reduced(self, written: list[torch.Tensor]) -> list[torch.Tensor]:
        """Every output, in the recipe's order, from the matrices and then the partial results."""
        matrices, partials = iter(written), iter(written[self._matrices :])
        results = []
        for (kind, is_wide), shape in zip(self._slots, self._shapes, strict=True):
            if kind == FULL:
                results.append(next(matrices))
                continue
            if kind == SCALES:
                results.append(next(partials).T)
                continue
            parts = list(itertools.islice(partials, 1 + is_wide))
            lines = torch.cat(parts) if is_wide and kind.startswith("row") else join(parts)
            results.append(combine(kind, lines).view(shape))
        return results
