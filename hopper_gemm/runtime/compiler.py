"""The one place that imports the CuTe DSL, to compile a kernel or to load one."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from packaging.version import Version

from hopper_gemm.plan.classifier.softmax import (
    RescaleSpec,
    RowTotalsSpec,
    ScaleTokensSpec,
    SoftmaxSpec,
    TargetLogitsSpec,
)
from hopper_gemm.plan.float8.quantize import QuantizeSpec
from hopper_gemm.plan.gemm.scales import PackSpec
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.plan.repack import RepackSpec
from hopper_gemm.plan.rows.plan import RowsSpec

_SYMBOL = "launch"
_lock = threading.RLock()  # the DSL keeps global state while it traces

# The module of each kernel's host side, which has a `launch` and its `signature`.
_MODULES: dict[type, str] = {
    GemmSpec: "gemm.launch",
    PackSpec: "gemm.pack_scales",
    QuantizeSpec: "float8.quantize",
    RepackSpec: "repack.kernel",
    RescaleSpec: "classifier.rescale",
    RowTotalsSpec: "classifier.row_totals",
    RowsSpec: "rows.kernel",
    ScaleTokensSpec: "classifier.scale_tokens",
    SoftmaxSpec: "classifier.softmax",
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
        import cutlass
        import tvm_ffi
    except ImportError as error:
        raise RuntimeError(f"GPU kernels need the CuTe DSL ({error}). Run: {cure}") from error
    if not (4, 8) <= _release(cutlass) < (4, 10):
        raise RuntimeError(f"CuTe DSL {cutlass.__version__} is not supported. Run: {cure}")
    if not (0, 1, 11) <= _release(tvm_ffi) < (0, 2):
        raise RuntimeError(f"apache-tvm-ffi {tvm_ffi.__version__} is not supported. Run: {cure}")
    return cutlass


def toolchain() -> str:
    """What decides the compiler's output, apart from the source."""
    cutlass = dsl()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    ffi = sys.modules["tvm_ffi"].__version__
    return f"{cutlass.__version__} {cutlass.CUDA_VERSION} {ffi} {_options()} {settings}"


def build(kernel: Kernel, keep_cubin_in: Path | None = None) -> Any:
    """Compiles, with or without a GPU."""
    cute = dsl().cute
    module = importlib.import_module(f"hopper_gemm.kernels.{_MODULES[type(kernel)]}")
    arguments = (*module.signature(kernel), cute.runtime.make_fake_stream())
    options = _options() + (f" --keep-cubin --dump-dir {keep_cubin_in}" if keep_cubin_in else "")
    with _lock:
        # The compiler parses sys.argv, and would answer the program's own `-h` or `-d`.
        argv, sys.argv = sys.argv, sys.argv[:1]
        try:
            return cute.compile(module.launch, *arguments, options=options)
        finally:
            sys.argv = argv


def export(compiled: Any, path: Path) -> None:
    with _lock:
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


def _release(library: Any) -> tuple[int, ...]:
    return Version(library.__version__).release
