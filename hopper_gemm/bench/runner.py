"""A run of the meter over some shapes, with progress on the screen and results to keep."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text
from torch.nn import functional

import hopper_gemm as hg
from hopper_gemm.bench import machine
from hopper_gemm.bench.grouped import GroupedGemm
from hopper_gemm.bench.meter import Contender, Meter, Method
from hopper_gemm.bench.packed import PackedGemm
from hopper_gemm.bench.results import Case, Results
from hopper_gemm.bench.telemetry import Telemetry
from hopper_gemm.bench.text import printable
from hopper_gemm.bench.workloads import Gemm, Workload
from hopper_gemm.gemm import planning, unpacking
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.ops.grouped.product import request_of
from hopper_gemm.ops.packed.product import multiply
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.packed import planner as packed_planner
from hopper_gemm.runtime import background
from hopper_gemm.torch_private import torch_scaled_mm

BASELINE = "cuBLAS"
TORCH_GROUPED, GROUP_BY_GROUP = "torch._grouped_mm", "cuBLAS, group by group"


def cublas(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if a.element_size() == 1:
        return torch_scaled_mm(a, b, one(a.device), one(a.device), out_dtype=out.dtype, out=out)
    return torch.matmul(a, b, out=out)


@functools.cache
def one(device: torch.device) -> torch.Tensor:
    """PyTorch reaches cuBLAS's FP8 only with scales."""
    return torch.ones((), device=device)


def ours(config: Config | None = None) -> Contender:
    return lambda a, b, out: hg.matmul(a, b, out=out, config=config)


def contenders_of(gemm: Gemm, configs: Mapping[str, Config | None]) -> dict[str, Contender]:
    """The baseline, and then ours under each name in `configs`."""
    if isinstance(gemm, GroupedGemm):
        return _grouped_baseline(gemm) | {name: _ours_grouped(c) for name, c in configs.items()}
    if isinstance(gemm, PackedGemm):
        baseline = {BASELINE: lambda *tensors: cublas(*tensors[:3])}
        return baseline | {name: _ours_packed(gemm, c) for name, c in configs.items()}
    return {BASELINE: cublas, **{name: ours(c) for name, c in configs.items()}}


def _grouped_baseline(gemm: GroupedGemm) -> dict[str, Contender]:
    def group_by_group(*tensors: torch.Tensor) -> torch.Tensor:
        a, b, _, out = tensors
        for part in gemm.parts(a, b, out):
            cublas(*part)
        return out

    if gemm.suits_torch:
        return {TORCH_GROUPED: lambda a, b, offs, out: functional.grouped_mm(a, b, offs=offs)}
    return {GROUP_BY_GROUP: group_by_group}


def _ours_grouped(config: Config | None) -> Contender:
    return lambda a, b, offs, out: hg.grouped_mm(
        a, b, offs=offs, out_dtype=out.dtype, config=config
    )


def _ours_packed(gemm: PackedGemm, config: Config | None) -> Contender:
    text = "" if config is None else str(config)
    return lambda *tensors: multiply(tensors[0], [gemm.weight(tensors)], config=text)[0]


def problem_of(gemm: Gemm, out_dtype: torch.dtype | None = None) -> Problem:
    if isinstance(gemm, PackedGemm):
        return _packed_problem(gemm, out_dtype)
    a, b, *offs, out = gemm.stand_ins()
    out_dtype = out_dtype or out.dtype
    if offs:
        request = request_of(a, b, offs[0], out_dtype=out_dtype)
    else:
        request = Request(Operand(a), Operand(b), Options(out_dtype=out_dtype))
    with gemm.precision():
        return planning.problem_of(request)


def _packed_problem(gemm: PackedGemm, out_dtype: torch.dtype | None) -> Problem:
    """That of the dequantised weight, where the kernel does not decode it."""
    tensors = gemm.stand_ins()
    weight = gemm.weight(tensors)
    options = Options(out_dtype=out_dtype, packing=weight.packing)
    problem = planning.problem_of(
        Request(Operand(tensors[0]), unpacking.operand_of([weight]), options)
    )
    return (
        problem
        if packed_planner.decodes(problem, None)
        else problem_of(Gemm(gemm.shape, gemm.dtype), out_dtype)
    )


def plan_of(gemm: Gemm, config: Config | None, out_dtype: torch.dtype | None = None) -> Plan:
    return planning.plan_for(problem_of(gemm, out_dtype), config, machine.planning_card())


class Runner:
    def __init__(self, telemetry: Telemetry, progress: Progress) -> None:
        self.results = Results(machine.describe(telemetry))
        self._meter = Meter(telemetry)
        self._progress = progress

    def gemm(
        self,
        gemm: Gemm,
        configs: Mapping[str, Config | None],
        method: Method,
        peers: Mapping[str, Contender] | None = None,
    ) -> Case:
        """Times the baseline, ours under each name in `configs`, and any peers."""
        case = Case(gemm.shape, gemm.dtype, method.mode, [], op=_op_of(gemm))
        torch.cuda.empty_cache()
        needed, free = gemm.bytes + gemm.check_bytes, torch.cuda.mem_get_info()[0]
        if needed > free:
            reason = f"it needs {needed / 2**30:,.0f} GiB, and the card has {free / 2**30:.0f} free"
            return self.keep(dataclasses.replace(case, skipped=reason))
        for name, config in configs.items():
            with contextlib.suppress(ValueError):  # the meter reports it
                case.configs[name] = str(plan_of(gemm, config).config)
        with gemm.precision():
            return self.run(case, gemm, {**contenders_of(gemm, configs), **(peers or {})}, method)

    def run(
        self, case: Case, workload: Workload, contenders: Mapping[str, Contender], method: Method
    ) -> Case:
        """Fills `case` in with measurements of any workload."""
        background.wait()
        task = self._progress.add_task(escape(_title(case)), total=1)
        try:
            case.measurements.extend(
                self._meter.measure(
                    workload, contenders, method, lambda x: self._progress.update(task, completed=x)
                )
            )
        except torch.OutOfMemoryError:
            case = dataclasses.replace(case, skipped="the card ran out of memory")
        finally:
            self._progress.remove_task(task)
        return self.keep(case)

    def say(self, text: str) -> None:
        """A line of progress, on stderr."""
        self._progress.console.print(Text(printable(text)))

    def keep(self, case: Case) -> Case:
        """Adds a case to the results."""
        self.results.cases.append(case)
        outcome = f"skipped: {case.skipped}" if case.skipped else "measured"
        self.say(f"{_title(case)}: {outcome}")
        return case


def _op_of(gemm: Gemm) -> str:
    if isinstance(gemm, PackedGemm):
        return f"linear, {gemm.title}"
    return "grouped_mm" if gemm.shape.groups else "matmul"


def _title(case: Case) -> str:
    return printable(f"{case.op} {case.subject} {case.dtype}")


@contextlib.contextmanager
def open_runner() -> Iterator[Runner]:
    console = Console(stderr=True, soft_wrap=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with Telemetry() as telemetry, progress:
        yield Runner(telemetry, progress)
