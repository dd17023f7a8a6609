"""What a peer's kernel is compiled for."""

from typing import NamedTuple


class Variant(NamedTuple):
    """Each field is also a macro of cutlass_gemm.cu, and a field of QuACK's config."""

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    pingpong: bool

    def __str__(self) -> str:
        schedule = "ping-pong" if self.pingpong else "cooperative"
        return f"{self.tile_m}x{self.tile_n} {schedule}, cluster {self.cluster_m}x{self.cluster_n}"
