"""The arguments of `bench --convolution` and `compile --convolution`."""

import argparse
import dataclasses

from hopper_gemm.bench.attention.arguments import OPTIONS as ATTENTION_OPTIONS
from hopper_gemm.bench.columns import parse_size
from hopper_gemm.bench.commands import fill_cache
from hopper_gemm.bench.convolution import commands, suites
from hopper_gemm.bench.convolution.workload import Convolution, Sizes, usual_padding
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.op_arguments import flag, is_for
from hopper_gemm.bench.shapes import split_sizes
from hopper_gemm.plan.layout import MAX_SIZE

_SHAPE = "BATCHxCHANNELSx[DEPTHx]HEIGHTxWIDTH"
_USUAL_KERNEL = 3
# Each is absent from the parsed arguments unless it was given.
_LAYER_OPTIONS = ("filters", "kernel", "stride", "padding", "dilation")
_OPTIONS = (*_LAYER_OPTIONS, "bias", "gradients", "contiguous")


def add_to(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        add = parser.add_argument_group(
            "convolutions",
            f"--suite is then one of {', '.join(suites.NAMES)}, and --groups is a layer's. "
            "SIZES is one number, or one for each axis, as in 1x3x3.",
            argument_default=argparse.SUPPRESS,
        ).add_argument
        add("--convolution", action="store_true", help=f"shapes are then {_SHAPE}")
        add("--filters", metavar="N", help="default: as many as the channels")
        add("--kernel", metavar="SIZES", help=f"default: {_USUAL_KERNEL}")
        add("--stride", metavar="SIZES", help="default: 1")
        add("--padding", metavar="SIZES", help="on each side; default: half the kernel's reach")
        add("--dilation", metavar="SIZES", help="default: 1")
        add("--bias", action="store_true", help="add one")
        add("--gradients", action="store_true", help="the input's and the weight's, not forward")
        add("--contiguous", action="store_true", help="in the place of channels-last")


def is_for_a_convolution(arguments: argparse.Namespace) -> bool:
    """Raises a ValueError if the arguments mix those of a convolution with others."""
    borrowed, foreign = ("suite", "groups"), ("attention", *ATTENTION_OPTIONS)
    return is_for(arguments, "convolution", _OPTIONS, _SHAPE, borrowed, foreign)


def run(arguments: argparse.Namespace) -> int:
    works = [
        dataclasses.replace(
            layer,
            has_bias="bias" in arguments,
            is_backward="gradients" in arguments,
            is_contiguous="contiguous" in arguments,
            dtype=arguments.dtype,
        )
        for layer in _layers(arguments)
    ]
    if arguments.command == "compile":
        return fill_cache(commands.kernels_of(works))
    usual = "burst" if any(work.suite for work in works) else "sustained"
    method = Method.of(arguments.mode or usual, arguments.seconds)
    return commands.bench(works, method, arguments.json)


def _layers(arguments: argparse.Namespace) -> list[Convolution]:
    given = [x for x in (*_LAYER_OPTIONS, "groups") if getattr(arguments, x, None) is not None]
    if given and not arguments.shapes:
        raise ValueError(
            f"{flag(given[0])} is for a layer of your own. Name its input, such as 16x320x64x64."
        )
    own = [_own_layer(text, arguments) for text in arguments.shapes]
    listed = [layer for name in arguments.suite for layer in suites.suite(name)]
    return own + listed or suites.all_layers()


def _own_layer(text: str, arguments: argparse.Namespace) -> Convolution:
    words = split_sizes(text)
    if len(words) not in (4, 5):
        raise ValueError(f"cannot read the shape {text!r}. Write {_SHAPE}.")
    batch, channels, *image = (parse_size(x, f"in the shape {text!r}, a size") for x in words)
    ones = (1,) * len(image)

    def count(name: str, default: int) -> int:
        given = getattr(arguments, name, None)
        return default if given is None else parse_size(given, flag(name))

    def of_axes(name: str, default: Sizes) -> Sizes:
        return _sizes(getattr(arguments, name), name, len(image)) if name in arguments else default

    kernel, dilation = of_axes("kernel", (_USUAL_KERNEL,) * len(image)), of_axes("dilation", ones)
    return Convolution(
        batch,
        channels,
        tuple(image),
        count("filters", channels),
        kernel,
        of_axes("stride", ones),
        of_axes("padding", usual_padding(kernel, dilation)),
        dilation,
        count("groups", 1),
    )


def _sizes(text: str, name: str, rank: int) -> Sizes:
    """A number for each axis. Commas are refused: `parse_size` would read "3,0" as 3."""
    words, least = split_sizes(text), 0 if name == "padding" else 1
    if len(words) not in (1, rank) or not all(
        word.isdecimal() and least <= int(word) <= MAX_SIZE for word in words
    ):
        raise ValueError(
            f"{flag(name)} is {text!r}. Write a whole number from {least} to {MAX_SIZE}, or one "
            f"for each of the image's {rank} axes, as in {'x'.join('3' * rank)}."
        )
    return tuple(map(int, words)) * (rank // len(words))
