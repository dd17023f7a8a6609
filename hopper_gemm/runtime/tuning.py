"""The tuning file: configs that `hopper-gemm tune` measured, which beat the planner's guess."""

import dataclasses
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.gemm.plan import UnsupportedError, make_plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.staging import stage

FORMAT = "hopper-gemm tuning"
VERSION = 1

Table = dict[str, dict[str, Config]]  # by card, then by problem


def file_path() -> Path:
    return _path(*map(os.environ.get, ("HOPPER_GEMM_TUNING_FILE", "XDG_CONFIG_HOME", "HOME")))


@functools.cache
def _path(chosen: str | None, config_home: str | None, home: str | None) -> Path:
    if chosen:
        return Path(chosen).expanduser()
    return Path(config_home or os.path.expanduser("~/.config")) / "hopper-gemm" / "tuning.json"


def lookup(problem: Problem, card: Card) -> Config | None:
    configs = _read_once(file_path()).get(card_key(card))
    config = configs and configs.get(problem_key(problem))
    # Plain products are what is tuned. A bias or an activation hardly changes the winner.
    if not config or problem.program.is_gated or not outputs.epilogue_spec(problem).is_light:
        return None
    if problem.scales or problem.fast_accum:  # another mainloop, which may have another winner
        return None
    try:
        make_plan(problem, config, card)
    except UnsupportedError:  # edited by hand, or tuned on a chip that fits other clusters
        return None
    return config


def card_key(card: Card) -> str:
    return f"{card.name}, {card.sms} SMs"


def problem_key(problem: Problem) -> str:
    operands = stage(problem)
    layout = "tn"[operands.a.k_major] + "nt"[operands.b[0].k_major]
    return (
        f"{problem.batch}x{problem.m}x{problem.n}x{problem.k} {layout} "
        f"{SHORT_NAMES[problem.dtype]}->{SHORT_NAMES[problem.out_dtype]}"
        + ("" if outputs.stores_by_tma(problem) else " unaligned")
    )


def read(path: Path) -> Table:
    """The file's table, empty if there is no file. Raises ValueError for one that is not ours."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        if document["version"] > VERSION:
            raise ValueError(f"its version, {document['version']}, needs a newer hopper-gemm")
        return {
            card: {problem: _config(fields) for problem, fields in configs.items()}
            for card, configs in document["cards"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot read the tuning file {path} ({type(error).__name__}: {error}). Mend or "
            "delete it, or point HOPPER_GEMM_TUNING_FILE at another."
        ) from error


def record(card: Card, winners: Mapping[Problem, Config]) -> None:
    """Adds to the file. Other cards' and other problems' entries stay."""
    path = file_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        table = read(path)
        configs = table.setdefault(card_key(card), {})
        configs.update({problem_key(problem): config for problem, config in winners.items()})
        cards = {
            name: {problem: dataclasses.asdict(config) for problem, config in entries.items()}
            for name, entries in table.items()
        }
        draft = Path(scratch) / path.name
        draft.write_text(
            json.dumps({"format": FORMAT, "version": VERSION, "cards": cards}, indent=1)
        )
        draft.replace(path)
    _read_once.cache_clear()


def _config(fields: dict[str, object]) -> Config:
    return Config(**fields)  # type: ignore[arg-type]


@functools.cache
def _read_once(path: Path) -> Table:
    try:
        return read(path)
    except ValueError as error:
        # Tuning only affects speed, so a bad file must not stop a program.
        warnings.warn(f"hopper-gemm: {error} Using the planner meanwhile.", stacklevel=2)
        return {}
