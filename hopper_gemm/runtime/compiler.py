"""The one place that imports the CuTe DSL, to compile a kernel or to load one."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import os
import platform
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from packaging.version import Version

from hopper_gemm.plan.attention import spec as attention
from hopper_gemm.plan.classifier.softmax import (
    PlainLossSpec,
    RescaleSpec,
    RowTotalsSpec,
    ScaleTokensSpec,
    SoftmaxSpec,
    TargetLogitsSpec,
)
from hopper_gemm.plan.experts.routing import SortSpec, SumSpec
from hopper_gemm.plan.float8.quantize import QuantizeSpec
from hopper_gemm.plan.gemm.groups import TableSpec
from hopper_gemm.plan.gemm.scales import PackSpec
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.packed.decoding import DequantizeSpec
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.plan.rows.plan import RowsSpec

_SYMBOL = "launch"
_DRIVER = "libcuda.so.1"
_lock = threading.RLock()  # the DSL keeps global state while it traces

_LIBRARIES = ("nvidia-cutlass-dsl", "nvidia-cutlass-dsl-libs-cu13", "apache-tvm-ffi")
# These differ from machine to machine, and change no object: `_options` names the GPU.
_LOCAL_SETTINGS = ("CUTE_DSL_ARCH", "CUTE_DSL_CACHE_DIR", "CUTE_DSL_DUMP_DIR", "CUTE_DSL_LIBS")
# LLVM's names for the CPU and the features that every machine of an architecture has.
_BASELINE_CPUS = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}

# The module of each kernel's host side, which has a `launch` and its `signature`.
_MODULES: dict[type, str] = {
    attention.BackwardSpec: "attention.backward",
    attention.CombineSpec: "attention.combine",
    attention.ForwardSpec: "attention.forward",
    attention.QueryGradSpec: "attention.query_grad",
    attention.SequenceTableSpec: "attention.sequences",
    attention.StatisticsSpec: "attention.statistics",
    DequantizeSpec: "packed.dequantize",
    GemmSpec: "gemm.launch",
    PackSpec: "gemm.pack_scales",
    PlainLossSpec: "classifier.plain_loss",
    QuantizeSpec: "float8.quantize",
    RepackSpec: "repack.kernel",
    RescaleSpec: "classifier.rescale",
    RowTotalsSpec: "classifier.row_totals",
    RowsSpec: "rows.kernel",
    ScaleTokensSpec: "classifier.scale_tokens",
    SoftmaxSpec: "classifier.softmax",
    SortSpec: "experts.sort",
    SumSpec: "experts.weighted_sum",
    TableSpec: "gemm.group_table",
    TargetLogitsSpec: "classifier.target_logits",
}


class Kernel(Protocol):
    """A frozen record of all that a kernel is compiled for."""

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...


@functools.cache
def dsl() -> Any:
    cure = "pip install 'nvidia-cutlass-dsl[cu13]>=4.8.0,<4.10' 'apache-tvm-ffi>=0.1.11,<0.2'"
    try:
        with _lock:  # a background thread may be importing them
            import cutlass
            import tvm_ffi
    except ImportError as error:
        raise RuntimeError(f"GPU kernels need the CuTe DSL ({error}). Run: {cure}") from error
    with contextlib.suppress(OSError):  # without a driver, kernels are only compiled
        ctypes.CDLL(_DRIVER, ctypes.RTLD_GLOBAL)  # a convolution's host code calls it by name
    if not (4, 8) <= _release(cutlass) < (4, 10):
        raise RuntimeError(f"CuTe DSL {cutlass.__version__} is not supported. Run: {cure}")
    if not (0, 1, 11) <= _release(tvm_ffi) < (0, 2):
        raise RuntimeError(f"apache-tvm-ffi {tvm_ffi.__version__} is not supported. Run: {cure}")
    return cutlass


def toolchain() -> str:
    """What decides the compiler's output, apart from the source. It does not import the DSL."""
    settings = sorted(
        (name, value)
        for name, value in os.environ.copy().items()
        if name.startswith("CUTE_DSL_") and name not in _LOCAL_SETTINGS
    )
    return f"{platform.machine()} {_versions()} {_has_old_driver()} {settings}"


def build(kernel: Kernel, keep_cubin_in: Path | None = None, is_callable: bool = False) -> Any:
    """Compiles for `export`, with or without a GPU. To be callable too takes a third longer."""
    cute = dsl().cute
    module = importlib.import_module(f"hopper_gemm.kernels.{_MODULES[type(kernel)]}")
    arguments = (*module.signature(kernel), cute.runtime.make_fake_stream())
    options = _options() + (f" --keep-cubin --dump-dir {keep_cubin_in}" if keep_cubin_in else "")
    with _lock:
        # The compiler parses sys.argv, and would answer the program's own `-h` or `-d`.
        argv, sys.argv = sys.argv, sys.argv[:1]
        try:
            return cute.compile(
                module.launch, *arguments, options=options, no_jit_engine=not is_callable
            )
        finally:
            sys.argv = argv


def export(compiled: Any, path: Path) -> None:
    """Writes an object file, whose host code runs on any CPU of this architecture."""
    # LLVM compiles a function for this very CPU unless the function names another. DSL 4.8 has no
    # option for that: it refuses `--host-target` together with TVM FFI.
    cpu, features = _BASELINE_CPUS[platform.machine()]
    ir, module = importlib.import_module("cutlass._mlir.ir"), compiled.ir_module
    with _lock:
        with module.context:
            target_features = ir.Attribute.parse(f'#llvm.target_features<["{features}"]>')
            for view in module.body.operations:
                if view.operation.name == "llvm.func":
                    view.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                    view.attributes["target_features"] = target_features
        compiled.export_to_c(str(path), _SYMBOL)


def load(path: Path) -> Callable[..., None]:
    with _lock:
        module = dsl().runtime.load_module(str(path), enable_tvm_ffi=True)
        function: Callable[..., None] = module[_SYMBOL]
        return function


def freeze(arguments: Any) -> Any:
    """Converts a nested tuple once, rather than in every call."""
    dsl()
    return sys.modules["tvm_ffi"].convert(arguments)


def _options() -> str:
    # DSL 4.9 warns of each signed // and % until it is told which way they round. Take 4.8's way.
    rounding = " --divmod-semantics=legacy" if _release(dsl()) >= (4, 9) else ""
    return "--enable-tvm-ffi --gpu-arch sm_90a" + rounding


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # `dsl` names the cure
            versions[name] = importlib.metadata.version(name)
    return versions


@functools.cache
def _has_old_driver() -> bool:
    """Whether the DSL will fall back on its CUDA 12 compiler. With no driver it does not."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return 0 < version.value < 13000


def _release(library: Any) -> tuple[int, ...]:
    return Version(library.__version__).release
