"""One call of every op, in each of its routes, for tests of what all ops must have in common."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import hopper_gemm as hg
from hopper_gemm import epilogues as ep
from tests.helpers import BF16, E4M3, FP32, integers


class Call(NamedTuple):
    function: Callable
    tensors: list[torch.Tensor]
    trained: int = 0  # how many of the tensors, from the first, get a gradient

    def run(self, tensors=None):
        """Its results, and then its gradients."""
        tensors = list(tensors or self.tensors)
        leaves = [x.detach().requires_grad_() for x in tensors[: self.trained]]
        results = self.function(*leaves, *tensors[self.trained :])
        results = list(results) if isinstance(results, tuple) else [results]
        if leaves:
            results += torch.autograd.grad(results[0], leaves, torch.ones_like(results[0]))
        return [x.detach().float() for x in results]


def _overwriting(function):
    """Its first tensor is written to, so each run takes a copy, with the same negative bit."""

    def run(written, *others):
        own = torch._neg_view(-written) if written.is_neg() else written.clone()
        return function(own, *others), own

    return run


def _accumulating(x, weight, buffer):
    own = torch._neg_view(-buffer) if buffer.is_neg() else buffer.clone()
    result = hg.linear(x, weight.detach().requires_grad_(), weight_grad=own)
    result.backward(torch.ones_like(result))
    return result, own


def _float8_layer(x, weight):
    layer = hg.nn.Float8Linear(*weight.shape[::-1], bias=False, device="meta")
    return torch.func.functional_call(layer, {"weight": weight}, x)


def every_op(device):
    def new(*shape, dtype=BF16):
        return integers(*shape, device=device, dtype=dtype)

    def positive(*shape):
        return torch.rand(shape, device=device, dtype=FP32) + 0.5

    m, n, k = 1100 if device == "cuda" else 40, 264, 256
    x, w, bias, full = new(m, k), new(n, k) / 8, new(n), new(m, n)
    x8, w8 = x.to(E4M3), w.to(E4M3)
    target, weight, of_tokens = torch.randint(n, (m,), device=device), positive(n), positive(m)

    def head(**options):
        def loss(x, w, bias, target, weight, of_tokens):
            named = {"linear_bias": bias, "weight": weight, "token_weight": of_tokens}
            return hg.linear_cross_entropy(x, w, target, **named, label_smoothing=0.1, **options)

        return Call(loss, [x, w, bias, target, weight, of_tokens], 3)

    def loss(logits, target, weight):
        return hg.cross_entropy(logits, target, weight, label_smoothing=0.1)

    def frozen_head(x, target, weight):
        options = {"weight": weight, "label_smoothing": 0.1, "workspace_bytes": 300_000}
        return hg.linear_cross_entropy(x, w, target, **options)

    def plain_head(x, target):
        return hg.linear_cross_entropy(x, w, target, workspace_bytes=300_000)

    def fused(a, b, bias, residual):
        return hg.matmul(a, b, epilogue=ep.Bias(bias) >> ep.Residual(residual) >> ep.RowSum())

    offs = torch.tensor([m // 3, m // 3, m - 5], dtype=torch.int32, device=device)
    experts, ids = new(3, n, k) / 8, torch.randint(-1, 3, (m, 2), device=device)

    packed = hg.quantize_weight(w, "int4")

    heads = [new(2, m, 128) / 4 for _ in range(3)]

    def varlen(query, key, value, ends):
        return hg.varlen_attention(query, key, value, ends, ends, m, m, is_causal=True)

    def moe(count):
        def layer(x, gate_up, down, weights, ids):
            return hg.moe(x, gate_up, down, ids, weights)

        tensors = x[:count], experts[:, :256], new(3, k, 128) / 8, positive(count, 2), ids[:count]
        return Call(layer, list(tensors), 4)

    return {
        "matmul": Call(hg.matmul, [x, w.T], 2),
        "matmul, repacked": Call(hg.matmul, [x[:, 1:], w.T[1:]]),
        "matmul, into out": Call(
            _overwriting(lambda out, a, b: hg.matmul(a, b, out=out)), [full, x, w.T]
        ),
        "matmul, with an epilogue": Call(fused, [x, w.T, bias, full]),
        "addmm": Call(hg.addmm, [full, x, w.T], 3),
        "linear": Call(hg.linear, [x, w, bias], 3),
        "linear, gated": Call(lambda x, *w: hg.linear(x, w, activation="swiglu"), [x, w, -w], 3),
        "linear, with weight_grad": Call(_accumulating, [x, w, positive(n, k)]),
        "grouped_mm": Call(
            lambda a, b, bias, offs: hg.grouped_mm(a, b, offs=offs, bias=bias),
            [x, experts.mT, new(3, n), offs],
            3,
        ),
        "scaled_grouped_mm": Call(
            lambda *scales: hg.scaled_grouped_mm(x8, experts.to(E4M3).mT, *scales, offs=offs),
            [positive(m, 2), positive(3, 2, 3)],
        ),
        "moe": moe(m),
        "moe, on a few tokens": moe(3),
        "linear, packed": Call(lambda x, bias: hg.linear(x, packed, bias), [x[:5], bias], 2),
        "attention": Call(hg.scaled_dot_product_attention, heads, 3),
        "varlen_attention": Call(varlen, [*(x.transpose(0, 1) for x in heads), offs], 3),
        "conv2d": Call(
            lambda *x: hg.conv2d(*x[:3], 2, 1, activation="relu", residual=x[3]),
            [new(2, 64, 15, 15), new(32, 64, 3, 3), new(32), new(2, 32, 8, 8)],
            4,
        ),
        "conv3d, folded": Call(hg.conv3d, [new(2, 3, 4, 6, 6), new(16, 3, 2, 3, 3)], 2),
        "rms_norm": Call(lambda x, weight: hg.rms_norm(x, (k,), weight), [x, new(k)], 2),
        "rope": Call(hg.rope, [x, new(m, k), new(m, k)], 1),
        "transpose": Call(hg.transpose, [x], 1),
        "quantize": Call(lambda x: hg.quantize(x, block=None, transposed=True), [x]),
        "scaled_mm, by row": Call(
            lambda *x: hg.scaled_mm(x8, w8.T, *x[:2], bias=x[2]),
            [positive(m, 1), positive(1, n), bias],
        ),
        "scaled_mm, by block": Call(
            lambda *scales: hg.scaled_mm(x8, w8.T, *scales), [positive(m, 2), positive(2, 3)]
        ),
        "Float8Linear": Call(_float8_layer, [x, w], 2),
        "cross_entropy": Call(loss, [full, target, weight], 1),
        "fused_classifier": Call(_overwriting(hg.fused_classifier), [full, target, of_tokens]),
        "fused_classifier, with probs": Call(
            _overwriting(lambda probs, x: hg.fused_classifier(x.clone(), target, probs=probs)),
            [full, full],
        ),
        "linear_cross_entropy, keeping": head(),
        "linear_cross_entropy, recomputing": head(workspace_bytes=1),
        "linear_cross_entropy, ahead": Call(frozen_head, [x, target, weight], 1),
        "linear_cross_entropy, ahead and plain": Call(plain_head, [x, target], 1),
    }


NAMES = list(every_op("meta"))
