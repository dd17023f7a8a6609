"""The words for what a result file holds."""

from hopper_gemm.bench.results import Case, Results
from hopper_gemm.bench.text import printable


def shortened(text: str, width: int) -> str:
    line = printable(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def shape_title(case: Case) -> str:
    name = case.shape.name
    return f"{case.subject} ({name})" if name not in case.subject else case.subject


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
