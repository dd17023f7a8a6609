"""Other libraries' fused classifier heads."""

import functools
import sys

import torch
from torch.nn import functional

from hopper_gemm.bench.meter import Contender, refusing
from perf.peers.optional import module


def losses() -> dict[str, Contender]:
    """Fused heads, which take `x`, the weight and the targets, and return the mean loss."""
    found: dict[str, Contender] = {}
    if hasattr(functional, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        found["PyTorch, chunked"] = functools.partial(
            functional.linear_cross_entropy, options=options
        )
    else:
        print("PyTorch's chunked loss is skipped. It needs torch 2.13.", file=sys.stderr)
    if liger := module("liger_kernel.transformers.functional"):
        found["Liger"] = liger.liger_fused_linear_cross_entropy
    if hopper := module("liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90"):
        found["Liger, Hopper kernel"] = hopper.LigerFusedLinearCrossEntropySM90Function.apply
    if identity := module("quack.gemm_runtime.identity"):
        identity.semantic_value_key = _forgiving(identity.semantic_value_key)
        if quack := module("quack.linear_cross_entropy"):
            found["QuACK"] = functools.partial(quack.chunked_linear_cross_entropy, tuned=False)
    return {name: refusing(loss) for name, loss in found.items()}


def _forgiving(key: Contender) -> Contender:
    """QuACK 0.6.5 hashes all that its epilogues can reach, and raises on parts of DSL 4.8.1."""

    def forgiving_key(value: object, *others: object, **options: object) -> object:
        try:
            return key(value, *others, **options)
        except TypeError:
            return type(value).__name__

    return forgiving_key
