"""The `hopper-gemm` command's arguments."""

import argparse
import contextlib
import dataclasses
import io
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import hopper_gemm
from hopper_gemm import _interrupts
from hopper_gemm.bench import columns, commands, report, run, shapes
from hopper_gemm.bench.attention import arguments as attention_arguments
from hopper_gemm.bench.convolution import arguments as convolution_arguments
from hopper_gemm.bench.grouped import gemm_of
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.model import arguments as model_arguments
from hopper_gemm.bench.packed import packed
from hopper_gemm.bench.text import print_message, printable
from hopper_gemm.bench.workloads import DTYPES, Gemm
from hopper_gemm.formats import FORMATS
from hopper_gemm.plan.config import Config
from hopper_gemm.runtime import files

_HEADLINE_SHAPES = ("4096", "8192", "16384")
_HEADLINE_CONFIGS: commands.Configs = {
    "ours, clusters of 2": Config(cluster=2, hybrid=False),
    "ours, hybrid": None,  # the planner's choice
}
# Between them, these reach every kernel that the planner has for aligned operands.
_COMPILE_SHAPES = ("4096", "16x4096x4096", "136x4096x4096")
_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote a file's name


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a shape's name may be in any script
        sys.stdout.reconfigure(errors="replace")
    try:
        with _interrupts.unwinding():
            status = int(_run(_parser().parse_args(argv)))
            print(end="", flush=True)
            return status
    except BrokenPipeError:
        return _CLOSED_PIPE
    except (ValueError, OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            print_message(str(error))
        return 2
    except KeyboardInterrupt:
        return _interrupts.STATUS
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _listed_gemms(arguments: argparse.Namespace, groups: int) -> list[Gemm]:
    """Those of the suites and the CSV files."""
    shipped = [shape for name in arguments.suite for shape in shapes.suite(name)]
    products = [(dataclasses.replace(x, groups=groups), arguments.dtype) for x in shipped]
    for path in arguments.csv:
        listing = shapes.read_listing(path, arguments.layout, arguments.dtype, groups)
        products += listing.products
        for note in listing.notes:
            print_message(note)
    return [gemm_of(shape, dtype) for shape, dtype in products]


def _python_arguments(arguments: argparse.Namespace) -> list[str]:
    """What `run` passes on to Python."""
    if arguments.module:
        return ["-m", *arguments.module, *arguments.program]
    if arguments.module is not None or arguments.program in ([], ["--"]):
        raise ValueError("name a script to run, or a module after -m.")
    return list(arguments.program)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "report":
        return report.run(arguments.files, arguments.html, arguments.figure, arguments.compare)
    if arguments.command == "run":
        run.become_python(_python_arguments(arguments), arguments.record)
    if "json" in arguments:
        files.check_distinct([arguments.json], arguments.csv)
    if convolution_arguments.is_for_a_convolution(arguments):
        return convolution_arguments.run(arguments)
    if attention_arguments.is_for_attention(arguments):
        return attention_arguments.run(arguments)
    if arguments.group_size is not None and not arguments.weights:
        raise ValueError("--group-size is for packed weights. Add --weights.")
    if model_arguments.is_for_a_model(arguments):
        return model_arguments.run(arguments)

    groups = columns.parse_groups(arguments.groups or "0", "--groups")

    def gemms_of(texts: Sequence[str]) -> list[Gemm]:
        named = (shapes.parse_shape(text, arguments.layout, groups) for text in texts)
        return [gemm_of(shape, arguments.dtype) for shape in named]

    listed = _listed_gemms(arguments, groups)
    gemms = gemms_of(arguments.shapes) + listed
    if groups and not gemms:
        raise ValueError("--groups needs a product to cut. Name a shape, such as 32768x4096x7168.")
    if arguments.weights and not gemms:
        raise ValueError("--weights needs a shape, such as 16x4096x4096, or a --model.")
    if arguments.weights:
        gemms = [packed(gemm, arguments.weights, arguments.group_size) for gemm in gemms]
    configs: commands.Configs = {text: Config.parse(text) for text in arguments.config}
    out_dtype = DTYPES.get(arguments.out_dtype)
    if arguments.command == "bench":
        usual = "burst" if listed or arguments.weights else "sustained"
        method = Method.of(arguments.mode or usual, arguments.seconds)
        configs = configs or ({"ours": None} if gemms else _HEADLINE_CONFIGS)
        return commands.bench(gemms or gemms_of(_HEADLINE_SHAPES), configs, method, arguments.json)
    if arguments.command == "soak":
        configs = configs or {"ours": None}
        return commands.soak(
            gemms or gemms_of(["8192"]), configs, arguments.seconds, arguments.json
        )
    if arguments.command == "compile":
        configs = configs or {"ours": None}
        return commands.compile_ahead(
            gemms or gemms_of(_COMPILE_SHAPES), configs, out_dtype, not gemms
        )
    if not gemms:
        raise ValueError("name a shape such as 8192x4096x1024, a --suite or a --csv file.")
    if arguments.command == "tune":
        method = Method.of(arguments.mode or "burst", arguments.seconds)
        return commands.tune(gemms, arguments.candidates, method)
    return commands.explain(gemms, configs or {"ours": None}, out_dtype, arguments.picture)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hopper-gemm", description="GEMMs for NVIDIA Hopper.")
    parser.add_argument("--version", action="version", version=hopper_gemm.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "bench": "time products against cuBLAS (by default, three squares), or else --attention, "
        "a --convolution or a --model",
        "soak": "run one shape for long, showing throttling and checking every result's bits",
        "explain": "show how shapes would run; needs no GPU",
        "tune": "time the candidates for shapes, and keep the winners for later calls",
        "compile": "fill the kernel cache, for shapes (by default, any) or a --model; needs no GPU",
    }
    for name, summary in summaries.items():
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(config=[], out_dtype=None, groups=None, weights=None, group_size=None)
        add = command.add_argument
        add("shapes", nargs="*", metavar="SHAPE", help="SIZE (a cube), MxNxK or BATCHxMxNxK")
        add("--suite", action="append", default=[], help=", ".join(shapes.suite_names()))
        add("--csv", action="append", default=[], type=Path, help="a file with columns m, n, k")
        add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")
        add("--layout", choices=columns.LAYOUTS, default="nt", help="default: nt, which is x @ w.T")
        if name != "soak":
            add("--groups", metavar="G", help="cut the rows, or K in the layout tn, into G groups")
        if name not in ("soak", "tune"):
            add("--weights", choices=FORMATS, help="pack them so; a --model then decodes")
            add("--group-size", type=int, metavar="SIZE", help="of packed weights; -1 is a row")
        if name != "tune":
            add("--config", action="append", help="such as tile_n=192,cluster=2x1; may be repeated")
        if name in ("explain", "compile"):
            add("--out-dtype", choices=("bf16", "fp16", "fp32"), help="default: that of the inputs")
        elif name != "soak":
            add("--mode", choices=("sustained", "burst"), help="default: burst for lists of shapes")
            add("--seconds", type=_positive, help="of timing, for each contender on each shape")
    add = subparsers.choices["bench"].add_argument
    add("--json", type=Path, default="hopper-gemm-results.json", help="default: %(default)s")
    model_arguments.add_to(subparsers.choices["bench"], subparsers.choices["compile"])
    attention_arguments.add_to(subparsers.choices["bench"], subparsers.choices["compile"])
    convolution_arguments.add_to(subparsers.choices["bench"], subparsers.choices["compile"])
    add = subparsers.choices["soak"].add_argument
    add("--seconds", type=_positive, default=180, help="default: %(default)s")
    add("--json", type=Path, default="hopper-gemm-soak.json", help="default: %(default)s")
    add = subparsers.choices["explain"].add_argument
    add("--picture", action="store_true", help="draw which SM takes which tile")
    add = subparsers.choices["tune"].add_argument
    add(
        "--candidates", type=lambda text: math.ceil(_positive(text)), default=16, help="default: 16"
    )
    summary = "turn result files into one HTML page, draw their figure or compare two; needs no GPU"
    add = subparsers.add_parser(
        "report", help=summary, description=summary, allow_abbrev=False
    ).add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="written by bench or soak")
    page = "hopper-gemm-report.html"
    add("--html", type=Path, metavar="PATH", default=page, help="default: %(default)s")
    add("--figure", type=Path, metavar="PATH.svg", help="draw the sustained square bf16 products")
    add("--compare", action="store_true", help="set two files, old and then new, side by side")
    summary = "run a Python program with PyTorch's large products on our kernels, and count them"
    add = subparsers.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="%(prog)s [--record FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    ).add_argument
    add("--record", type=Path, metavar="FILE", help="list its products there, for bench and tune")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script, and its arguments")
    return parser


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
