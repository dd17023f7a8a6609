"""The arguments of `bench --model` and `compile --model`."""

import argparse
from pathlib import Path

from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.model import commands
from hopper_gemm.bench.model.building import (
    DEFAULT_BATCH,
    DEFAULT_LAYERS,
    DEFAULT_LENGTH,
    Setup,
)
from hopper_gemm.bench.model.configs import PRESETS
from hopper_gemm.bench.model.contenders import NAMES
from hopper_gemm.gemm.float8 import DEFAULT_RECIPE, RECIPES
from hopper_gemm.runtime import files

# Each is absent from the parsed arguments unless it was given.
_SETUP_OPTIONS = ("layers", "batch", "length", "checkpointing", "lora_rank", "float8")
_TRAINING_OPTIONS = ("checkpointing", "lora_rank", "float8", "contenders")
OPTIONS = (*_SETUP_OPTIONS, "contenders")
_PRODUCT_OPTIONS = {
    "shapes": "a shape",
    "suite": "--suite",
    "csv": "--csv",
    "groups": "--groups",
    "config": "--config",
    "out_dtype": "--out-dtype",
}


def add_to(bench: argparse.ArgumentParser, compile_: argparse.ArgumentParser) -> None:
    for command, layers in ((bench, DEFAULT_LAYERS), (compile_, "all")):
        group = command.add_argument_group("a whole model", argument_default=argparse.SUPPRESS)
        add = group.add_argument
        add(
            "--model",
            metavar="NAME_OR_FOLDER",
            help=f"a Hugging Face causal model, or one of {', '.join(PRESETS)}",
        )
        add("--layers", type=_count_or_all, help=f"of its slice, or all; default: {layers}")
        add("--checkpointing", action="store_true", help="recompute each layer in backward")
        add("--lora-rank", type=_count, metavar="RANK", help="train LoRA on every projection")
        add(
            "--float8",
            nargs="?",
            const=DEFAULT_RECIPE,
            choices=RECIPES,
            help=f"run our layers in FP8, by this recipe or by {DEFAULT_RECIPE}",
        )
        if command is bench:
            add("--batch", type=_count, help=f"sequences in a step; default: {DEFAULT_BATCH}")
            add("--length", type=_count, help=f"tokens in a sequence; default: {DEFAULT_LENGTH}")
            add(
                "--contenders",
                type=_contenders,
                metavar="A,B",
                help=f"of {', '.join(NAMES)}; default: all but the last",
            )


def is_for_a_model(arguments: argparse.Namespace) -> bool:
    """Raises a ValueError if the arguments mix those of a model with those of products."""
    if "model" in arguments:
        if mixed := [text for name, text in _PRODUCT_OPTIONS.items() if getattr(arguments, name)]:
            raise ValueError(f"{mixed[0]} is for products, and --model for a model. Drop one.")
        return True
    if stray := [name for name in OPTIONS if name in arguments]:
        raise ValueError(f"--{stray[0].replace('_', '-')} is for a model. Add --model.")
    return False


def run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _SETUP_OPTIONS if name in arguments}
    if arguments.weights and (stray := [x for x in _TRAINING_OPTIONS if x in arguments]):
        flag = stray[0].replace("_", "-")
        raise ValueError(f"--{flag} is for a training step, and --weights for decoding. Drop one.")
    if arguments.weights:
        given |= {"weights": arguments.weights, "group_size": arguments.group_size}
    if arguments.command == "compile":
        given.setdefault("layers", None)
    new = Setup.for_decoding if arguments.weights else Setup
    setup = new(arguments.model, dtype=arguments.dtype, **given)
    if arguments.command == "compile":
        return commands.compile_ahead(setup)
    files.check_distinct(
        [arguments.json], [Path(arguments.model, "config.json"), Path(arguments.model)]
    )
    method = Method.of(arguments.mode or "sustained", arguments.seconds)
    return commands.bench(setup, getattr(arguments, "contenders", None), method, arguments.json)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _count_or_all(text: str) -> int | None:
    return None if text == "all" else _count(text)


def _contenders(text: str) -> list[str]:
    words = [word.strip() for word in text.lower().split(",")]
    if unknown := [word for word in words if word not in NAMES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(NAMES)}")
    return [NAMES[word] for word in dict.fromkeys(words)]
