"""Other libraries' GEMMs, where they are installed."""

import functools
import sys

from hopper_gemm.bench.meter import Contender


@functools.cache
def installed() -> dict[str, Contender]:
    """QuACK patches the DSL as it is imported, so compile our own kernels before calling this."""
    try:
        from quack.gemm_interface import gemm
    except ImportError:
        print("QuACK is skipped. To time it too, run: pip install quack-kernels", file=sys.stderr)
        return {}

    def quack(*tensors: object) -> object:
        a, b, out = tensors
        try:
            return gemm(a, b, out=out, tuned=False)  # its tuner takes minutes for each shape
        except (AssertionError, TypeError) as error:
            raise ValueError(f"refused: {error}") from error

    return {"QuACK": quack}
