"""What a result was measured on."""

import datetime
import importlib.metadata
import platform
from typing import Any

import torch

import hopper_gemm
from hopper_gemm.bench.telemetry import Telemetry
from hopper_gemm.plan.card import CLUSTER_SIZES, H100, Card
from hopper_gemm.runtime import gpu, streams

_LIBRARIES = ("torch", "nvidia-cublas", "nvidia-cutlass-dsl", "cuda-bindings", "apache-tvm-ffi")
_PEERS = ("nvidia-cudnn-cu13", "flash-attn-4")  # named only where they are installed


def has_hopper() -> bool:
    return torch.cuda.is_available() and gpu.is_hopper(torch.cuda.current_device())


def planning_card() -> Card:
    """The current GPU if it is a Hopper, and otherwise an H100."""
    return streams.current_card(torch.cuda.current_device()) if has_hopper() else H100


def describe(telemetry: Telemetry) -> dict[str, Any]:
    card = planning_card()
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "card": card.name,
        "clusters": dict(zip(map(str, CLUSTER_SIZES), card.clusters, strict=True)),
        "power_limit_watts": telemetry.power_limit_watts,
        "driver": telemetry.driver_version,
        "versions": {
            "hopper-gemm": hopper_gemm.__version__,
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{name: _version(name) for name in _LIBRARIES},
            **{name: version for name in _PEERS if (version := _version(name))},
        },
    }


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
