"""A grouped product as the meter's workload: its uneven groups, its tensors and its reference."""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import DTYPES, Gemm, Tensors

_SEED = 0
# What PyTorch's grouped kernel demands: bf16 in units of 16 bytes, and a CTA's thread for a group.
_TORCH_ALIGNMENT = 8
_TORCH_MOST_GROUPS = 1023


def shares(groups: int) -> list[float]:
    """Each group's size over the mean, roughly."""
    draw = random.Random(_SEED).random  # the one method whose numbers no Python will change
    return [0.5 + draw() for _ in range(groups)]


def gemm_of(shape: Shape, dtype: str) -> Gemm:
    return GroupedGemm(shape, dtype) if shape.groups else Gemm(shape, dtype)


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    """Groups of rows have a `b` each, and groups along K have a result each."""

    def __post_init__(self) -> None:
        if self.shape.batch > 1:
            raise ValueError(f"{self.shape} has a batch and groups. Write the whole as MxNxK.")
        if self.cuts_k and self.dtype == "fp8":
            raise ValueError(
                f"{self.shape}: groups along K are never multiplied in FP8. Use bf16, or another "
                "layout."
            )

    @property
    def cuts_k(self) -> bool:
        return self.shape.layout == "tn"

    @functools.cached_property
    def ends(self) -> list[int]:
        lines = self.shape.k if self.cuts_k else self.shape.m
        # Where the groups cut a contiguous axis, PyTorch's kernel aborts on an unaligned one.
        unit = _TORCH_ALIGNMENT if self.shape.layout == "tt" else 1
        *sums, total = itertools.accumulate(shares(self.shape.groups))
        return [*(round(lines // unit * x / total) * unit for x in sums), lines]

    @property
    def suits_torch(self) -> bool:
        """Whether PyTorch has a grouped kernel for it. Its fallback cannot run in a graph."""
        shape = self.shape
        of_a = shape.k if shape.layout[0] == "n" else shape.m
        of_b = shape.n if shape.layout[1] == "n" else shape.k
        return (
            self.dtype == "bf16"
            and shape.groups <= _TORCH_MOST_GROUPS
            and of_a % _TORCH_ALIGNMENT == of_b % _TORCH_ALIGNMENT == 0
            # It does not promise zeros for a group with no K.
            and not (self.cuts_k and self._empty_groups)
        )

    @property
    def bytes(self) -> int:
        """Without the weights of empty groups, which are not read, and evict nothing from L2."""
        weights = 1 if self.cuts_k else self.shape.groups - self._empty_groups
        inputs = (self.shape.m + weights * self.shape.n) * self.shape.k
        return inputs * DTYPES[self.dtype].itemsize + self._out_elements * self._out_dtype.itemsize

    @property
    def check_bytes(self) -> int:
        """Also the whole reference, and two results for the baseline's graph and two for ours."""
        return super().check_bytes + self._out_elements * (4 + 4 * self._out_dtype.itemsize)

    def new_tensors(self) -> Tensors:
        """`a`, `b`, `offs`, and an `out` for the contenders that take one."""
        shape, each = self.shape, (self.shape.groups,)
        a = self._random((), shape.m, shape.k, shape.layout[0])
        b = self._random(() if self.cuts_k else each, shape.k, shape.n, shape.layout[1])
        out = self._random(each if self.cuts_k else (), shape.m, shape.n, "n")
        offs = torch.tensor(self.ends, dtype=torch.int32, device=self.device)
        return a.to(DTYPES[self.dtype]), b.to(DTYPES[self.dtype]), offs, out

    def expected(self, tensors: Tensors) -> Tensors:
        a, b, _, out = tensors
        expected = torch.empty_like(out, dtype=torch.float32)
        for part in self.parts(a, b, expected):
            part[2].copy_(super().expected(part)[0])
        return (expected,)

    def parts(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Iterator[Tensors]:
        """The `a`, `b` and `out` of each group that has a result."""
        for group, (begin, end) in enumerate(itertools.pairwise([0, *self.ends])):
            if self.cuts_k:
                yield a[:, begin:end], b[begin:end], out[group]
            elif begin < end:
                yield a[begin:end], b[group], out[begin:end]

    @property
    def _empty_groups(self) -> int:
        return self.shape.groups - len(set(self.ends) - {0})

    @property
    def _out_elements(self) -> int:
        return self.shape.m * self.shape.n * (self.shape.groups if self.cuts_k else 1)
