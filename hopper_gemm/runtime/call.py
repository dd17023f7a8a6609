"""A prepared call: the tensors that it allocates and the kernels that it launches.

All that can be done once is done by a `CallBuilder`, on stand-ins: meta tensors, laid out as the
real ones will be. A launch names its tensors by any views of those. What is left for each call is
to allocate, and to add each view's offset to the address of its tensor.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from hopper_gemm import torch_private
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import round_up
from hopper_gemm.runtime import cache, compiler, rehearsal, streams
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor

_SCRATCH_ALIGNMENT = 512  # that of PyTorch's own allocations


class HasScalars(Protocol):
    """A request, of which a call reads the numbers that it hands to a kernel."""

    @property
    def scalars(self) -> Sequence[float]: ...


class _Allocation(NamedTuple):
    """The arguments of `empty_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Place(NamedTuple):
    """Where a stand-in lies: so many bytes into a buffer."""

    buffer: str | tuple[str, int]
    offset: int = 0


class _Launch(NamedTuple):
    kernel: compiler.Kernel
    fixed: Sequence[Any]  # the arguments that never change
    places: list[_Place]

    def bound(self) -> Callable[..., None]:
        return functools.partial(cache.launcher(self.kernel), *map(compiler.freeze, self.fixed))


class RehearsedCall(NamedTuple):
    """A call that was made in a rehearsal."""

    builder: "CallBuilder"
    scalars: Sequence[float]
    results: list[Tensor]


_NULL, _STREAM = _Place("null"), _Place("stream")


class CallBuilder:
    """Collects a call's tensors and launches."""

    def __init__(self, scalars: int = 0) -> None:
        self._scalars, self._given = scalars, 0
        self._results: list[_Allocation] = []
        self._scratch_bytes = {"scratch": 0, "zeros": 0}
        self._launches: list[_Launch] = []
        self._rehearsed: list[Tensor] = []  # in a rehearsal, the given tensors themselves
        self._places: dict[torch.UntypedStorage, _Place] = {}

    def given(self, tensor: Tensor) -> Tensor:
        """A stand-in for the caller's next tensor. Each call brings their addresses, in order."""
        if self._rehearsed or rehearsal.covers(tensor):
            self._rehearsed.append(tensor)
        first = address_of(tensor) % TMA_ALIGNMENT // tensor.element_size()  # keeps its alignment
        place = _Place(("given", self._given), -first * tensor.element_size())
        self._given += 1
        layout = _Allocation(tensor.shape, tensor.stride(), tensor.dtype)
        return self._stand_in(layout, place, first)

    def result(self, like: Tensor) -> Tensor:
        """A stand-in for a tensor that each call allocates and returns, laid out like `like`."""
        self._results.append(_Allocation(tuple(like.shape), like.stride(), like.dtype))
        return self._stand_in(self._results[-1], _Place(("result", len(self._results) - 1)))

    def scratch(self, like: Tensor | int, zeroed: bool = False) -> Tensor:
        """A stand-in for memory that lasts for one call: a tensor like `like`, or so many bytes."""
        if isinstance(like, int):
            like = torch.empty(like, dtype=torch.uint8, device="meta")
        buffer = "zeros" if zeroed else "scratch"
        place = _Place(buffer, self._scratch_bytes[buffer])
        self._scratch_bytes[buffer] += round_up(like.nbytes, _SCRATCH_ALIGNMENT)
        return self._stand_in(_Allocation(like.shape, like.stride(), like.dtype), place)

    def counters(self) -> Tensor:
        """A stand-in for the stream's counters, for Stream-K."""
        return self._stand_in(_Allocation((1,), (1,), torch.int32), _Place("counters"))

    def launch(
        self,
        kernel: compiler.Kernel,
        fixed: Sequence[Any],
        tensors: Iterable[Tensor | None],
        takes_scalars: bool = False,
    ) -> None:
        """Adds a launch. Its arguments are `fixed`, the addresses, any scalars, and the stream."""
        places = [_NULL if x is None else self._place_of(x) for x in tensors]
        if takes_scalars:
            places += [_Place(("scalar", index)) for index in range(self._scalars)]
        self._launches.append(_Launch(kernel, fixed, [*places, _STREAM]))

    def adopt(self, tensor: Tensor, stand_in: Tensor) -> None:
        """Takes the storage of a meta tensor for that of a stand-in."""
        self._places[tensor.untyped_storage()] = self._places[stand_in.untyped_storage()]

    def include(self, call: RehearsedCall) -> bool:
        """Adds a call's launches, if its tensors view our stand-ins. Its scalars go last."""
        other = call.builder
        if not all(x.untyped_storage() in self._places for x in other._rehearsed):
            return False
        starts: dict[Any, _Place] = {}
        for name, tensors in {"given": other._rehearsed, "result": call.results}.items():
            starts |= {(name, index): self._place_of(x) for index, x in enumerate(tensors)}
        for index in range(other._scalars):
            starts["scalar", index] = _Place(("scalar", self._scalars + index))
        self._scalars += other._scalars
        for name, size in other._scratch_bytes.items():
            starts[name] = _Place(name, self._scratch_bytes[name])
            self._scratch_bytes[name] += size

        def moved(place: _Place) -> _Place:
            start = starts.get(place.buffer, _Place(place.buffer))
            return _Place(start.buffer, start.offset + place.offset)

        self._launches += [x._replace(places=list(map(moved, x.places))) for x in other._launches]
        return True

    def build(self) -> "Call":
        """The call. When it runs, it lists each buffer's address and then those of the views that
        start within one, and each launch picks its arguments from that list by their indices.
        """
        if self._rehearsed:
            return _Rehearsing(self)
        used = dict.fromkeys(place for launch in self._launches for place in launch.places)
        has_counters = _Place("counters") in used
        # In the order in which `Call` lists their values.
        buffers: list[str | tuple[str, int]] = [("given", index) for index in range(self._given)]
        buffers += [("scalar", index) for index in range(self._scalars)]
        buffers += ["null", "stream"]
        buffers += [("result", index) for index in range(len(self._results))]
        buffers += [name for name, size in self._scratch_bytes.items() if size]
        buffers += ["counters"] if has_counters else []
        inner = [place for place in used if place.offset]
        table = [*map(_Place, buffers), *inner]
        launches = [
            (launch.bound(), operator.itemgetter(*map(table.index, launch.places)))
            for launch in self._launches
        ]
        offsets = [(buffers.index(place.buffer), place.offset) for place in inner]
        scratch, zeros = self._scratch_bytes["scratch"], self._scratch_bytes["zeros"]
        return Call(self._results, scratch, zeros, has_counters, offsets, launches)

    def _stand_in(self, layout: _Allocation, place: _Place, first: int = 0) -> Tensor:
        """`place` is that of its storage, of which its first element is number `first`."""
        shape, strides, dtype = layout
        storage = torch.empty(first + extent(shape, strides), dtype=dtype, device="meta")
        self._places[storage.untyped_storage()] = place
        return storage.as_strided(shape, strides, first)

    def _place_of(self, view: Tensor) -> _Place:
        buffer, offset = self._places[view.untyped_storage()]
        return _Place(buffer, offset + address_of(view))


class Call:
    """What a `CallBuilder` builds. It holds no tensor, and any thread may run it."""

    def __init__(
        self,
        results: list[_Allocation],
        scratch_bytes: int,
        zeroed_bytes: int,
        has_counters: bool,
        offsets: list[tuple[int, int]],
        launches: Sequence[tuple[Callable[..., None], Callable[..., Any]]],
    ) -> None:
        self._results, self._offsets, self._launches = results, offsets, launches
        self._scratch_bytes, self._zeroed_bytes = scratch_bytes, zeroed_bytes
        self._has_counters = has_counters

    def run(self, stream: Stream, addresses: list[int], request: HasScalars) -> list[Tensor]:
        """Launches on the given tensors' addresses, and returns the tensors that it allocated."""
        values: list[Any] = [*addresses, *request.scalars, 0, stream.handle]
        results = []
        for shape, strides, dtype in self._results:
            results.append(result := torch_private.empty_strided_cuda(shape, strides, dtype))
            values.append(result.data_ptr())
        with stream.turn:
            # Freed on return. PyTorch hands the memory on only to later work on the same stream.
            if self._scratch_bytes:
                scratch = torch_private.empty_strided_cuda(
                    (self._scratch_bytes,), (1,), torch.uint8
                )
                values.append(scratch.data_ptr())
            if self._zeroed_bytes:
                zeros = torch_private.empty_strided_cuda(
                    (self._zeroed_bytes,), (1,), torch.uint8
                ).zero_()
                values.append(zeros.data_ptr())
            if self._has_counters:
                values.append(stream.counters())
            for buffer, offset in self._offsets:
                values.append(values[buffer] + offset)
            for launch, pick in self._launches:
                launch(*pick(values))
        return results


class _Rehearsing(Call):
    """A call that only lists its kernels, and returns meta tensors."""

    def __init__(self, builder: CallBuilder) -> None:
        self._builder = builder

    def run(self, stream: Stream, addresses: list[int], request: HasScalars) -> list[Tensor]:
        builder, current = self._builder, rehearsal.current()
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            for shape, strides, dtype in builder._results
        ]
        current.kernels += [launch.kernel for launch in builder._launches]
        if current.calls is not None:
            current.calls.append(RehearsedCall(builder, request.scalars, results))
        return results


def launch_on(device: int, kernel: compiler.Kernel, *arguments: Any) -> None:
    """Launches a kernel that needs no plan and allocates nothing."""
    if device < 0:  # that of a meta tensor
        rehearsal.current().kernels.append(kernel)
        return

    def launch(stream: Stream, arguments: tuple[Any, ...]) -> None:
        function = cache.launcher(kernel)
        with stream.turn:
            function(arguments, stream.handle)

    streams.run_on(device, launch, arguments)


def addresses(*tensors: Tensor | None) -> list[int]:
    """Each one's address, or 0 for None."""
    return [0 if x is None else x.data_ptr() for x in tensors]


def address_of(tensor: Tensor) -> int:
    """Its first element's address. A meta tensor's storage counts as lying at 0."""
    if tensor.is_meta:
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
