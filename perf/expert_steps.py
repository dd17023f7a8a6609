"""Workloads of experts, their references in plain PyTorch, and the contenders that run them."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

import hopper_gemm as hg
from hopper_gemm.bench.grouped import GroupedGemm, shares
from hopper_gemm.bench.meter import Unusual
from hopper_gemm.bench.runner import cublas
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm, Tensors, WrongResultError
from perf import steps

Tensor = torch.Tensor

_SCALE_BLOCK = 128
_ROW_ERROR = 0.03  # bf16 gives about 0.01; a pair that is lost, or misplaced, over 0.1


def passes(forward: Shape) -> list[Shape]:
    """A layer's product, and those for the gradients of its input and of its weight."""
    m, n, k = forward.m, forward.n, forward.k
    return [
        forward,
        dataclasses.replace(forward, n=k, k=n, layout="nn"),
        dataclasses.replace(forward, m=n, n=k, k=m, layout="tn"),
    ]


def one_dense_gemm(gemm: GroupedGemm) -> Unusual:
    """cuBLAS on the same tensors, as if one group had every line."""
    dense = Gemm(dataclasses.replace(gemm.shape, groups=0), gemm.dtype)

    def operands(a: Tensor, b: Tensor, offs: Tensor, out: Tensor) -> Tensors:
        return (a, b, out[0]) if gemm.cuts_k else (a, b[0], out)

    return Unusual(lambda *x: cublas(*operands(*x)), lambda *x: dense.expected(operands(*x)))


@dataclass(frozen=True)
class BlockScaled(GroupedGemm):
    """Groups of rows in FP8, with DeepSeek's scales: 1x128 for `a`, and 128x128 for the weights."""

    dtype: str = "fp8"

    def new_tensors(self) -> Tensors:
        """`a`, `b`, `offs`, `out`, and the scales of `a` and of `b`."""
        shape = self.shape
        depth, width = shape.k // _SCALE_BLOCK, shape.n // _SCALE_BLOCK
        of_a, of_weights = (
            torch.empty(size, device=self.device).uniform_(0.5, 1.5)
            for size in ((shape.m, depth), (shape.groups, width, depth))
        )
        return *super().new_tensors(), of_a, of_weights.mT

    def expected(self, tensors: Tensors) -> Tensors:
        a, b, offs, out, of_a, of_b = tensors
        return super().expected((_scaled(a, of_a), _scaled(b, of_b), offs, out))

    @staticmethod
    def ours(a: Tensor, b: Tensor, offs: Tensor, out: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
        result: Tensor = hg.scaled_grouped_mm(a, b, of_a, of_b, offs=offs)
        return result

    def ours_dense(self) -> Unusual:
        """Every row times the first group's weight, with the same scales."""
        dense = Gemm(dataclasses.replace(self.shape, groups=0), self.dtype)
        return Unusual(
            lambda a, b, offs, out, of_a, of_b: hg.scaled_mm(
                a, b[0], of_a, of_b[0], out_dtype=out.dtype
            ),
            lambda a, b, offs, out, of_a, of_b: dense.expected(
                (_scaled(a, of_a), _scaled(b[0], of_b[0]), out)
            ),
        )


def _scaled(x: Tensor, scales: Tensor) -> Tensor:
    for axis in (-2, -1):
        scales = scales.repeat_interleave(x.shape[axis] // scales.shape[axis], axis)
    return x.float().mul_(scales)


@dataclass(frozen=True)
class Layer:
    """The forward pass of a layer of SwiGLU experts, in bf16. Some experts are more popular."""

    name: str
    tokens: int
    experts: int
    top_k: int
    width: int
    hidden: int  # of each expert
    device: str = "cuda"

    @property
    def shape(self) -> Shape:
        """That of its first product."""
        pairs = self.tokens * self.top_k
        return Shape(pairs, 2 * self.hidden, self.width, name=self.name, groups=self.experts)

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.width * self.hidden

    @property
    def bytes(self) -> int:
        """Of the experts in use, so that a burst rotates through enough sets to evict them."""
        return 6 * self.width * self.hidden * len(self.experts_in_use)

    @functools.cached_property
    def ids(self) -> Tensor:
        odds = torch.tensor(shares(self.experts)).expand(self.tokens, -1)
        return torch.multinomial(odds, self.top_k, generator=torch.Generator().manual_seed(0))

    @functools.cached_property
    def experts_in_use(self) -> list[int]:
        return list(map(int, self.ids.unique()))

    def new_tensors(self) -> Tensors:
        """The arguments of `moe`."""
        x = self._random(self.tokens, self.width)
        gate_up = self._random(self.experts, 2 * self.hidden, self.width).mul_(self.width**-0.5)
        down = self._random(self.experts, self.width, self.hidden).mul_(self.hidden**-0.5)
        weights = self._random(self.tokens, self.top_k).softmax(1)
        return x, gate_up, down, self.ids.to(self.device), weights

    def expected(self, tensors: Tensors) -> Tensors:
        x, gate_up, down, ids, weights = tensors
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in self.experts_in_use:
            tokens, choices = torch.where(ids == expert)
            own = x[tokens], gate_up[expert], down[expert], weights[tokens, choices]
            y[tokens] += _expert(*(each.float() for each in own))
        return (y,)

    def check(self, out: Tensor, expected: Tensor) -> None:
        """A short row may be small by chance, so none counts as smaller than the mean."""
        norms = expected.float().norm(dim=-1)
        errors = (out.float() - expected).norm(dim=-1) / norms.clamp(min=norms.mean())
        if wrong := int((~(errors <= _ROW_ERROR)).sum()):
            raise WrongResultError(f"{wrong:,} of {errors.numel():,} rows are wrong")

    def ours(self, *tensors: Tensor) -> Tensors:
        return (hg.moe(*tensors),)

    def copy(self) -> Unusual:
        """Copies the weights of as many experts as are in use."""

        def weights(x: Tensor, gate_up: Tensor, down: Tensor, *_: Tensor) -> Tensors:
            return gate_up[: len(self.experts_in_use)], down[: len(self.experts_in_use)]

        return Unusual(lambda *tensors: tuple(x.clone() for x in weights(*tensors)), weights)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)


class TrainedLayer(Layer):
    """Forward and backward. The results are y, and the gradients of all four real arguments."""

    @property
    def flops(self) -> int:
        return 3 * super().flops

    def new_tensors(self) -> Tensors:
        """The arguments of `moe`, and the gradient of its result."""
        return *super().new_tensors(), self._random(self.tokens, self.width)

    def expected(self, tensors: Tensors) -> Tensors:
        x, gate_up, down, ids, weights, upstream = tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in (x, x, gate_up, down)]
        totals.append(torch.zeros_like(weights, dtype=torch.float32))
        for expert in self.experts_in_use:
            tokens, choices = torch.where(ids == expert)
            places: list[Any] = [tokens, expert, expert, (tokens, choices)]
            pairs = zip((x, gate_up, down, weights), places, strict=True)
            leaves = [each[place].float().requires_grad_() for each, place in pairs]
            y = _expert(*leaves)
            parts = y.detach(), *torch.autograd.grad(y, leaves, upstream[tokens].float())
            for total, place, part in zip(totals, (tokens, *places), parts, strict=True):
                total[place] += part
        return tuple(totals)

    def ours(self, *tensors: Tensor) -> Tensors:
        y, leaves = _recorded(*tensors[:-1])
        return y.detach(), *torch.autograd.grad(y, leaves, tensors[-1])

    def decoding(self, tokens: int) -> Layer:
        sizes = self.experts, self.top_k, self.width, self.hidden
        return Layer(self.name, tokens, *sizes, self.device)

    def dense_gemms(self) -> Unusual:
        """Six bare GEMMs of cuBLAS's, on tensors of their own, as if there were one expert."""
        up = dataclasses.replace(self.shape, groups=0)
        down = dataclasses.replace(up, n=self.width, k=self.hidden)
        gemms = [Gemm(shape, device=self.device) for shape in (*passes(up), *passes(down))]
        products = [(gemm, gemm.new_tensors()) for gemm in gemms]
        return Unusual(
            lambda *_: tuple(cublas(*own) for _, own in products),
            lambda *_: tuple(gemm.expected(own)[0] for gemm, own in products),
        )

    def saved_share(self) -> float:
        """What `moe` saves for backward, over `x`, the values before the gate, and the routing."""
        x, gate_up, down, ids, weights, _ = self.new_tensors()
        storages = set()

        def pack(saved: Tensor) -> Tensor:
            storages.add(saved.untyped_storage())
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            _recorded(x, gate_up, down, ids, weights)
        storages -= {gate_up.untyped_storage(), down.untyped_storage()}
        before_gate = ids.numel() * 2 * self.hidden * x.element_size()
        allowed = x.nbytes + before_gate + ids.nbytes + weights.nbytes
        return sum(storage.nbytes() for storage in storages) / allowed


def _recorded(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """`moe` under autograd: its result, and its leaves."""
    leaves = [each.detach().requires_grad_() for each in (x, gate_up, down, weights)]
    return hg.moe(leaves[0], leaves[1], leaves[2], ids, leaves[3]), leaves


def _expert(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    return steps.swiglu(x, gate_up) @ down.T * weights.unsqueeze(1)
