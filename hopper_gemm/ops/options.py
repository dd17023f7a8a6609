"""`options`: limits that every GEMM in the process obeys."""

from typing import Any

from hopper_gemm.gemm.settings import change_limits, limits
from hopper_gemm.plan.config import is_count

_UNCHANGED: Any = ...


class options:  # noqa: N801
    """Sets options for the whole process, at once. In a `with`, the old values return at its end.

    They are read whenever a GEMM runs, in any thread, so they hold in backward passes and compiled
    code too. They override a tuning file and an explicit `Config`.

    Args:
        max_sms: use at most this many SMs, leaving the others to NCCL. None lifts the limit.
        batch_invariant: never cut or reverse K, so that the bits of a row of the result do not
            depend on the rows beside it.
    """

    def __init__(
        self, *, max_sms: int | None = _UNCHANGED, batch_invariant: bool = _UNCHANGED
    ) -> None:
        if max_sms not in (_UNCHANGED, None) and not is_count(max_sms):
            raise ValueError(
                f"max_sms={max_sms!r} is not possible. Use a positive integer or None."
            )
        if batch_invariant is not _UNCHANGED and not isinstance(batch_invariant, bool):
            raise ValueError(f"batch_invariant={batch_invariant!r} is not possible. Use a bool.")
        given = {"max_sms": max_sms, "batch_invariant": batch_invariant}
        changes = {name: value for name, value in given.items() if value is not _UNCHANGED}
        self._previous = {name: getattr(limits(), name) for name in changes}
        change_limits(changes)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        change_limits(self._previous)
