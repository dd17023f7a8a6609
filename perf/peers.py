"""Other libraries' kernels, where they are installed.

QuACK patches the DSL as it is imported, so compile our own kernels before calling these.
"""

import functools
import importlib
import sys
from typing import Any

import torch
from torch.nn import functional

from hopper_gemm.bench.meter import Contender

_PACKAGES = {"quack": "quack-kernels", "liger_kernel": "liger-kernel"}


@functools.cache
def installed() -> dict[str, Contender]:
    """GEMMs, which take `a`, `b` and `out`."""
    if quack := _module("quack.gemm_interface"):
        # Its tuner takes minutes for each shape.
        return {"QuACK": _refusing(lambda a, b, out: quack.gemm(a, b, out=out, tuned=False))}
    return {}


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
    if liger := _module("liger_kernel.transformers.functional"):
        found["Liger"] = liger.liger_fused_linear_cross_entropy
    if hopper := _module("liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90"):
        found["Liger, Hopper kernel"] = hopper.LigerFusedLinearCrossEntropySM90Function.apply
    if identity := _module("quack.gemm_runtime.identity"):
        identity.semantic_value_key = _forgiving(identity.semantic_value_key)
        if quack := _module("quack.linear_cross_entropy"):
            found["QuACK"] = functools.partial(quack.chunked_linear_cross_entropy, tuned=False)
    return {name: _refusing(loss) for name, loss in found.items()}


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = _PACKAGES[name.partition(".")[0]]
        print(f"{name} is skipped ({error}). Run: pip install {package}", file=sys.stderr)
        return None


def _refusing(contender: Contender) -> Contender:
    """The meter reports a ValueError, and goes on."""

    def run(*tensors: torch.Tensor) -> Any:
        try:
            return contender(*tensors)
        except Exception as error:
            raise ValueError(f"refused: {error}") from error

    return run


def _forgiving(key: Contender) -> Contender:
    """QuACK 0.6.5 hashes all that its epilogues can reach, and raises on parts of DSL 4.8.1."""

    def forgiving_key(value: object, *others: object, **options: object) -> object:
        try:
            return key(value, *others, **options)
        except TypeError:
            return type(value).__name__

    return forgiving_key
