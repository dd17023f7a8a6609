"""The tuning file: configs that `hopper-gemm tune` measured, which beat the planner's guess."""

import dataclasses
import functools
import json
import os
import re
import stat
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.dtypes import SHORT_NAMES
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.gemm.plan import UnsupportedError, make_plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.staging import stage
from hopper_gemm.runtime import files

FORMAT = "hopper-gemm tuning"
VERSION = 1
_MAX_FILE_BYTES = (
    1 << 28
)  # far above any table's, so that a checkpoint named by mistake is not read
_PROBLEM_KEY = re.compile(
    r"([0-9]+x){3}[0-9]+ [nt]{2} [a-z0-9]+->[a-z0-9]+( grouped (rows|k))?( unaligned)?"
)

Table = dict[str, dict[str, Config]]  # by card, then by problem


def file_path() -> Path:
    return _path(*map(os.environ.get, ("HOPPER_GEMM_TUNING_FILE", "XDG_CONFIG_HOME", "HOME")))


@functools.cache
def _path(chosen: str | None, config_home: str | None, home: str | None) -> Path:
    if chosen:
        return Path(os.path.expanduser(chosen))
    return Path(config_home or os.path.expanduser("~/.config")) / "hopper-gemm" / "tuning.json"


def lookup(problem: Problem, card: Card) -> Config | None:
    configs = _read_once(file_path()).get(card_key(card))
    config = configs and (configs.get(problem_key(problem)) or _for_any_layout(configs, problem))
    # Plain products are what is tuned. A bias or an activation hardly changes the winner.
    if not config or problem.program.is_gated or not problem._replace(grouping=None).can_swap:
        return None
    if not outputs.epilogue_spec(problem).is_light or (
        problem.grouping and problem.grouping.gathered
    ):
        return None
    if problem.scales or problem.fast_accum:  # another mainloop, which may have another winner
        return None
    if config.width and not problem.can_be_elastic:
        return None
    try:
        make_plan(problem, config, card)
    except UnsupportedError as error:  # edited by hand, or tuned on a chip that fits other clusters
        _warn_once(
            f"the entry {problem_key(problem)!r} of the tuning file {str(file_path())!r} cannot "
            f"run ({error}) Tune that shape again."
        )
        return None
    return config


def _for_any_layout(configs: Mapping[str, Config], problem: Problem) -> Config | None:
    """fp32 that is split ahead is copied into the layout nt, so that one's entry serves all."""
    if problem.dtype != "float32":
        return None
    config = configs.get(re.sub(" [nt]{2} ", " nt ", problem_key(problem)))
    return config if config and config.presplit else None


def card_key(card: Card) -> str:
    return f"{card.name}, {card.sms} SMs"


def problem_key(problem: Problem) -> str:
    operands = stage(problem._replace(presplit=False))
    layout = ("n" if operands.a[0].k_major else "t") + ("t" if operands.b[0].k_major else "n")
    return (
        f"{problem.batch}x{problem.m}x{problem.n}x{problem.k} {layout} "
        f"{SHORT_NAMES[problem.dtype]}->{SHORT_NAMES[problem.out_dtype]}"
        + (f" grouped {problem.grouping.axis}" if problem.grouping else "")
        + ("" if outputs.stores_by_tma(problem) else " unaligned")
    )


def read(path: Path) -> Table:
    """The file's table, empty if there is no file. Raises ValueError for one that is not ours."""
    return _load(path)[1]


def check_recordable() -> None:
    """Raises what `record` would, as far as that can be known ahead."""
    _load(file_path(), keeps_all=True)
    files.target_of(file_path()).parent.mkdir(parents=True, exist_ok=True)
    files.check_writable(file_path())


def record(card: Card, winners: Mapping[Problem, Config]) -> None:
    """Adds to the file. All else that it holds stays."""
    check_recordable()
    path = file_path()
    with FileLock(f"{files.target_of(path)}.lock"):  # the same lock, through whichever link
        document, _ = _load(path, keeps_all=True)
        entries = document["cards"].setdefault(card_key(card), {})
        entries.update({problem_key(x): dataclasses.asdict(best) for x, best in winners.items()})
        files.write(path, f"{json.dumps(document, indent=1)}\n".encode())
    _read_once.cache_clear()


def _load(path: Path, keeps_all: bool = False) -> tuple[dict[str, Any], Table]:
    """The JSON and its table. `keeps_all` refuses a file that writing it back would cut."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise ValueError("it is too large, or not a file")
        hook = _without_repeats if keeps_all else dict
        document = json.loads(path.read_bytes(), object_pairs_hook=hook)
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        if document["version"] > VERSION:
            raise ValueError(f"its version, {document['version']}, needs a newer hopper-gemm")
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']}")
        return document, {
            card: {problem: Config(**fields) for problem, fields in configs.items()}
            for card, configs in document["cards"].items()
        }
    except FileNotFoundError:
        return {"format": FORMAT, "version": VERSION, "cards": {}}, {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        # As reprs, since the cause may quote the file, control characters and all.
        raise ValueError(
            f"cannot read the tuning file {str(path)!r} ({type(error).__name__}: "
            f"{str(error)[:300]!r}). Mend or delete it, or point HOPPER_GEMM_TUNING_FILE at "
            "another."
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has the key {repeated[0]} twice")
    return dict(pairs)


@functools.cache
def _read_once(path: Path) -> Table:
    try:
        table = read(path)
    except ValueError as error:
        _warn_once(str(error))
        return {}
    keys = (key for configs in table.values() for key in configs)
    if misspelt := [key for key in keys if not _PROBLEM_KEY.fullmatch(key)]:
        _warn_once(
            f"in the tuning file {str(path)!r}, no product has the key "
            f"{' or '.join(map(repr, misspelt))}. Keys look like '1x8x8x8 nt bf16->bf16'."
        )
    return table


@functools.cache
def _warn_once(message: str) -> None:
    """Tuning only affects speed, so a bad file must not stop a program."""
    warnings.warn(f"hopper-gemm: {message} Using the planner meanwhile.", stacklevel=2)
