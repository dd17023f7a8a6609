"""`warm_up`: has the kernels that a converted model can need compiled before it asks for them."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from hopper_gemm.gemm.settings import Settings
from hopper_gemm.nn import meta_copies
from hopper_gemm.nn.attention.rehearsal import USUAL_TOKENS
from hopper_gemm.nn.packed.holder import Holder
from hopper_gemm.plan.card import Card
from hopper_gemm.runtime import background, cache, compiler, gpu, streams
from hopper_gemm.runtime.background import Batch
from hopper_gemm.runtime.compiler import Kernel
from hopper_gemm.runtime.rehearsal import rehearsing

_GENERATING_TOKENS = (1, 16, 32, 64, 128, 512)  # in a step of decoding, and in a prompt
_TRAINING_TOKENS = range(256, 16385)  # in a step on batches of any length
_OCTAVES = 16  # lengths go from 1 to 2 to this power
_POLL_SECONDS = 0.05
_URGENT_SECONDS = 20  # the longest wait for the first kernels, of which one may fail to compile

_logger = logging.getLogger("hopper_gemm")
_warmed: set[Hashable] = set()  # a second model like the first, such as a reference, adds nothing
os.register_at_fork(after_in_child=_warmed.clear)


class _Density(NamedTuple):
    """How many lengths are rehearsed in each octave."""

    likely: int  # for the likeliest way in which a module may be run
    others: int


_THOROUGH = _Density(16, 8)
_QUICK = _Density(8, 1)  # beside a running program, since rehearsals hold the GIL


class _Guess(NamedTuple):
    """A way in which a module may be run."""

    module: nn.Module  # a meta copy
    autocasts: bool = False  # to bf16


class _Scene(NamedTuple):
    """One rehearsal."""

    guess: _Guess
    tokens: int
    trains: bool
    is_urgent: bool = False


def kernels_of(model: nn.Module, card: Card) -> Iterator[Kernel]:
    """Each kernel that a converted model can need on this card, once, the likeliest first."""
    seen = set()
    for scene in _scenes(meta_copies.of_launchers(model).values(), _THOROUGH):
        for kernel in _rehearse(scene, card):
            if kernel not in seen:
                seen.add(kernel)
                yield kernel


def warm_up(model: nn.Module) -> threading.Thread | None:
    """Starts compiling a model's kernels in the background, and returns the thread, if any.

    It raises nothing: a kernel that it misses is compiled by the first call that needs it.
    """
    try:
        if os.environ.get("HOPPER_GEMM_WARM_UP") == "0" or not cache.is_writable():
            return None
        if not torch.cuda.device_count():  # which, unlike `is_available`, does not start CUDA
            return None
        tensors = *model.parameters(), *model.buffers()
        device = next((x.get_device() for x in tensors if x.is_cuda), None)
        card = None if device is None else streams.current_card(device)
        copies = meta_copies.of_launchers(model)
        modules = {key: module for key, module in copies.items() if key not in _warmed}
        _warmed.update(modules)
        return background.start(_batches(modules, card)) if modules else None
    except Exception:
        _logger.debug("hopper-gemm: no kernels are compiled ahead", exc_info=True)
        return None


def _batches(modules: dict[Hashable, nn.Module], card: Card | None) -> Iterator[Batch]:
    """Runs in the background thread. `card` is None for a model that is not on a GPU yet."""
    # Any backward pass starts CUDA, and the program may still mean to fork, or to choose its GPUs.
    while card is None and not torch.cuda.is_initialized():
        time.sleep(_POLL_SECONDS)
        yield Batch()
    card = card or _likely_card()
    if card is None:
        return
    scenes = dict.fromkeys(_scenes(modules.values(), _QUICK))
    with cache.head_start:
        urgent = [kernel for x in scenes if x.is_urgent for kernel in _attempt(x, card)]
        yield Batch(urgent, is_urgent=True)
    compiler.dsl()  # the first call needs it too, and the workers are busy by now

    # The other rehearsals take seconds, so only the first run on a cache makes them.
    subject = list(modules), card, Settings.current()
    if (known := cache.read_list(subject)) is not None:
        yield Batch(known)
        return
    yield from _until_compiled(urgent)  # they would take the GIL from the first step
    found: dict[Kernel, None] = {}
    for scene in scenes:
        if not scene.is_urgent:
            kernels = _attempt(scene, card)
            found.update(dict.fromkeys(kernels))
            yield Batch(kernels)
    cache.write_list(subject, list(found))


def _until_compiled(kernels: list[Kernel]) -> Iterator[Batch]:
    deadline = time.monotonic() + _URGENT_SECONDS
    for kernel in kernels:
        while not cache.has(kernel) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            yield Batch()


def _attempt(scene: _Scene, card: Card) -> list[Kernel]:
    """A module that cannot be rehearsed does not hold the others up."""
    try:
        return _rehearse(scene, card)
    except Exception:
        _logger.debug("hopper-gemm: a rehearsal failed", exc_info=True)
        return []


def _likely_card() -> Card | None:
    """The first Hopper card. Every rank asks, so it must not get a context."""
    device = next(filter(gpu.is_hopper, range(torch.cuda.device_count())), None)
    if device is None:
        return None
    gpu.check_supported(device)
    return gpu.guess_card(device)


def _scenes(modules: Iterable[nn.Module], density: _Density) -> Iterator[_Scene]:
    """The rehearsals, the likeliest first."""
    likely: list[_Guess] = []
    others: list[_Guess] = []
    for module in modules:
        dtypes = {x.dtype for x in module.parameters()} | {x._dtype for x in _holders(module)}
        if dtypes <= {torch.float32}:
            # Few train in fp32 itself. It will run under autocast, or be cast when it is moved.
            likely.append(_Guess(module, autocasts=True))
            others += _Guess(meta_copies.meta_copy(module, torch.bfloat16)), _Guess(module)
        else:
            likely.append(_Guess(module))
    # A packed model is likelier to generate than to train, and so is its dense head.
    generates = any(_holders(guess.module) for guess in likely)
    for tokens in _GENERATING_TOKENS if generates else ():
        yield from (_Scene(guess, tokens, False, is_urgent=True) for guess in likely)
    for tokens in USUAL_TOKENS:
        yield from (_Scene(guess, tokens, True, is_urgent=not generates) for guess in likely)
    yield from (_Scene(guess, USUAL_TOKENS[0], True) for guess in others)
    for tokens in _lengths(_THOROUGH.likely):
        yield from (_Scene(guess, tokens, True) for guess in likely if tokens in _TRAINING_TOKENS)
    for guesses, per_octave in ((likely, density.likely), (others, density.others)):
        for tokens in _lengths(per_octave):
            yield from (_Scene(x, tokens, trains) for trains in (True, False) for x in guesses)


def _holders(module: nn.Module) -> list[Holder]:
    return [part for part in module.modules() if isinstance(part, Holder)]


def _lengths(per_octave: int) -> list[int]:
    """The powers of two, then the lengths halfway between them, and so on."""
    counts = [1 << power for power in range(per_octave.bit_length())]
    exponents = (step / count for count in counts for step in range(_OCTAVES * count, -1, -1))
    return list(dict.fromkeys(round(2**exponent) for exponent in exponents))


def _rehearse(scene: _Scene, card: Card) -> list[Kernel]:
    (module, autocasts), tokens, trains, _ = scene
    for part in module.modules():
        vars(part)["training"] = trains
    with rehearsing(card) as kernels, torch.inference_mode(False), torch.set_grad_enabled(trains):
        with _autocast(autocasts):
            result = meta_copies.run(module, tokens)
        if trains and result.requires_grad:
            result.backward(result.new_empty(result.shape))
    return kernels


@contextlib.contextmanager
def _autocast(enabled: bool) -> Iterator[None]:
    """For this thread alone: `torch.autocast` would clear a cache that other threads may share."""
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    caches = torch.is_autocast_cache_enabled()
    _set_autocast(enabled, torch.bfloat16, False)
    try:
        yield
    finally:
        _set_autocast(*before, caches)


def _set_autocast(enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
    torch.set_autocast_cache_enabled(caches)
