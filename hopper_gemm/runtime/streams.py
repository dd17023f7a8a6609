"""The stream that a call runs on, and the state that outlives the call there.

docs/design.md, "Calls that overlap", says who owns that state and what orders it.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch

from hopper_gemm import torch_private
from hopper_gemm.plan.card import Card
from hopper_gemm.runtime import contexts, driver, rehearsal
from hopper_gemm.runtime.contexts import Context
from hopper_gemm.runtime.graphs import GraphLifetime

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Stream:
    """One of PyTorch's own streams in a primary context. It lasts as long as the process.

    A call holds `turn` round its launches. Each launch releases the GIL, so otherwise another
    thread's call could come between two that share the counters.
    """

    def __init__(self, context: Context, handle: int) -> None:
        self.context, self.handle = context, handle
        self.turn: AbstractContextManager[Any] = threading.RLock()
        self._counters = 0  # their address, once a call has needed them
        self._capture: int | None = None  # the id of the last capture that needed some, and
        self._capture_counters = 0  # their address

    def counters(self) -> int:
        """The address of Stream-K's counters for the next launch. Call this during a turn."""
        if self._is_capturing():
            # The graph may be replayed on any stream, beside this one's later calls.
            _, capture, graph, *_ = driver.call("cuStreamGetCaptureInfo", self.handle)
            if int(capture) != self._capture:
                self._capture_counters = self.context.counters.lend(GraphLifetime(graph).has_ended)
                self._capture = int(capture)
            return self._capture_counters
        if not self._counters:
            self._counters = self.context.counters.lend(self._gives_up_counters)
        return self._counters

    def _gives_up_counters(self) -> bool:
        return False

    def _is_capturing(self) -> bool:
        return bool(driver.call("cuStreamIsCapturing", self.handle))


class _ExternalStream(Stream):
    """A handle whose stream, or whose context, others made and may destroy while it still runs.

    The next stream may then get the same handle. PyTorch's allocator takes the two for one, and
    lends the new one a workspace that the old one is still using. So the new one waits for the old.
    """

    def __init__(self, context: Context, handle: int) -> None:
        super().__init__(context, handle)
        self._lock, self.turn = threading.RLock(), self
        self._identity: int | None = None
        self._last_call = context.new_event()

    def __enter__(self) -> None:
        """Starts a turn, behind any earlier stream that had this handle."""
        self._lock.acquire()
        try:
            if not self._is_capturing():  # nothing runs then, and the driver refuses the question
                identity = int(driver.call("cuStreamGetId", self.handle))
                if identity != self._identity:
                    driver.call("cuStreamWaitEvent", self.handle, self._last_call, 0)
                    self._identity = identity
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            if not self._is_capturing():
                driver.call("cuEventRecord", self._last_call, self.handle)
        finally:
            self._lock.release()

    def _gives_up_counters(self) -> bool:
        """Nothing says when a stream is destroyed, so an idle one gives them up until next time."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            [is_busy] = driver.api().cuEventQuery(self._last_call)
            if not is_busy:
                self._counters = 0
            return not is_busy
        finally:
            self._lock.release()


# By the id of the stream's context, and its handle.
_lasting: dict[tuple[int, int], Stream] = {}
_external: dict[tuple[int, int], Stream] = {}
_lock = threading.Lock()


def run_on(device: int, action: Callable[[Stream, Argument], Result], argument: Argument) -> Result:
    """Calls `action(stream, argument)` with a GPU current, and PyTorch's current stream there.

    A GPU that cannot run our kernels gets an error that says what is needed.
    """
    if device < 0:  # that of a meta tensor
        return action(cast(Stream, rehearsal.current()), argument)
    previous = torch_private.exchange_device(device)
    try:
        handle = torch_private.current_raw_stream(device)
        _, context_id = driver.api().cuCtxGetId(None)  # None again, if the thread has none yet
        return action(_lasting.get((context_id, handle)) or _find(device, handle), argument)
    finally:
        if previous != device:
            torch_private.restore_device(previous)


def current_card(device: int) -> Card:
    """What the current stream of a GPU can run on."""
    return run_on(device, lambda stream, _: stream.context.card, None)


def _find(device: int, handle: int) -> Stream:
    context = contexts.of_stream(device, handle)
    key = context.id, handle
    with _lock:
        if key not in _lasting and key not in _external:
            # PyTorch numbers its own streams, and knows any other by its handle.
            is_external = handle != 0 and torch.cuda.current_stream(device).stream_id == handle
            if is_external or not context.is_primary:
                _external[key] = _ExternalStream(context, handle)
            else:
                _lasting[key] = Stream(context, handle)
        return _lasting.get(key) or _external[key]
