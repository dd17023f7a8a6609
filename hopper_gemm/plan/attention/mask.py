"""Which keys each query may see, as intervals. The kernels trace this, and tests run it on `int`.

Numbers here are signed. An interval is its first index and its end, and may be empty.
"""

from typing import NamedTuple

from hopper_gemm.plan.integers import larger, select, smaller

MAX_LENGTH = 1 << 28
UNBOUNDED = 2 * MAX_LENGTH  # a side of a window that hides nothing

Interval = tuple[int, int]


class Sequence(NamedTuple):
    """One batch entry, or one of the sequences that are packed into a tensor's rows."""

    number: int
    query_begin: int  # its first row in that tensor
    queries: int
    key_begin: int
    keys: int
    first_key: int  # the keys outside these two are padding
    end_key: int
    diagonal: int  # the key that lies level with query 0


class Window(NamedTuple):
    """How far a query sees to either side of the key that is level with it. Causal has right=0."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    def keys_of(self, sequence: Sequence, first: int, last: int) -> Interval:
        """The keys that any of the queries from `first` to `last` sees."""
        begin = larger(first + sequence.diagonal - self.left, sequence.first_key)
        return begin, smaller(last + sequence.diagonal + self.right + 1, sequence.end_key)

    def queries_of(self, sequence: Sequence, first: int, last: int) -> Interval:
        """The queries that see any of the keys from `first` to `last`."""
        first, last = larger(first, sequence.first_key), smaller(last, sequence.end_key - 1)
        begin = larger(first - sequence.diagonal - self.right, 0)
        end = smaller(last - sequence.diagonal + self.left + 1, sequence.queries)
        return begin, select(first <= last, end, 0)
