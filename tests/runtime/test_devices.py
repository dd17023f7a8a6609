"""Streams, contexts and their counters, on made-up GPUs."""

import enum
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch

from hopper_gemm import torch_private
from hopper_gemm.plan.card import H100
from hopper_gemm.runtime import contexts, counters, driver, gpu, streams

PRIMARY, GREEN, POOLED, EXTERNAL = 101, 7, 50, 60
SETS = counters._SLAB_BYTES // counters._SET_BYTES


class Driver:
    """A context's handle is its id. Each function returns what `driver.call` would."""

    CUstreamCaptureMode = enum.Enum("Mode", "CU_STREAM_CAPTURE_MODE_RELAXED")
    CUevent_flags = enum.Enum("Event", "CU_EVENT_DISABLE_TIMING")
    CUstream_flags = enum.Enum("Stream", "CU_STREAM_NON_BLOCKING")

    def __init__(self):
        self.device, self.contexts, self.handle, self.cuda = 0, [PRIMARY], 0, 13000
        self.identity, self.is_busy, self.log = 1, False, []
        slabs = itertools.count(1 << 30, 1 << 30)
        self.functions = {
            "cuDriverGetVersion": lambda: self.cuda,
            "cuDevicePrimaryCtxRetain": lambda device: 100 + device,
            "cuCtxGetCurrent": lambda: self.contexts[-1],
            "cuCtxSetCurrent": self.contexts.append,
            "cuCtxPushCurrent": self.contexts.append,
            "cuCtxPopCurrent": self.contexts.pop,
            "cuCtxGetId": lambda context: context or self.contexts[-1],
            "cuStreamGetCtx": lambda handle: PRIMARY if handle else self.contexts[-1],
            "cuStreamGetGreenCtx": lambda handle: self.contexts[-1] == GREEN,
            "cuStreamGetId": lambda handle: self.identity,
            "cuStreamIsCapturing": lambda handle: False,
            "cuMemAlloc": lambda size: next(slabs),
        }

    def __getattr__(self, name):
        def function(*arguments):
            self.log.append(name)
            if name == "cuEventQuery":
                return (self.is_busy,)
            return 0, self.functions.get(name, lambda *_: None)(*arguments)

        return function

    def exchange(self, device):
        previous, self.device = self.device, device
        return previous


@pytest.fixture
def fake(monkeypatch):
    """An A100, and an H100."""
    fake = Driver()
    monkeypatch.setattr(driver, "api", lambda: fake)
    for module, name in [(streams, "_lasting"), (streams, "_external")]:
        monkeypatch.setattr(module, name, {})
    for name in ("_contexts", "_pools"):
        monkeypatch.setattr(contexts, name, {})
    monkeypatch.setattr(contexts, "_primary", contexts._primary.__wrapped__)
    monkeypatch.setattr(gpu, "check_supported", gpu.check_supported.__wrapped__)
    monkeypatch.setattr(gpu, "describe_card", lambda _: H100._replace(name=fake.contexts[-1]))
    monkeypatch.setattr(torch_private, "exchange_device", fake.exchange)
    monkeypatch.setattr(torch_private, "restore_device", fake.exchange)
    monkeypatch.setattr(torch_private, "current_raw_stream", lambda _: fake.handle)

    def current_stream(device):
        return SimpleNamespace(stream_id=fake.handle if fake.handle >= EXTERNAL else 3)

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (9, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["NVIDIA A100", "NVIDIA H100"].__getitem__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return fake


def in_turn(launches, device=1):
    """Calls `launches(stream)` as a call's launches are made."""

    def action(stream, _):
        with stream.turn:
            return launches(stream)

    return streams.run_on(device, action, None)


def counters_on(fake, handle):
    fake.handle = handle
    return in_turn(streams.Stream.counters)


def current():
    return in_turn(lambda stream: stream)


def test_work_runs_on_its_tensors_device_and_stream(fake):
    fake.handle = POOLED
    assert in_turn(lambda stream: (fake.device, stream.handle)) == (1, POOLED)
    assert fake.device == 0


def test_the_current_device_returns_after_an_error(fake):
    with pytest.raises(ZeroDivisionError):
        in_turn(lambda stream: 1 / 0)
    assert fake.device == 0


def test_a_thread_without_a_context_gets_the_devices(fake):
    fake.contexts[:] = [0]
    assert in_turn(lambda stream: fake.contexts[-1]) == PRIMARY


def test_a_warm_call_asks_the_driver_once(fake):
    current()
    fake.log.clear()
    in_turn(lambda stream: None)
    assert fake.log == ["cuCtxGetId"]


def test_a_call_is_one_unit_on_its_stream_and_holds_up_no_other(fake):
    first, order = current(), []
    fake.handle = POOLED

    def launch(stream):
        with stream.turn:
            order.append(stream.handle)

    threads = [threading.Thread(target=launch, args=(stream,)) for stream in (first, current())]
    with first.turn:
        threads[1].start()
        threads[1].join()
        threads[0].start()
        threads[0].join(0.2)
        order.append("the second launch")
    threads[0].join()
    assert order == [POOLED, "the second launch", 0]


def test_a_green_context_has_its_own_card_and_counters(fake):
    primary, own = current(), counters_on(fake, 0)
    fake.contexts.append(GREEN)
    assert current().context.card.name == GREEN and counters_on(fake, 0) != own
    fake.handle = POOLED  # a stream keeps its context, whichever is current
    assert current().context is primary.context


def test_a_new_stream_with_an_old_handle_waits_for_the_old_stream(fake):
    counters_on(fake, EXTERNAL)
    for identity, waits in [(1, []), (2, ["cuStreamWaitEvent"]), (2, [])]:
        fake.identity, fake.log[:] = identity, []
        in_turn(lambda _: fake.log.append("launch"))
        ordering = [name for name in fake.log if "Event" in name or name == "launch"]
        assert ordering == [*waits, "launch", "cuEventRecord"]


@pytest.mark.parametrize(("is_busy", "slabs"), [(False, 1), (True, 4)])
def test_counters_are_taken_back_from_idle_external_streams_only(fake, is_busy, slabs):
    fake.is_busy, lasting = is_busy, counters_on(fake, POOLED)
    lent = [counters_on(fake, EXTERNAL + index) for index in range(3 * SETS)]
    assert fake.log.count("cuMemAlloc") == slabs and lasting not in lent
    owned = [stream._counters for stream in streams._external.values() if stream._counters]
    assert len(set(owned)) == len(owned) and counters_on(fake, POOLED) == lasting


def test_another_gpu_is_named(fake):
    with pytest.raises(RuntimeError, match=r"cuda:0 is NVIDIA A100 .*8\.0.*H100, H200 or GH200"):
        streams.current_card(0)


def test_an_old_driver_is_named(fake):
    fake.cuda = 12080
    with pytest.raises(RuntimeError, match=r"CUDA 12\.8.*driver 580"):
        current()


def test_an_old_pytorch_build_is_named(fake, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match=r"built for CUDA 12\.8.*CUDA 13 build"):
        current()
