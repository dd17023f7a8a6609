"""The regression suite: each figure against its bar, in under four minutes on a warm cache.

python -m perf.regression [GROUP ...] [--json FILE]
"""

import argparse
import math
import sys
import time
from pathlib import Path

from hopper_gemm.bench import machine, table
from hopper_gemm.bench.runner import open_runner
from hopper_gemm.runtime import files
from perf import (
    attention_bars,
    bars,
    classifier_bars,
    convolution_bars,
    energy,
    expert_bars,
    float8_bars,
    host,
    model_bars,
    packed_bars,
    peer_bars,
    row_bars,
    shape_bars,
    sharing,
)
from perf.bar import Bar

_QUICK = [
    host.overheads,
    float8_bars.accuracy,
    packed_bars.packed_error,
    float8_bars.quantizing,
    row_bars.rows,
    bars.others,
    bars.squares,
    sharing.sharing,
    bars.layers,
    float8_bars.float8,
    classifier_bars.classifier,
    bars.suites,
]
# These run only when they are named. The models' and all from `packed_peers` on import peers.
_SLOW = [bars.serving, shape_bars.fresh_serving, shape_bars.small_products]
_SLOW += [shape_bars.large_weights, shape_bars.llama_layer]
_SLOW += [energy.energy, float8_bars.recipes, classifier_bars.gpt2]
_SLOW += [expert_bars.grouped, expert_bars.grouped_float8, expert_bars.expert_layers]
_SLOW += [expert_bars.expert_decoding, expert_bars.expert_scaling, expert_bars.expert_model]
_SLOW += [packed_bars.packed, packed_bars.packed_planner, packed_bars.packed_model]
_SLOW += convolution_bars.GROUPS
_SLOW += [model_bars.models, model_bars.other_models, model_bars.fine_tuning]
_SLOW += [model_bars.compiled_model, model_bars.generation, model_bars.accelerated]
_SLOW += [model_bars.cold_start, model_bars.model_loss]
_SLOW += [packed_bars.packed_peers, expert_bars.grouped_peers, peer_bars.peers]
_SLOW += [bars.suites_and_peers, classifier_bars.rivals]
_SLOW += attention_bars.GROUPS
GROUPS = {group.__name__: group for group in _QUICK + _SLOW}
_DEFAULT = [group.__name__ for group in _QUICK]


def main() -> int:
    parser = argparse.ArgumentParser(description="Measures each figure against its bar.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--json", type=Path, default="hopper-gemm-regression.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}. Choose from: {', '.join(GROUPS)}.")
    if not machine.has_hopper():
        parser.error("timing needs a Hopper card (H100, H200 or GH200).")
    try:
        files.check_writable(arguments.json)
    except files.WriteError as error:
        parser.error(str(error))
    measured: list[Bar] = []
    with open_runner() as runner, runner.results.saving(arguments.json) as save:
        for name, group in GROUPS.items():
            if name in (arguments.groups or _DEFAULT):
                start = time.monotonic()
                for bar in group(runner):
                    measured.append(bar)
                    print(f"{bar.name}: {bar.figure:.3f}", file=sys.stderr)
                save()
                print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    table.print_results(runner.results)
    print()
    table.print_table(("",), ("figure", "bar", ""), map(_row, measured))
    return not all(bar.holds for bar in measured)


def _row(bar: Bar) -> list[str]:
    limits = {"at least": bar.least, "at most": bar.most}
    wanted = ", ".join(f"{word} {x:g}" for word, x in limits.items() if math.isfinite(x))
    if bar.margin:
        wanted += f", give or take {bar.margin:.0%}"
    return [bar.name, f"{bar.figure:.3f}", wanted, (wanted and "holds") if bar.holds else "MISSED"]


if __name__ == "__main__":
    sys.exit(main())
