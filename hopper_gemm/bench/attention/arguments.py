"""The arguments of `bench --attention` and `compile --attention`."""

import argparse
import dataclasses

from hopper_gemm.bench import shapes
from hopper_gemm.bench.attention import commands
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.columns import parse_size
from hopper_gemm.bench.commands import fill_cache
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.op_arguments import flag, is_for
from hopper_gemm.bench.shapes import Shape

CAUSAL = Attention(Shape(4096, 4096, 128, batch=4), is_causal=True)
FULL = Attention(Shape(16384, 16384, 128))

# Each is absent from the parsed arguments unless it was given.
_COUNTS = ("heads", "key_heads", "window", "shortest")
OPTIONS = (*_COUNTS, "causal", "forward_only")


def add_to(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        add = parser.add_argument_group(
            "attention", argument_default=argparse.SUPPRESS
        ).add_argument
        add(
            "--attention",
            action="store_true",
            help="shapes are then LENGTH or [BATCHx]QUERIESxKEYSxHEAD_SIZE",
        )
        add("--heads", metavar="N", help=f"of the queries; default: {FULL.heads}")
        add("--key-heads", metavar="N", help=f"default: --heads if given, or else {FULL.key_heads}")
        add("--causal", action="store_true", help="the last query is level with the last key")
        add("--window", metavar="KEYS", help="how many a causal query sees")
        add("--shortest", metavar="LENGTH", help="pack sequences from this length to the shape's")
        add("--forward-only", action="store_true", help="leave out forward with backward")


def is_for_attention(arguments: argparse.Namespace) -> bool:
    """Raises a ValueError if the arguments mix those of attention with others."""
    return is_for(arguments, "attention", OPTIONS, "BATCHxQUERIESxKEYSxHEAD_SIZE")


def run(arguments: argparse.Namespace) -> int:
    passes = (False,) if "forward_only" in arguments else (False, True)
    works = [
        dataclasses.replace(work, has_backward=has_backward, dtype=arguments.dtype)
        for work in _forward_works(arguments)
        for has_backward in passes
    ]
    if arguments.command == "compile":
        return fill_cache(commands.kernels_of(works))
    method = Method.of(arguments.mode or "sustained", arguments.seconds)
    return commands.bench(works, method, arguments.json)


def _forward_works(arguments: argparse.Namespace) -> list[Attention]:
    given = {x: parse_size(getattr(arguments, x), flag(x)) for x in _COUNTS if x in arguments}
    if not (given or arguments.shapes or "causal" in arguments):
        return [CAUSAL, FULL]
    return [
        Attention(
            shape,
            heads=given.get("heads", FULL.heads),
            key_heads=given.get("key_heads", given.get("heads", FULL.key_heads)),
            is_causal="causal" in arguments,
            window=given.get("window"),
            shortest=given.get("shortest"),
        )
        for shape in list(map(_shape_of, arguments.shapes)) or [CAUSAL.shape]
    ]


def _shape_of(text: str) -> Shape:
    sizes = len(shapes.split_sizes(text))
    if sizes not in (1, 3, 4):
        raise ValueError(
            f"cannot read the shape {text!r}. Write LENGTH or [BATCHx]QUERIESxKEYSxHEAD_SIZE."
        )
    shape = shapes.parse_shape(text)
    return dataclasses.replace(shape, k=FULL.shape.k) if sizes == 1 else shape
