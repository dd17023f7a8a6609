"""The device layer, on made-up GPUs."""

import threading
from types import SimpleNamespace

import pytest
import torch

from hopper_gemm.runtime import driver, gpu


@pytest.fixture
def two_gpus(monkeypatch):
    state = SimpleNamespace(current=0, context=1, cuda=13000)

    def exchange(device):
        previous, state.current = state.current, device
        return previous

    calls = {
        "cuCtxGetCurrent": lambda: state.context,
        "cuDevicePrimaryCtxRetain": lambda device: 100 + device,
        "cuCtxSetCurrent": lambda context: setattr(state, "context", context),
        "cuDriverGetVersion": lambda: state.cuda,
    }
    monkeypatch.setattr(driver, "call", lambda name, *arguments: calls[name](*arguments))
    monkeypatch.setattr(gpu, "_thread", threading.local())
    monkeypatch.setattr(gpu, "_primary_context", gpu._primary_context.__wrapped__)
    monkeypatch.setattr(gpu, "check_supported", gpu.check_supported.__wrapped__)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", "stream {}".format, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (9, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["NVIDIA A100", "NVIDIA H100"].__getitem__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return state


def test_work_runs_on_its_tensors_device_and_stream(two_gpus):
    assert gpu.run_on(1, lambda stream: (two_gpus.current, stream)) == (1, "stream 1")
    assert two_gpus.current == 0


def test_the_current_device_returns_after_an_error(two_gpus):
    with pytest.raises(ZeroDivisionError):
        gpu.run_on(1, lambda stream: 1 / 0)
    assert two_gpus.current == 0


def test_a_thread_without_a_context_gets_the_devices(two_gpus):
    two_gpus.context = 0
    assert gpu.run_on(1, lambda stream: two_gpus.context) == 101


def test_another_gpu_is_named(two_gpus):
    with pytest.raises(RuntimeError, match=r"cuda:0 is NVIDIA A100 .*8\.0.*H100, H200 or GH200"):
        gpu.card(0)


def test_an_old_driver_is_named(two_gpus):
    two_gpus.cuda = 12080
    with pytest.raises(RuntimeError, match=r"CUDA 12\.8.*driver 580"):
        gpu.card(1)


def test_an_old_pytorch_build_is_named(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match=r"built for CUDA 12\.8.*CUDA 13 build"):
        gpu.card(1)
