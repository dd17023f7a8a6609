"""`accelerate`: PyTorch's own products, on our kernels."""

from collections import Counter
from collections.abc import Mapping

from hopper_gemm.ops.aten import interception
from hopper_gemm.ops.aten.interception import TAKEN


class accelerate:  # noqa: N801
    """Sends PyTorch's `mm`, `addmm`, `bmm`, `baddbmm`, `_scaled_mm` and `_grouped_mm` to ours.

    That covers `@`, `einsum`, `nn.Linear`, their gradients and the calls that compiled code makes.
    It holds for the whole process, at once and in every thread. In a `with`, the earlier state
    returns at its end. What we cannot run, or would run no faster, goes back to PyTorch.

    The object counts the calls on GPUs since it was made, up to the end of its `with`. Print it,
    or read `taken` and `declined`.

    Args:
        enabled: False gives the products back to PyTorch.
    """

    _dispatch_key = "CUDA"  # with "CPU", the engine's reference stands in for the kernels

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise ValueError(f"enabled={enabled!r} is not possible. Use a bool.")
        self._backend = interception.BACKENDS[self._dispatch_key]
        self._was_enabled = self._backend.is_accelerated
        self._at_start = _outcomes()
        self._at_end: Counter[str] | None = None
        self._backend.set_accelerated(enabled)

    def __enter__(self) -> "accelerate":
        return self

    def __exit__(self, *exception: object) -> None:
        self._backend.set_accelerated(self._was_enabled)
        self._at_end = _outcomes()

    @property
    def taken(self) -> int:
        """How many products ran on our kernels."""
        return self._counts()[TAKEN]

    @property
    def declined(self) -> dict[str, int]:
        """How many went back to PyTorch, for each reason."""
        return {reason: count for reason, count in self._counts().most_common() if reason != TAKEN}

    def __str__(self) -> str:
        return summary(self.taken, self.declined)

    def _counts(self) -> Counter[str]:
        return (_outcomes() if self._at_end is None else self._at_end) - self._at_start


def summary(taken: int, declined: Mapping[str, int]) -> str:
    """The counts as text, with a line for each reason."""
    total = taken + sum(declined.values())
    lines = [
        f"  {count:,} left to PyTorch: {why}" for why, count in Counter(declined).most_common()
    ]
    return "\n".join([f"{taken:,} of {total:,} GPU products ran on our kernels", *lines])


def _outcomes() -> Counter[str]:
    return Counter(interception.outcomes.copy())  # the copy is atomic
