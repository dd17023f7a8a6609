"""QuACK's GEMM. Its own tuner takes minutes for each shape, so it is never run."""

import functools

import torch

from hopper_gemm.bench.meter import Contender
from perf.peers.optional import module, refusing, require

# The large tiles among those that its tuner tries: tile, cluster, and whether it is ping-pong.
_CONFIGS = [
    ((128, 256), (2, 1), False),
    ((128, 256), (1, 2), False),
    ((256, 192), (1, 2), False),
    ((128, 192), (2, 1), True),
    ((128, 208), (2, 1), True),
]


@functools.cache
def installed() -> dict[str, Contender]:
    """GEMMs for any shape, untuned, which take `a`, `b` and `out`."""
    if quack := module("quack.gemm_interface"):
        return {"QuACK": refusing(lambda a, b, out: quack.gemm(a, b, out=out, tuned=False))}
    return {}


def candidates() -> dict[str, Contender]:
    # The public `gemm` takes no configuration. This is the function that its tuner calls.
    gemm = require("quack.gemm_interface").gemm_tuned.fn

    def run(config: object, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        gemm(a, b, out, config=config)
        return out

    found: dict[str, Contender] = {}
    for (tile_m, tile_n), (cluster_m, cluster_n), pingpong in _CONFIGS:
        config = require("quack.gemm_config").GemmConfig(
            tile_m=tile_m,
            tile_n=tile_n,
            cluster_m=cluster_m,
            cluster_n=cluster_n,
            pingpong=pingpong,
            is_dynamic_persistent=False,  # as in all of its own configurations for Hopper
        )
        schedule = "ping-pong" if pingpong else "cooperative"
        name = f"{tile_m}x{tile_n} {schedule}, cluster {cluster_m}x{cluster_n}"
        found[name] = functools.partial(run, config)
    return found
