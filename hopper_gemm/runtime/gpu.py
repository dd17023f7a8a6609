"""Whether a GPU can run our kernels, and what its card offers."""

import functools
from typing import Any

import torch

from hopper_gemm.plan.card import CLUSTER_SIZES, H100, Card
from hopper_gemm.plan.hardware import SMEM_BYTES, WARPGROUP
from hopper_gemm.runtime import driver

_HOPPER = (9, 0)
_MIN_CUDA = 13
_PORTABLE_CLUSTER = 8

# Occupancy depends on a launch's threads, shared memory and cluster, not on its code. Asking with
# an empty kernel lets the planner choose a config before any has been compiled.
_PROBE = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"
_PROBE_THREADS = 3 * WARPGROUP


def is_hopper(device: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) == _HOPPER


def cluster_capacity(function: Any, threads: int, smem_bytes: int, cluster_size: int) -> int:
    """How many clusters of such a launch the current context can run at once."""
    api = driver.api()
    settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": smem_bytes, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1}
    for name, value in settings.items():
        attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        driver.call("cuFuncSetAttribute", function, attribute, value)
    cluster = api.CUlaunchAttribute()
    cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = cluster.value.clusterDim
    shape.x, shape.y, shape.z = 1, cluster_size, 1
    launch = api.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = 1, cluster_size, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
    launch.sharedMemBytes = smem_bytes
    launch.attrs, launch.numAttrs = [cluster], 1
    try:
        return int(driver.call("cuOccupancyMaxActiveClusters", function, launch))
    except RuntimeError:
        if cluster_size <= _PORTABLE_CLUSTER:
            raise
        return 0  # a MIG slice, say, need not offer it


@functools.cache
def check_supported(device: int) -> None:
    if not is_hopper(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise RuntimeError(
            f"cuda:{device} is {torch.cuda.get_device_name(device)} (compute capability "
            f"{major}.{minor}). hopper-gemm needs a Hopper GPU (9.0): an H100, H200 or GH200."
        )
    if int(str(torch.version.cuda).split(".")[0]) < _MIN_CUDA:
        raise RuntimeError(
            f"this PyTorch is built for CUDA {torch.version.cuda}. hopper-gemm needs a CUDA "
            f"{_MIN_CUDA} build of PyTorch 2.11 or later, such as PyPI's."
        )
    version = driver.call("cuDriverGetVersion")
    if version < 1000 * _MIN_CUDA:
        raise RuntimeError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}. "
            f"hopper-gemm needs CUDA {_MIN_CUDA}: install driver 580 or later."
        )


def describe_card(device: int) -> Card:
    """Describes the current context's part of the card."""
    module = driver.call("cuModuleLoadData", _PROBE)  # unloading it would synchronise the device
    probe = driver.call("cuModuleGetFunction", module, b"probe")
    clusters = [cluster_capacity(probe, _PROBE_THREADS, SMEM_BYTES, n) for n in CLUSTER_SIZES]
    return _card(device, clusters)


def guess_card(device: int) -> Card:
    """Describes a card without making a context there. Its SMs are taken to group as an H100's."""
    sms = _attribute(device, "MULTIPROCESSOR_COUNT")
    return _card(device, [count * sms // H100.sms for count in H100.clusters])


def _card(device: int, clusters: list[int]) -> Card:
    bus_bytes = _attribute(device, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    transfers = 2e3 * _attribute(device, "MEMORY_CLOCK_RATE")  # kHz, on both clock edges
    return Card(
        name=torch.cuda.get_device_name(device),
        clusters=tuple(clusters),
        l2_bytes=_attribute(device, "L2_CACHE_SIZE"),
        dram_bytes_per_second=bus_bytes * transfers,
    )


def _attribute(device: int, name: str) -> int:
    attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(driver.call("cuDeviceGetAttribute", attribute, device))
