"""Benchmark results, and their file format."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hopper_gemm.bench import records
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.runtime import files

FORMAT = "hopper-gemm results"
VERSION = 1
_MAX_FILE_BYTES = 1 << 28  # far above any run's, so that a checkpoint named by mistake is not read
# Keys that the first releases lack, each with the value at which it says nothing.
_LATER_KEYS = dict.fromkeys(("model", "peak_bytes", "loss_error", "gradient_error")) | {"groups": 0}
_LATER_KEYS |= dict.fromkeys(("group_size", "weight_bytes", "logits_error")) | {"weights": ""}
_MEASURE_AGAIN = "Copy it again, or measure again."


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
    # Of a model's step.
    peak_bytes: int | None = None  # as if it ran alone, with its weights
    loss_error: float | None = None  # relative to the fp32 model's
    gradient_error: float | None = None  # the same, in the norm of all gradients
    # Of decoding.
    weight_bytes: int | None = None
    logits_error: float | None = None  # relative to the same weights' in fp32


@dataclass(frozen=True)
class ModelStep:
    """Forward and backward of a causal model, or of a slice of one. With `weights`, it decodes."""

    name: str
    layers: int
    whole_layers: int
    vocabulary: int
    batch: int
    length: int
    checkpointing: bool = False
    lora_rank: int = 0
    float8: str = ""  # the recipe of our contenders
    weights: str = ""  # the format of the packed contender
    group_size: int | None = None

    @property
    def tokens(self) -> int:
        return self.batch if self.weights else self.batch * self.length

    def tokens_per_second(self, result: Measurement) -> float | None:
        return self.tokens / result.seconds if result.seconds else None

    def tokens_per_joule(self, result: Measurement) -> float | None:
        speed = self.tokens_per_second(result)
        return speed / result.watts if speed and result.watts else None

    def __str__(self) -> str:
        parts = [
            self.name,
            f"{self.layers} of {self.whole_layers} layers",
            f"vocabulary {self.vocabulary}",
            f"{self.batch} x {self.length} tokens",
            "checkpointed" if self.checkpointing else "",
            f"LoRA of rank {self.lora_rank}" if self.lora_rank else "",
            f"ours in FP8 ({self.float8})" if self.float8 else "",
            f"decoding the last, packed in {self.weights}" if self.weights else "",
            f"groups of {self.group_size}" if self.group_size else "",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtype: str
    mode: str
    measurements: list[Measurement]
    configs: dict[str, str] = field(default_factory=dict)  # of our contenders
    skipped: str | None = None
    op: str = "matmul"
    model: ModelStep | None = None  # then the shape is that of its head's product

    @property
    def subject(self) -> str:
        """What was run, in words."""
        return str(self.model or self.shape)


@dataclass(frozen=True)
class Results:
    machine: dict[str, Any]
    cases: list[Case] = field(default_factory=list)

    def save(self, path: Path) -> None:
        fields = dataclasses.asdict(self, dict_factory=_without_unused_keys)
        document = {"format": FORMAT, "version": VERSION, **fields}
        files.write(path, f"{json.dumps(document, indent=1)}\n".encode())

    @contextlib.contextmanager
    def saving(self, path: Path) -> Iterator[Callable[[], None]]:
        """Gives a function that saves the cases so far. A pipe gets them once, at the end."""
        is_stream = files.is_stream(path)
        try:
            yield lambda: None if is_stream else self.save(path)
        finally:
            if is_stream and self.cases:
                self.save(path)

    @staticmethod
    def load(path: Path) -> "Results":
        """Raises a ValueError that names the file and the cure, unless all of it is sound."""
        document = _read_document(path)
        version = document.pop("version", None)
        if type(version) is not int or version < 1:
            raise ValueError(f"{path} is damaged: it has no format version. {_MEASURE_AGAIN}")
        if version > VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade hopper-gemm.")
        try:
            results: Results = records.build(Results, document)
            for case in results.cases:
                for measurement in case.measurements:
                    _check_figures(measurement)
        except records.UnknownKeyError as error:
            raise ValueError(f"{path} is newer or damaged: {error}. Upgrade hopper-gemm.") from None
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}. {_MEASURE_AGAIN}") from None
        return results


def _without_unused_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """So that a release that knows no models or groups can read a file that has none."""
    return {key: x for key, x in items if key not in _LATER_KEYS or x != _LATER_KEYS[key]}


def _read_document(path: Path) -> dict[str, Any]:
    cure = "Name a file that `hopper-gemm bench` or `soak` wrote."
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. {cure}") from None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        if FORMAT.encode() in data:
            raise ValueError(f"{path} is damaged: its JSON is broken. {_MEASURE_AGAIN}") from None
        document = None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is not a file of hopper-gemm results. {cure}")
    return document


def _check_figures(result: Measurement) -> None:
    divisors = (result.seconds, result.ratio, *result.round_seconds)
    if any(value is not None and value < 1 / records.LARGEST for value in divisors):
        raise ValueError(f"{result.contender!r} has a time or a ratio that is not positive")
    lists = (result.round_ends, result.round_watts, result.round_clock_mhz, result.round_throttles)
    if any(len(values) not in (0, len(result.round_seconds)) for values in lists):
        raise ValueError(f"the lists of rounds of {result.contender!r} differ in length")
