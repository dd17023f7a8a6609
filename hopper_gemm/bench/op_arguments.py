"""Keeps the options of attention or of a convolution apart from all others."""

import argparse
from collections.abc import Sequence

from hopper_gemm.bench.model.arguments import OPTIONS as MODEL_OPTIONS

_PRODUCT_OPTIONS = ("suite", "csv", "groups", "weights", "group_size", "config", "out_dtype")


def is_for(
    arguments: argparse.Namespace,
    op: str,
    options: Sequence[str],
    shape_form: str,
    borrowed: Sequence[str] = (),
    foreign: Sequence[str] = (),
) -> bool:
    """Whether the flag of `op` was given. Raises a ValueError if options are mixed.

    Its own `options`, and the `foreign` ones of another op, are absent unless they were given.
    The `borrowed` ones are those of products that it takes too.
    """
    if op not in arguments:
        if stray := [name for name in options if name in arguments]:
            raise ValueError(f"{flag(stray[0])} is for {op}. Add {flag(op)}.")
        return False
    mixed = [x for x in _PRODUCT_OPTIONS if x not in borrowed and getattr(arguments, x, None)]
    mixed += [name for name in ("model", *MODEL_OPTIONS, *foreign) if name in arguments]
    mixed += ["layout"] * (arguments.layout != "nt")
    if mixed:
        raise ValueError(
            f"{flag(mixed[0])} does not go with {flag(op)}. Drop it; the sizes are in a shape, "
            f"{shape_form}."
        )
    return True


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
