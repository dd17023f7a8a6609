"""Workloads other than one bare GEMM, each as stock PyTorch writes it and as we do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors, WrongResultError
from hopper_gemm.epilogues.quantize import quantization, reference
from hopper_gemm.plan.float8.blocks import WHOLE, Block, scales_shape

Tensor = torch.Tensor


@dataclass(frozen=True)
class Step:
    """A function of random bf16 tensors, which is checked against itself in fp32."""

    function: Contender
    tensors: Sequence[tuple[tuple[int, ...], float]]  # each one's shape and deviation
    flops: int
    row_error: float = 0.02  # bf16 gives under 0.01; a wrong tile, or a missed K step, over 0.03

    @property
    def bytes(self) -> int:
        return 2 * sum(math.prod(shape) for shape, _ in self.tensors)

    def new_tensors(self) -> Tensors:
        return tuple(
            torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=deviation)
            for shape, deviation in self.tensors
        )

    def expected(self, tensors: Tensors) -> Tensors:
        results = self.function(*(tensor.float() for tensor in tensors))
        return results if isinstance(results, tuple) else (results,)

    def check(self, out: Tensor, expected: Tensor) -> None:
        errors = (out.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
        if wrong := int((~(errors <= self.row_error)).sum()):
            raise WrongResultError(f"{wrong:,} of {errors.numel():,} rows are wrong")


class GatedStep(Step):
    """Its baseline is the bare product, whose gate is applied only for the check."""

    def check(self, out: Tensor, expected: Tensor) -> None:
        super().check(out if out.shape == expected.shape else _gate(out.float()), expected)


@dataclass(frozen=True)
class Float8Step(Step):
    """Takes FP8 `a` and `b`, and scales for blocks of each. They are nearly 1, and not constant."""

    blocks: tuple[Block, Block] = ((WHOLE, WHOLE), (WHOLE, WHOLE))

    def new_tensors(self) -> Tensors:
        a, w = (x.to(torch.float8_e4m3fn) for x in super().new_tensors())
        scale_a, scale_w = (
            torch.empty(scales_shape(x.shape, block), device="cuda").normal_(1, 1e-4)
            for x, block in zip((a, w), self.blocks, strict=True)
        )
        # The strides that cuBLAS insists on.
        return a, w.T, scale_a.T.contiguous().T, scale_w.T

    def check(self, out: Tensor, expected: Tensor) -> None:
        if out.element_size() == 1:
            expected = reference(expected, quantization((256, 256), out.dtype))[0].float()
        super().check(out, expected)


def layer(shape: Shape) -> list[tuple[tuple[int, ...], float]]:
    return [((shape.m, shape.k), 1), ((shape.n, shape.k), shape.k**-0.5)]


def swiglu(x: Tensor, weight: Tensor) -> Tensor:
    return _gate(x @ weight.T)


def bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def llama_mlp(hidden: int, intermediate: int) -> torch.nn.Module:
    """Without memory: `training_step` gives it weights."""
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    with torch.device("meta"):
        config = LlamaConfig(hidden_size=hidden, intermediate_size=intermediate)
        module: torch.nn.Module = LlamaMLP(config).bfloat16()
        return module


def training_step(module: torch.nn.Module, forward: Callable[..., Tensor]) -> Contender:
    """Takes x, an upstream gradient and the layers' weights. Returns y and every gradient."""
    layers = [part for part in module.children() if isinstance(part, torch.nn.Linear)]

    def step(x: Tensor, upstream: Tensor, *weights: Tensor) -> Tensors:
        leaves = [x.detach().requires_grad_()]
        for part, weight in zip(layers, weights, strict=True):
            part.weight = torch.nn.Parameter(weight)
            leaves.append(part.weight)
        y = forward(leaves[0])
        return y.detach(), *torch.autograd.grad(y, leaves, upstream)

    return step


def peak_bytes(contender: Contender, tensors: Tensors) -> int:
    """Beyond its inputs, in a warm call."""
    contender(*tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender(*tensors)
    return torch.cuda.max_memory_allocated() - before


def fused(activation: str) -> Contender:
    return lambda *tensors: hg.linear(*tensors, activation=activation)


def _gate(product: Tensor) -> Tensor:
    gate, up = product.chunk(2, -1)
    return functional.silu(gate) * up
