"""The classifier's workloads: a head with its loss, and a loss on logits."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from hopper_gemm.bench.meter import Contender, Unusual
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors
from hopper_gemm.plan.integers import round_up
from perf import steps

Tensor = torch.Tensor

_REFERENCE_TOKENS = 1024  # at a time


@dataclass(frozen=True)
class Classification(steps.Step):
    """Its tensors end with the targets."""

    vocab: int = 0

    def new_tensors(self) -> Tensors:
        tensors = super().new_tensors()
        return *tensors, torch.randint(self.vocab, tensors[0].shape[:1], device="cuda")

    def expected(self, tensors: Tensors) -> Tensors:
        results: Tensors = self.function(*tensors)
        return results


def head(shape: Shape) -> Classification:
    """A contender returns the mean loss, and the gradients of x and of the weight."""
    flops = 6 * shape.m * shape.n * shape.k
    return Classification(exact_step, steps.layer(shape), flops, row_error=0.05, vocab=shape.n)


def logits(rows: int, vocab: int, padded: int) -> Classification:
    def gradient(logits: Tensor, target: Tensor) -> Tensors:
        grad = logits[:, :vocab].float().softmax(1)
        grad[torch.arange(rows), target] -= 1
        return (functional.pad(grad / rows, (0, padded - vocab)),)

    return Classification(gradient, [((rows, padded), 1)], flops=0, vocab=vocab)


def stock_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def training_step(loss: Contender) -> Contender:
    def step(x: Tensor, weight: Tensor, target: Tensor) -> Tensors:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        value = loss(*leaves, target)
        return value.detach().view(1), *torch.autograd.grad(value, leaves)

    return step


def exact_step(x: Tensor, weight: Tensor, target: Tensor) -> Tensors:
    """In float64."""
    weight = weight.double().requires_grad_()
    total, grads = weight.new_zeros(1), []
    for own, classes in zip(*(t.split(_REFERENCE_TOKENS) for t in (x, target)), strict=True):
        own = own.double().requires_grad_()
        loss = functional.cross_entropy(own @ weight.T, classes, reduction="sum") / len(x)
        loss.backward()
        total += loss.detach()
        grads.append(own.grad)
    assert weight.grad is not None
    return total, torch.cat([grad for grad in grads if grad is not None]), weight.grad


def floor(shape: Shape) -> Contender:
    """The three bare cuBLAS GEMMs, at a vocabulary that is padded to a multiple of 128."""
    padded = torch.randn(round_up(shape.n, 128), shape.k, device="cuda", dtype=torch.bfloat16)

    def gemms(x: Tensor, *_: Tensor) -> Tensors:
        products = x @ padded.T
        return products @ padded, products.T @ x

    def expected(x: Tensor, *_: Tensor) -> Tensors:
        x, weight = x.float(), padded.float()
        return x @ (weight.T @ weight), weight @ (x.T @ x)

    return Unusual(gemms, expected)


def repeated(step: Contender, times: int) -> Contender:
    """`step` on the same tokens many times over, with results that can be checked as one's are."""
    tokens: list[Tensor] = []

    def run(x: Tensor, weight: Tensor, target: Tensor) -> Tensors:
        tokens[:] = tokens or [x.repeat(times, 1), target.repeat(times)]
        loss, of_x, of_weight = step(tokens[0], weight, tokens[1])
        return loss, of_x[-len(x) :].mul_(times), of_weight

    return run
