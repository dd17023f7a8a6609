"""Results as text."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hopper_gemm.bench.results import Case, Measurement, ModelStep, Results
from hopper_gemm.bench.text import print_line, printable

_FIGURES = ("us", "TFLOP/s", "ratio", "W", "TFLOP/J", "MHz", "capped")
_TRAINING_FIGURES = (
    *("ms", "ratio", "tokens/s", "tokens/J", "peak GiB", "W"),
    *("loss error", "gradient error"),
)
_DECODING_FIGURES = ("ms", "ratio", "tokens/s", "tokens/J", "weights GiB", "W", "logits error")
MODEL_LEGEND = (
    "ms: forward and backward, or a decoded token. ratio: speed over the first contender's, "
    "± its deviation. Errors are against fp32."
)


def print_table(
    labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(
        *labels, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for title in figures:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # Text is never read as markup
    console = Console(width=1000)  # a narrow terminal must not cut a figure short
    with console.capture() as capture:  # on a closed pipe, rich would exit by itself
        console.print(table)
    print(capture.get(), end="")


def print_results(results: Results) -> None:
    machine = results.machine
    limit = machine["power_limit_watts"]
    watts = f"{limit:.0f} W" if limit else "unknown"
    print_line(f"{machine['card']}, power limit {watts}, driver {machine['driver'] or 'unknown'}")
    if products := [case for case in results.cases if case.model is None]:
        _print_products(products)
    for case in results.cases:
        if case.model is not None:
            _print_model(case, case.model)


def _print_products(cases: list[Case]) -> None:
    print()
    rows, notes = [], []
    ratios = defaultdict(list)
    for case in cases:
        op = "" if case.op == "matmul" else case.op
        title = " ".join(filter(None, [op, str(case.shape), case.dtype, case.mode]))
        if case.shape.name not in title:
            title += f" ({case.shape.name})"
        if case.skipped:
            notes.append(f"{title}: skipped, since {case.skipped}")
        for index, measurement in enumerate(case.measurements):
            rows.append(["" if index else title, measurement.contender, *_figures(measurement)])
            if measurement.error:
                notes.append(f"{title}: {measurement.contender} failed: {measurement.error}")
            elif index and measurement.ratio and case.shape.suite:
                ratios[case.shape.suite, measurement.contender].append(measurement.ratio)
    print_table(("shape", "contender"), _FIGURES, rows)
    print("\nratio: speed over the first contender's, ± its deviation. capped: at the power limit.")
    for (suite, contender), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print_line(
            f"{suite}, {contender}: mean {mean:.3f}, worst {min(values):.3f}, of {len(values)}"
        )
    for note in notes:
        print_line(note)


def _print_model(case: Case, step: ModelStep) -> None:
    print()
    print_line(f"{step}, {case.dtype}, {case.mode}")
    if case.skipped:
        print_line(f"skipped, since {case.skipped}")
        return
    print()
    rows = ([result.contender, *model_figures(step, result)] for result in case.measurements)
    print_table(("contender",), model_titles(step), rows)
    print(f"\n{MODEL_LEGEND}")
    for result in case.measurements:
        if result.error:
            print_line(f"{result.contender} failed: {result.error}")


def model_titles(step: ModelStep) -> Sequence[str]:
    return _DECODING_FIGURES if step.weights else _TRAINING_FIGURES


def model_figures(step: ModelStep, result: Measurement) -> list[str]:
    """The cells under `model_titles`."""
    if result.seconds is None:
        return ["failed"]
    size = result.weight_bytes if step.weights else result.peak_bytes
    errors = [result.logits_error] if step.weights else [result.loss_error, result.gradient_error]
    return [
        format(result.seconds * 1e3, ".2f" if step.weights else ".1f"),
        _ratio(result),
        number(step.tokens_per_second(result), ",.0f"),
        number(step.tokens_per_joule(result), ".1f"),
        number(size and size / 2**30, ".2f"),
        number(result.watts, ".0f"),
        *(number(error, ".1e") for error in errors),
    ]


def _ratio(result: Measurement) -> str:
    return f"{number(result.ratio, '.3f')} ±{number(result.ratio_spread, '.3f')}"


def _figures(result: Measurement) -> list[str]:
    if result.seconds is None:
        return ["failed"]
    return [
        f"{result.seconds * 1e6:.1f}",
        number(result.tflops, ".1f"),
        _ratio(result),
        number(result.watts, ".0f"),
        number(result.tflop_per_joule, ".3f"),
        number(result.clock_mhz, ".0f"),
        {True: "yes", False: "no", None: "-"}[result.power_limited],
    ]


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
