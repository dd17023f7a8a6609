"""Whether a request's `out` shares memory with what the kernel reads."""

from collections.abc import Sequence

from torch import Tensor

from hopper_gemm.gemm.request import Request
from hopper_gemm.runtime.call import extent


class Overlaps:
    """Tells from a call's addresses whether writing `out` could spoil what is still to be read."""

    def __init__(self, request: Request) -> None:
        assert request.out is not None
        tensors = [x for x in request.tensors() if x is not None]
        first_input = len(tensors) - len(request.inputs)
        out, self._out = request.out, first_input - 1
        # For each other tensor, the values of `out`'s address less its own at which the two meet.
        self._hazards: list[tuple[int, range, bool]] = []
        for index, x in enumerate(tensors):
            if index != self._out:
                # An epilogue's input may be `out` itself: a warp reads an element, then writes it.
                may_coincide = index >= first_input and _layout(x) == _layout(out)
                self._hazards.append((index, range(1 - _reach(out), _reach(x)), may_coincide))

    def any(self, addresses: Sequence[int]) -> bool:
        out = addresses[self._out]
        for index, distances, may_coincide in self._hazards:
            distance = out - addresses[index]
            if distance in distances and not (may_coincide and distance == 0):
                return True
        return False


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _reach(tensor: Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    return extent(tensor.shape, tensor.stride()) * tensor.element_size()
