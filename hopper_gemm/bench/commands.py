"""What the subcommands of `hopper-gemm` do. Each returns the exit status."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch

from hopper_gemm.bench import machine, table
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.runner import open_runner, plan_of, problem_of
from hopper_gemm.bench.soak import run_soak
from hopper_gemm.bench.text import print_line
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import explanation, planner
from hopper_gemm.plan.gemm.plan import Plan, UnsupportedError, make_plan
from hopper_gemm.plan.gemm.spec import GemmSpec
from hopper_gemm.runtime import cache, files, precompile, tuning
from hopper_gemm.runtime.compiler import Kernel

Configs = dict[str, Config | None]

_FINALISTS = 3
_TUNING_MARGIN = 1.005  # a smaller gain over the planner's choice is noise


def bench(gemms: list[Gemm], configs: Configs, method: Method, output: Path) -> int:
    plans = _plans(gemms, configs)
    if not machine.has_hopper():
        _print_kernels(plans)
        print("\nThese kernels compiled. Timing them needs a Hopper card (H100, H200 or GH200).")
        return 0
    files.check_writable(output)
    precompile.fill_cache(kernel for _, _, plan in plans for kernel in plan.kernels())
    with open_runner() as runner, runner.results.saving(output) as save:
        for gemm in gemms:
            runner.gemm(gemm, configs, method)
            save()  # so that an interrupted run keeps what it has
    table.print_results(runner.results)
    print_line(f"Results are in {output}.")
    return any(result.error for case in runner.results.cases for result in case.measurements)


def soak(gemms: list[Gemm], configs: Configs, seconds: float, output: Path) -> int:
    if len(gemms) > 1 or len(configs) > 1:
        raise ValueError("a soak runs one shape, with one config. Name only one.")
    if gemms[0].shape.groups:
        raise ValueError(f"a soak runs a dense product, not {gemms[0].shape}. Drop its groups.")
    if not machine.has_hopper():
        raise ValueError("a soak needs a Hopper card (H100, H200 or GH200).")
    files.check_writable(output)
    return run_soak(gemms[0], next(iter(configs.values())), seconds, output)


def explain(
    gemms: list[Gemm], configs: Configs, out_dtype: torch.dtype | None, picture: bool
) -> int:
    if picture and any(gemm.shape.groups for gemm in gemms):
        raise ValueError("--picture cannot draw groups, whose tiles the device deals out. Drop it.")
    for config, (index, gemm) in itertools.product(configs.values(), enumerate(gemms)):
        plan = plan_of(gemm, config, out_dtype)
        print("\n" * (index > 0) + explanation.describe(plan))
        if picture:
            print(f"\n{explanation.picture(plan)}")
    return 0


def compile_ahead(
    gemms: list[Gemm], configs: Configs, out_dtype: torch.dtype | None, every_tiling: bool
) -> int:
    card = machine.planning_card()
    plans = [plan_of(gemm, config, out_dtype) for gemm in gemms for config in configs.values()]
    if every_tiling:
        for problem in (problem_of(gemm, out_dtype) for gemm in gemms):
            plans += [make_plan(problem, config, card) for config in planner.tilings(problem, card)]
    return fill_cache(kernel for plan in plans for kernel in plan.kernels())


def fill_cache(wanted: Iterable[Kernel]) -> int:
    """Compiles what the cache lacks, and says so."""
    kernels = list(dict.fromkeys(wanted))
    compiled = precompile.fill_cache(kernels)
    if not all(cache.is_whole(cache.entry_path(kernel)) for kernel in kernels):
        raise ValueError(f"cannot write to {cache.folder()}. Set HOPPER_GEMM_CACHE_DIR.")
    print_line(f"{len(kernels)} kernels are in {cache.folder()}; {compiled} of them are new.")
    return 0


def tune(gemms: list[Gemm], count: int, method: Method) -> int:
    if not machine.has_hopper():
        raise ValueError("tuning times kernels, so it needs a Hopper card (H100, H200 or GH200).")
    tuning.check_recordable()  # before any time is spent
    card = machine.planning_card()
    problems = {gemm: problem_of(gemm) for gemm in gemms}
    candidates = {
        gemm: [planner.choose(problem, card), *planner.ranked(problem, card, count)]
        for gemm, problem in problems.items()
    }
    plans = [plan_of(gemm, config) for gemm, configs in candidates.items() for config in configs]
    precompile.fill_cache(kernel for plan in plans for kernel in plan.kernels())
    rows = []
    with open_runner() as runner:
        for gemm, configs in candidates.items():
            planned = configs[0]
            # A short heat, then a full final. The planner's choice runs in both.
            for stage in (Method("burst", 0.03, 3), method):
                case = runner.gemm(gemm, {str(c): c for c in [planned, *configs]}, stage)
                ratios = {m.contender: m.ratio for m in case.measurements[1:] if m.ratio}
                configs = [Config.parse(name) for name in sorted(ratios, key=lambda n: -ratios[n])]
                del configs[_FINALISTS:]
            if configs:
                before = ratios.get(str(planned), 0)
                best = configs[0] if ratios[str(configs[0])] > before * _TUNING_MARGIN else planned
                tuning.record(card, {problems[gemm]: best})
                figures = f"{before:.3f}", f"{ratios[str(best)]:.3f}"
                baseline = case.measurements[0].contender
                rows.append([f"{gemm.shape} {gemm.dtype}", str(best), baseline, *figures])
    titles = "planner / baseline", "winner / baseline"
    table.print_table(("shape", "winner", "baseline"), titles, rows)
    print()
    print_line(f"{len(rows)} of {len(candidates)} shapes were tuned, into {tuning.file_path()}.")
    return not rows


def _plans(gemms: list[Gemm], configs: Configs) -> list[tuple[Gemm, str, Plan]]:
    plans, refusals = [], []
    for gemm in gemms:
        for name, config in configs.items():
            try:
                plans.append((gemm, name, plan_of(gemm, config)))
            except UnsupportedError as error:
                refusals.append(f"{gemm.shape}, {name}: {error}")
    if not plans:
        raise ValueError(refusals[0])
    for refusal in refusals:
        print_line(refusal)
    return plans


def _print_kernels(plans: list[tuple[Gemm, str, Plan]]) -> None:
    def launches(plan: Plan) -> str:
        size = plan.schedule.block_m * plan.schedule.block_n
        return " + ".join(
            f"{x.workers * size} in {x.cluster_m}x{x.cluster_n}" for x in plan.launches
        )

    print(f"Planned for {plans[0][2].card.name}.\n")
    table.print_table(
        ("shape", "contender", "kernel", "CTAs, in clusters of"),
        (),
        ([str(gemm.shape), name, plan.spec.name, launches(plan)] for gemm, name, plan in plans),
    )
    rows = []
    for spec in dict.fromkeys(kernel for _, _, plan in plans for kernel in plan.kernels()):
        used = precompile.resources(precompile.disassemble(spec))
        split, smem = (
            (spec.register_split, spec.smem_bytes) if isinstance(spec, GemmSpec) else (None, 0)
        )
        registers = f"{used.registers}" + (f" (then {split[0]} and {split[1]})" if split else "")
        rows.append([spec.name, registers, f"{used.spilled_bytes}", f"{smem:,}"])
    print()
    table.print_table(("kernel",), ("registers", "spilled bytes", "shared memory bytes"), rows)
