"""Programmatic dependent launch: how a launch starts before the one ahead of it has ended.

`griddepcontrol.wait` returns once the launch ahead has ended and its writes are visible. The second
launch of a hybrid pair runs beside the first, so it cannot wait for that. The first waits for both,
and hands on what it has seen through a `fence.sc` on each side. PTX's memory model puts all such
fences in one order, in which each synchronises with the later ones; and the second launch's is the
later one, since that launch starts only after the first has passed its own.
"""

import cutlass.cute as cute
from cutlass import Int32

from hopper_gemm.device import ptx
from hopper_gemm.plan.gemm.schedule import Launch

_IDLE_WARP = 1  # of the producer's warpgroup, so that a fence holds up no load


@cute.jit
def inherit(launch: Launch, warp: Int32) -> None:
    """Lets the second launch of a pair see all that the first has waited for.

    A barrier of the whole CTA must follow, before any global read.
    """
    if (launch.first_worker > 0) & (warp == _IDLE_WARP):
        ptx.emit("fence.sc.gpu;")
        ptx.emit("fence.proxy.async.global;")  # TMA reads through another proxy


@cute.jit
def wait_for_inputs(launch: Launch, warp: Int32) -> None:
    """Waits for the stream's earlier work, and then lets the next launch start, if it may."""
    if launch.first_worker == 0:
        cute.arch.griddepcontrol_wait()
    if (launch.lets_next_start == 1) & (warp == _IDLE_WARP):
        if launch.leads_pair == 1:
            ptx.emit("fence.sc.gpu;")
        cute.arch.griddepcontrol_launch_dependents()


def outlast_partner() -> None:
    """Waits for the launch ahead. Later work waits only for a pair's second, so that ends last."""
    cute.arch.griddepcontrol_wait()
