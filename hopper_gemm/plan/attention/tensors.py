"""The tensors of attention's two main kernels, by name. Host and kernels share the order."""

from typing import Any, NamedTuple


class ForwardTensors(NamedTuple):
    """Stand-ins while a call is prepared; in a kernel, each is an address and a layout."""

    query: Any
    key: Any
    value: Any
    sinks: Any
    mask: Any
    sequences: Any  # the bounds of a batch's keys, or the table of packed sequences
    counter: Any  # of tickets
    out: Any  # with splits, each has a batch of its own
    lse: Any


class BackwardTensors(NamedTuple):
    query: Any
    key: Any
    value: Any
    grad: Any  # of the result
    mask: Any
    sequences: Any
    counter: Any
    marks: Any  # these three are those of `QueryTiles`
    statistics: Any
    sums: Any
    key_grad: Any
    value_grad: Any
