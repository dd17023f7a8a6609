"""Triton's GEMM, as `torch.compile` writes and tunes it."""

from typing import Any

import torch

from hopper_gemm.bench.meter import Contender
from perf.peers.optional import require

_OPTIONS: dict[str, Any] = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",  # or else it may choose cuBLAS
    "triton.enable_persistent_tma_matmul": True,
}


def candidates() -> dict[str, Contender]:
    """Inductor chooses the template and the tile, but does not try both ways to store."""
    require("triton")
    return {"max-autotune": _compiled(False), "max-autotune, TMA store": _compiled(True)}


def _compiled(tma_store: bool) -> Contender:
    options = _OPTIONS | {"triton.enable_template_tma_store": tma_store}
    # Past Dynamo's limit of recompilations, `fullgraph` raises where eager would run cuBLAS.
    product = torch.compile(_product, fullgraph=True, dynamic=False, options=options)
    # It returns a tensor of its own, since filling `out` would cost it a copy.
    return lambda a, b, out: product(a, b)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b
