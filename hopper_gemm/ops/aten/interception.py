"""Our kernels in the place of PyTorch's in its dispatcher, for as long as anything needs them.

`accelerate` and `record` share one registration for each dispatch key. Two, one above the other,
could only be removed in the reverse of their order.
"""

import functools
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Request
from hopper_gemm.gemm.settings import limits
from hopper_gemm.ops.aten import grouped, rule
from hopper_gemm.ops.aten.overloads import OVERLOADS, Overload
from hopper_gemm.ops.aten.products import Product
from hopper_gemm.ops.aten.rule import SMALL
from hopper_gemm.plan.gemm.plan import UnsupportedError
from hopper_gemm.runtime import compiler, gpu
from hopper_gemm.torch_private import (
    GROUPED_MM,
    DispatchKey,
    DispatchKeySet,
    destroy_library,
    hide_from_dynamo,
)

Tensor = torch.Tensor

TAKEN = "taken"
# Since the process began: how many calls were TAKEN, and how many went back for each reason.
outcomes: defaultdict[str, int] = defaultdict(int)

_recordings: list[Counter[Product]] = []
_lock = threading.RLock()


class _Thread(threading.local):
    # A product may be computed by others, as our CPU reference is by `@`. Only the outer counts.
    is_in_product = False


_thread = _Thread()


class Backend:
    """The product operators under one dispatch key."""

    def __init__(self, key: str) -> None:
        self.is_accelerated = False
        self._key = key
        self._library: torch.library.Library | None = None
        self._small_bound = 0  # `rule.small_bound()`, or 0 while every call must be looked at

    def set_accelerated(self, is_accelerated: bool) -> None:
        with _lock:
            self.is_accelerated = is_accelerated
            self.update()

    def update(self) -> None:
        """Registers our kernels or removes them, to suit what is now wanted."""
        self._small_bound = rule.small_bound() if self.is_accelerated and not _recordings else 0
        is_needed = self.is_accelerated or bool(_recordings)
        if is_needed and self._library is None:
            self._library = self._register()
        elif not is_needed and self._library is not None:
            destroy_library(self._library)
            self._library = None

    def _register(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        makers: dict[str, Callable[..., Any]] = {GROUPED_MM: self._grouped_kernel}
        makers |= {each.name: functools.partial(self._kernel, each) for each in OVERLOADS}
        for name, make in makers.items():
            try:
                original = torch.library.get_kernel(f"aten::{name}", self._key)
            except RuntimeError:  # this backend, or this build of PyTorch, lacks the overload
                continue
            kernel = make(original.call_boxed)
            hide_from_dynamo(kernel)  # or a product in a frame that it skips would lead it here
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(name, kernel, self._key, allow_override=True)
        return library

    def _kernel(self, overload: Overload, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A loop of small products pays for all that precedes `original`, so that is kept short."""
        keys = DispatchKeySet(getattr(DispatchKey, self._key))  # cheaper than being handed them
        decline, first = functools.partial(original, keys), overload.first

        def of_two_operands(a: Tensor, b: Tensor) -> Tensor:
            if a.numel() * b.numel() < self._small_bound and not limits().batch_invariant:
                outcomes[SMALL] += 1
                return original(keys, a, b)
            return self._call(overload, decline, (a, b), {})

        def of_any_arguments(*arguments: Any, **keywords: Any) -> Tensor:
            size = arguments[first].numel() * arguments[first + 1].numel()
            if size < self._small_bound and not limits().batch_invariant:
                outcomes[SMALL] += 1
                return decline(*arguments, **keywords)
            return self._call(overload, decline, arguments, keywords)

        return of_two_operands if overload.name in ("mm", "bmm") else of_any_arguments

    def _grouped_kernel(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A `Product` has no groups, so none is noted, but for PyTorch's own calls of `mm`."""
        keys = DispatchKeySet(getattr(DispatchKey, self._key))

        def of_groups(*arguments: Any) -> Tensor:
            if self.is_accelerated and not _thread.is_in_product:
                _thread.is_in_product = True
                try:
                    result = _offer(grouped.request_of(*arguments))
                finally:
                    _thread.is_in_product = False
                if result is not None:
                    return grouped.with_pytorchs_strides(result)
            return original(keys, *arguments)

        return of_groups

    def _call(
        self,
        overload: Overload,
        decline: Callable[..., Tensor],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Tensor:
        if _thread.is_in_product:
            return decline(*arguments, **keywords)
        _thread.is_in_product = True
        try:
            result = _offer(overload.request(arguments, keywords)) if self.is_accelerated else None
            if result is None:
                result = decline(*arguments, **keywords)
        finally:
            _thread.is_in_product = False
        if _recordings:
            _note(Product.of(*overload.operands(arguments)))
        return result


BACKENDS = {key: Backend(key) for key in ("CPU", "CUDA")}


def start_recording(counts: Counter[Product]) -> None:
    """Has every product counted in `counts`, from now on."""
    with _lock:
        _set_recordings([*_recordings, counts])


def stop_recording(counts: Counter[Product]) -> None:
    with _lock:
        _set_recordings([other for other in _recordings if other is not counts])


def _set_recordings(recordings: list[Counter[Product]]) -> None:
    _recordings[:] = recordings
    engine.observer = _observe if recordings else None
    for backend in BACKENDS.values():
        backend.update()


def _offer(request: Request | str) -> Tensor | None:
    """Runs a request if we can, and counts the outcome."""
    if isinstance(request, str):
        reason = request
    elif not (reason := _device_obstacle(request.a.data.device)):
        try:
            [result] = engine.run(request)
        except UnsupportedError:
            reason = "no kernel of ours fits"
        else:
            outcomes[TAKEN] += 1
            return result if request.out is not None else result.contiguous()
    outcomes[reason] += 1
    return None


@functools.cache
def _device_obstacle(device: torch.device) -> str:
    """Why our kernels cannot run on a device, or nothing."""
    try:
        if device.type == "cuda":
            gpu.check_supported(device.index)
            compiler.dsl()
    except RuntimeError as error:
        return str(error)
    return ""


def _observe(run: Callable[[Request], list[Tensor]], request: Request) -> list[Tensor]:
    """Runs one of our own ops' requests, and notes its product unless that has groups."""
    if _thread.is_in_product or request.a.data.is_meta:
        return run(request)
    _thread.is_in_product = True
    try:
        results = run(request)
    finally:
        _thread.is_in_product = False
    if request.offs is None:
        _note(Product.of_request(request))
    return results


def _note(product: Product) -> None:
    if product.flops:
        with _lock:
            for counts in _recordings:
                counts[product] += 1
