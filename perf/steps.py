"""Workloads other than one bare GEMM, each as stock PyTorch writes it and as we do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender
from hopper_gemm.bench.workloads import Tensors, WrongResultError

Tensor = torch.Tensor

_ROW_ERROR = 0.02  # bf16 gives under 0.01; one wrong tile, or one missed K step, gives over 0.03


@dataclass(frozen=True)
class Step:
    """A function of random bf16 tensors, which is checked against itself in fp32."""

    function: Contender
    tensors: Sequence[tuple[tuple[int, ...], float]]  # each one's shape and deviation
    flops: int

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
        errors = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
        if wrong := int((~(errors <= _ROW_ERROR)).sum()):
            raise WrongResultError(f"{wrong:,} of {errors.numel():,} rows are wrong")


class GatedStep(Step):
    """Its baseline is the bare product, whose gate is applied only for the check."""

    def check(self, out: Tensor, expected: Tensor) -> None:
        super().check(out if out.shape == expected.shape else _gate(out.float()), expected)


def layer(m: int, n: int, k: int) -> list[tuple[tuple[int, ...], float]]:
    return [((m, k), 1), ((n, k), k**-0.5)]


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
