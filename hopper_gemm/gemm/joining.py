"""`run`: all the launches of a function, prepared once as a single call.

The function is rehearsed on stand-ins. Its Python then runs no more: a later call like it only
allocates and launches. That suits code that does nothing but take views and call the engine.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from hopper_gemm.gemm import engine, memo
from hopper_gemm.gemm.settings import Settings
from hopper_gemm.plan.card import Card
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.call import Call, CallBuilder, RehearsedCall
from hopper_gemm.runtime.streams import Stream
from hopper_gemm.torch_private import version_of

Tensor = torch.Tensor
Outputs = Sequence[Tensor]


class Work(NamedTuple):
    """`function(tensors)`, which depends on nothing but their layouts and `key`."""

    function: Callable[[Sequence[Tensor]], Outputs]
    tensors: Sequence[Tensor]
    key: Hashable


class _Output(NamedTuple):
    """Where an output comes from."""

    source: int  # among the given tensors, and then those that the call allocates
    view: tuple[Sequence[int], Sequence[int], int] | None = None  # `as_strided`'s arguments


class _Joined(NamedTuple):
    call: Call
    scalars: Sequence[float]
    outputs: Sequence[_Output]


def run(work: Work) -> Outputs | None:
    """The function's outputs; or None, with nothing launched, if it must run itself."""
    first = work.tensors[0]
    if not first.is_cuda or engine.observer is not None:
        return None
    return streams.run_on(first.get_device(), _run_on_gpu, work)


def _run_on_gpu(stream: Stream, work: Work) -> Outputs | None:
    joined, addresses = memo.recall(_prepare, work, stream, work.key, work.tensors)
    if not joined:
        return None
    sources = [*work.tensors, *joined.call.run(stream, addresses, joined)]
    return [
        sources[source] if view is None else sources[source].as_strided(*view)
        for source, view in joined.outputs
    ]


@torch.inference_mode(False)  # so that the stand-ins count their changes
@torch.no_grad()
def _prepare(work: Work, card: Card, settings: Settings) -> _Joined | tuple[()]:
    """Gives an empty tuple where PyTorch computes a part, or the function raises."""
    if len({x.device for x in work.tensors}) > 1:
        return ()
    builder, calls = CallBuilder(), list[RehearsedCall]()
    given = [builder.given(x) for x in work.tensors]
    try:
        with rehearsal.rehearsing(card):
            rehearsal.current().calls, rehearsal.current().settings = calls, settings
            outputs = work.function(given)
    except (RuntimeError, TypeError, ValueError):  # it will raise again, about the real tensors
        return ()
    results = [x for call in calls for x in call.results]
    if any(map(version_of, [*given, *results])):  # something has written to one in place
        return ()
    found = {id(x): _Output(index) for index, x in enumerate(given)}
    allocated = len(found)
    for result in results:
        views = [x for x in outputs if _share_memory(x, result)]
        if not views:
            builder.adopt(result, builder.scratch(result.untyped_storage().nbytes()))
            continue
        is_whole = len(views) == 1 and views[0].is_contiguous() and views[0].nbytes == result.nbytes
        builder.adopt(result, builder.result(views[0] if is_whole else result))
        for x in views:
            view = None if is_whole else (x.shape, x.stride(), int(x.storage_offset()))
            found[id(x)] = _Output(allocated, view)
        allocated += 1
    if not all(map(builder.include, calls)) or not all(id(x) in found for x in outputs):
        return ()
    scalars = [scalar for call in calls for scalar in call.scalars]
    return _Joined(builder.build(), scalars, [found[id(x)] for x in outputs])


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
