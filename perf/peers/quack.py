"""QuACK's GEMM. Its own tuner takes minutes for each shape, so it is never run."""

import functools

import torch

from hopper_gemm.bench.grouped import GroupedGemm
from hopper_gemm.bench.meter import Contender, refusing
from hopper_gemm.bench.workloads import Tensors
from hopper_gemm.gemm.packed import Packed
from perf.peers.optional import module, require
from perf.peers.variant import Variant

# The large tiles among those that its tuner tries.
_VARIANTS = [
    Variant(128, 256, 2, 1, pingpong=False),
    Variant(128, 256, 1, 2, pingpong=False),
    Variant(256, 192, 1, 2, pingpong=False),
    Variant(128, 192, 2, 1, pingpong=True),
    Variant(128, 208, 2, 1, pingpong=True),
]


@functools.cache
def installed() -> dict[str, Contender]:
    """GEMMs for any shape, untuned, which take `a`, `b` and `out`."""
    if quack := module("quack.gemm_interface"):
        return {"QuACK": refusing(lambda a, b, out: quack.gemm(a, b, out=out, tuned=False))}
    return {}


def candidates(**options: torch.Tensor) -> dict[str, Contender]:
    # The public `gemm` takes no configuration. This is the function that its tuner calls.
    gemm = require("quack.gemm_interface").gemm_tuned.fn

    def run(config: object, *tensors: torch.Tensor) -> torch.Tensor:
        a, b, *_, out = tensors
        gemm(a, b, out, config=config, **options)
        return out

    found: dict[str, Contender] = {}
    for variant in _VARIANTS:
        config = require("quack.gemm_config").GemmConfig(
            **variant._asdict(),
            is_dynamic_persistent=False,  # as in all of its own configurations for Hopper
        )
        found[str(variant)] = functools.partial(run, config)
    return found


def grouped_candidates(gemm: GroupedGemm) -> dict[str, Contender]:
    """QuACK's offsets begin with a zero. They are made here, so that they cost it no time."""
    offsets = torch.tensor([0, *gemm.ends], dtype=torch.int32, device=gemm.device)
    return candidates(**{"cu_seqlens_k" if gemm.cuts_k else "cu_seqlens_m": offsets})


def int4_tensors(weight: Packed) -> Tensors:
    """Its own packing of a symmetric int4 weight's codes and scales."""
    codes, scales = weight.plain_codes(), weight.scales[:, : weight.shape[0]].T.contiguous()
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return tuple(require("quack.gemm_w4").prepare_w4_weight(pairs, scales, "int4"))


def int4(a: torch.Tensor, out: torch.Tensor, *packed: torch.Tensor) -> torch.Tensor:
    """It picks its tile from a table of its own measurements."""
    require("quack.gemm_w4").gemm_w4a16(a, *packed, out=out, wformat="int4")
    return out
