"""Benchmark results, and their file format."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hopper_gemm.bench.shapes import Shape

FORMAT = "hopper-gemm results"
VERSION = 1


@dataclass(frozen=True)
class Measurement:
    """One contender on one workload. With an `error` it has no figures."""

    contender: str
    error: str | None = None
    seconds: float | None = None  # of one call: the median of `round_seconds`
    tflops: float | None = None
    ratio: float | None = None  # speed over the first contender's: the median over the rounds
    ratio_spread: float | None = None  # its standard deviation
    watts: float | None = None
    tflop_per_joule: float | None = None
    clock_mhz: float | None = None
    power_limited: bool | None = None
    round_seconds: list[float] = field(default_factory=list)
    # Each of these has an entry for each round, or none at all.
    round_ends: list[float] = field(default_factory=list)  # in seconds since the run began
    round_watts: list[float | None] = field(default_factory=list)
    round_clock_mhz: list[float | None] = field(default_factory=list)
    round_throttles: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtype: str
    mode: str
    measurements: list[Measurement]
    configs: dict[str, str] = field(default_factory=dict)  # of our contenders
    skipped: str | None = None
    op: str = "matmul"


@dataclass(frozen=True)
class Results:
    machine: dict[str, Any]
    cases: list[Case] = field(default_factory=list)

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        path.write_text(json.dumps(document, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        document = json.loads(path.read_text())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"{path} is not a file of hopper-gemm results.")
        if document["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {document['version']}. Upgrade hopper-gemm."
            )
        cases = [
            Case(
                **case
                | {
                    "shape": Shape(**case["shape"]),
                    "measurements": [Measurement(**entry) for entry in case["measurements"]],
                }
            )
            for case in document["cases"]
        ]
        return Results(document["machine"], cases)
