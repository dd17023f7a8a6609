"""Programmatic dependent launch: how a launch starts before the one ahead of it has ended.

The second launch of a hybrid pair runs beside the first, so it cannot wait for the launch ahead.
It reads its inputs on the strength of three things that the PTX manual promises:

1. The first launch's `griddepcontrol.wait` returns only once all writes of the earlier work have
   been performed. The first has written nothing by then, so it has nothing of its own to release.
2. The second is not scheduled until every CTA of the first has said `launch_dependents`, which
   comes after that wait.
3. The second's acquire fence keeps its reads from being served by anything older, such as a line
   left in L1; and its proxy fence extends that to TMA.

A `fence.sc` on each side would say the same more directly, but costs each call 1.5 microseconds.
"""

import cutlass.cute as cute
from cutlass import Boolean, Int32

from hopper_gemm.device import ptx
from hopper_gemm.plan.gemm.schedule import Launch


@cute.jit
def wait_for_inputs(launch: Launch) -> None:
    """Waits for the stream's earlier work, and then lets the next launch start, if it may."""
    if launch.first_worker == 0:
        cute.arch.griddepcontrol_wait()
    else:
        ptx.emit("fence.acquire.gpu;")  # the DSL has only the slower `acq_rel`
        ptx.emit("fence.proxy.async.global;")
    if launch.lets_next_start == 1:
        cute.arch.griddepcontrol_launch_dependents()


def wait_for_first_load(launch: Launch, is_first: Boolean) -> None:
    """The same wait, for the producer's loop. By then it has worked out what to load."""
    code = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p griddepcontrol.wait; }"
    ptx.emit(code, Int32(is_first & (launch.first_worker == 0)))


def outlast_partner() -> None:
    """Waits for the launch ahead. Later work waits only for a pair's second, so that ends last."""
    cute.arch.griddepcontrol_wait()
