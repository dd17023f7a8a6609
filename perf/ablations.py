"""The kernel with some of its work left out. Its results are wrong; the time saved is the point."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import cutlass.cute as cute
from cutlass import Boolean, Int64

from hopper_gemm.device import tma
from hopper_gemm.device.ring import State
from hopper_gemm.kernels.gemm.epilogue import WarpEpilogue
from hopper_gemm.kernels.gemm.pipeline import Pipeline
from hopper_gemm.plan.gemm.schedule import Tile
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.runtime import compiler

_load, _fill = tma.load, Pipeline.fill


def _is_never_needed(epilogue: WarpEpilogue, tile: Tile) -> Boolean:
    return Boolean(tile.row == 1 << 30)  # with a constant, the compiler could drop the product


def _load_within_l2(tensor_map: Int64, corner: Sequence[int], *rest: Any) -> None:
    along, across, *batch = corner
    _load(tensor_map, (along % 1024, across % 2048, *batch), *rest)


@cute.jit
def _fill_once(pipeline: Pipeline, state: State, maps: Any, scales: Any, tile: Any, k: Any) -> None:
    """Loads each stage once, in the first supertile. Nothing would keep a cluster in step."""
    if (tile.row < 16) & (tile.col < 8) & (k < pipeline.spec.stages):
        _fill(pipeline, state, maps, scales, tile, k)
    else:
        pipeline.ring.wait_empty(state)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(pipeline.ring.full_barrier(state))


PATCHES: dict[str, tuple[object, str, object]] = {
    "deferral": (GemmSpec, "defers_store", False),
    "stores": (WarpEpilogue, "is_needed", _is_never_needed),
    "DRAM": (tma, "load", _load_within_l2),
    "loads": (Pipeline, "fill", _fill_once),
}


def leaving_out(*parts: str) -> contextlib.ExitStack:
    """Whatever is compiled within this lacks those parts, so it must never reach the cache."""
    stack = contextlib.ExitStack()
    for part in parts:
        stack.enter_context(mock.patch.object(*PATCHES[part]))
    return stack


@functools.cache
def launcher_without(parts: tuple[str, ...], spec: GemmSpec) -> Callable[..., None]:
    with leaving_out(*parts):
        launcher: Callable[..., None] = compiler.build(dataclasses.replace(spec), is_callable=True)
        return launcher
