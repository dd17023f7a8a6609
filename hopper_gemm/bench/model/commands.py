"""What `bench --model` and `compile --model` do. Each returns the exit status."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hopper_gemm as hg
from hopper_gemm.bench import commands, machine, table
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.model import contenders, decoding, liger
from hopper_gemm.bench.model.building import Setup, build, weight_bytes
from hopper_gemm.bench.model.measuring import measure
from hopper_gemm.bench.runner import open_runner
from hopper_gemm.bench.text import print_line
from hopper_gemm.nn import warm_up
from hopper_gemm.runtime import files


def bench(setup: Setup, names: Sequence[str] | None, method: Method, output: Path) -> int:
    if names and contenders.LIGER in names and not liger.is_installed():
        raise ValueError("--contenders: Liger is not installed. Run: pip install liger-kernel")
    if not machine.has_hopper():
        _describe(setup)
        print(
            "\nNothing was run. Checking and timing it needs a Hopper card (H100, H200 or GH200)."
        )
        return 0
    files.check_writable(output)
    with open_runner() as runner, runner.results.saving(output) as save:
        if setup.weights:
            case = decoding.measure(runner, setup, method)
        else:
            case = measure(runner, setup, names or contenders.default_names(), method)
        save()
    table.print_results(runner.results)
    if not names and not setup.weights and not liger.is_installed():
        print("Liger was left out. To include it, run: pip install liger-kernel")
    print_line(f"Results are in {output}.")
    return bool(case.skipped) or any(result.error for result in case.measurements)


def compile_ahead(setup: Setup) -> int:
    model = _converted(build(setup, "meta")[0], setup)
    return commands.fill_cache(warm_up.kernels_of(model, machine.planning_card()))


def _describe(setup: Setup) -> None:
    """The model that would be timed, and what `convert` makes of it."""
    model, step = build(setup, "meta")
    parameters = list(model.parameters())
    trained = [x for x in parameters if x.requires_grad]
    count, size = sum(x.numel() for x in parameters), sum(x.nbytes for x in parameters + trained)
    print_line(f"{step}, {setup.dtype}")
    _converted(model, setup)
    if setup.weights:
        size = weight_bytes(model)
    state = "once packed" if setup.weights else "with their gradients"
    print(f"{count:,} parameters, which take {size / 2**30:.2f} GiB {state}\n")
    for line in str(hg.nn.conversion_report(model)).splitlines():
        print_line(line)


def _converted(model: Any, setup: Setup) -> Any:
    return contenders.convert(model, setup.float8, setup.weights, setup.group_size)
