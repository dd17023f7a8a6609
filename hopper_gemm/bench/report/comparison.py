"""Two result files, old against new."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from hopper_gemm.bench.report.labels import card_title, case_title
from hopper_gemm.bench.results import Case, Measurement, Results
from hopper_gemm.bench.table import number, print_table
from hopper_gemm.bench.text import print_line

LABELS = ("case", "contender")
FIGURES = ("old ratio", "new ratio", "change", "old TFLOP/s", "new TFLOP/s", "change")
LEGEND = (
    "ratio: speed over the baseline's in the same run. Trust its change before that of TFLOP/s, "
    "which also moves with the card and its heat."
)


class Comparison(NamedTuple):
    rows: list[list[str]]  # under LABELS and FIGURES
    notes: list[str]
    only_old: list[str]
    only_new: list[str]


class _Entry(NamedTuple):
    case: Case
    result: Measurement

    @property
    def baseline(self) -> str:
        return self.case.measurements[0].contender


def compare(old: Results, new: Results) -> Comparison:
    before, after = _entries(old), _entries(new)
    rows, notes = [], []
    if card_title(old) != card_title(new):
        notes.append(f"The cards differ: {card_title(old)}, and then {card_title(new)}.")
    for key in filter(before.__contains__, after):
        was, now = before[key], after[key]
        title, is_alike = case_title(now.case), was.baseline == now.baseline
        ratios = _old_new_change(was.result, now.result, "ratio", ".3f", is_alike)
        speeds = _old_new_change(was.result, now.result, "tflops", ".1f", True)
        rows.append([title, now.result.contender, *ratios, *speeds])
        if not is_alike:
            notes.append(f"{title}: the baseline was {was.baseline}, and is now {now.baseline}.")
    for age, results in (("old", old), ("new", new)):
        skipped = [case for case in results.cases if case.skipped]
        notes += [f"{case_title(x)}: skipped in the {age} file, since {x.skipped}" for x in skipped]
    if not rows:
        notes.append("No case and contender is in both files.")
    return Comparison(rows, list(dict.fromkeys(notes)), _only(before, after), _only(after, before))


def print_comparison(comparison: Comparison) -> None:
    if comparison.rows:
        print_table(LABELS, FIGURES, comparison.rows)
        print(f"\n{LEGEND}")
    lines = [
        *comparison.notes,
        *(f"Only in the old file: {entry}" for entry in comparison.only_old),
        *(f"Only in the new file: {entry}" for entry in comparison.only_new),
    ]
    for line in lines:
        print_line(line)


def _entries(results: Results) -> dict[Hashable, _Entry]:
    """By what was run, whatever it was called. Repeats pair off in their order."""
    entries: dict[Hashable, _Entry] = {}
    seen: Counter[Hashable] = Counter()
    for case in results.cases:
        shape = dataclasses.replace(case.shape, name="", suite="")
        for result in case.measurements:
            key = (case.op, case.model, shape, case.dtype, case.mode, result.contender)
            entries[key, seen[key]] = _Entry(case, result)
            seen[key] += 1
    return entries


def _old_new_change(
    old: Measurement, new: Measurement, figure: str, style: str, is_comparable: bool
) -> list[str]:
    was, now = (getattr(result, figure) or None for result in (old, new))
    change = now / was - 1 if was and now and is_comparable else None
    return [
        "failed" if old.error else number(was, style),
        "failed" if new.error else number(now, style),
        number(change, "+z.1%"),
    ]


def _only(these: dict[Hashable, _Entry], those: dict[Hashable, _Entry]) -> list[str]:
    contenders: dict[str, list[str]] = {}
    for key, (case, result) in these.items():
        if key not in those:
            contenders.setdefault(case_title(case), []).append(result.contender)
    return [f"{title}: {'; '.join(names)}" for title, names in contenders.items()]
