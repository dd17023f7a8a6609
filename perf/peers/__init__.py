"""Other libraries' kernels, where they are installed.

QuACK patches the DSL as it is imported, so compile our own kernels before calling these.
"""

from perf.peers import cutlass_cpp, inductor, quack
from perf.peers.heads import losses
from perf.peers.heat import Peer
from perf.peers.quack import installed

__all__ = ["TUNABLE", "installed", "losses"]

TUNABLE: dict[str, Peer] = {
    "CUTLASS": cutlass_cpp.candidates,
    "QuACK": quack.candidates,
    "Triton": inductor.candidates,
}
