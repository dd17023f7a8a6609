"""The words for what a result file holds."""

import re

from hopper_gemm.bench.results import Case, Results

_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # a peer's compiler puts these in its errors
# XML or UTF-8 cannot hold some of these, and the others steer a terminal or reverse their line.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """One line of visible characters. Escaping it is the job of whatever writes the markup."""
    line = re.sub(r"[\t\r\n]+", " ", _TERMINAL_COLOUR.sub("", text))
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", line)


def shortened(text: str, width: int) -> str:
    line = printable(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def shape_title(case: Case) -> str:
    name = case.shape.name
    return f"{case.shape} ({name})" if name not in str(case.shape) else str(case.shape)


def case_title(case: Case) -> str:
    op = "" if case.op == "matmul" else f"{case.op} "
    return f"{op}{shape_title(case)}, {case.dtype}, {case.mode}"


def power_limit(results: Results) -> float | None:
    watts = results.machine.get("power_limit_watts")
    return watts if isinstance(watts, int | float) and 0 < watts < 1e6 else None


def card_title(results: Results) -> str:
    card, watts = results.machine.get("card") or "an unnamed card", power_limit(results)
    return f"{card} at {watts:.0f} W" if watts else str(card)


def failures_and_skips(results: Results) -> list[str]:
    lines = []
    for case in results.cases:
        title = case_title(case)
        lines += [f"{title}: skipped, since {case.skipped}"] if case.skipped else []
        lines += [f"{title}: {x.contender} failed: {x.error}" for x in case.measurements if x.error]
    return lines
