"""What the commands do alike for the ops that are no plain product: attention and convolutions."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch

from hopper_gemm.bench import machine, table
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner, open_runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.text import print_line
from hopper_gemm.bench.workloads import Workload
from hopper_gemm.runtime import files, precompile, rehearsal
from hopper_gemm.runtime.compiler import Kernel

OURS = "ours"


class OpWorkload(Workload, Protocol):
    """A dataclass with a field `device`, which describes itself for a results file."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def op(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


Work = TypeVar("Work", bound=OpWorkload)


def bench(
    works: Sequence[Work],
    ours: Callable[[Work], Contender],
    contenders_of: Callable[[Work], Mapping[str, Contender]],
    method: Method,
    output: Path,
    notes: Sequence[str] = (),
) -> int:
    """Returns the exit status, to which a peer's failure makes no difference."""
    if not machine.has_hopper():
        rows = ([x.op, str(x.shape), kernel.name] for x in works for kernel in rehearse([x], ours))
        table.print_table(("op", "shape", "kernel"), (), rows)
        print("\nNothing was run. Timing these kernels needs a Hopper card (H100, H200 or GH200).")
        return 0
    files.check_writable(output)
    precompile.fill_cache(rehearse(works, ours))  # before a peer can patch the DSL
    with open_runner() as runner, runner.results.saving(output) as save:
        for work in works:
            measure(runner, work, contenders_of(work), method)
            save()
    table.print_results(runner.results)
    for note in notes:
        print_line(note)
    print_line(f"Results are in {output}.")
    results = (result for case in runner.results.cases for result in case.measurements)
    return any(result.error for result in results if result.contender == OURS)


def measure(
    runner: Runner, work: OpWorkload, contenders: Mapping[str, Contender], method: Method
) -> Case:
    torch.cuda.empty_cache()
    case = Case(work.shape, work.dtype, method.mode, [], op=work.op)
    return runner.run(case, work, contenders, method)


def rehearse(works: Iterable[Work], ours: Callable[[Work], Contender]) -> list[Kernel]:
    """The kernels that our contender launches, on this card or else on an H100."""
    with rehearsal.rehearsing(machine.planning_card()) as kernels:
        for work in works:
            stand_in = dataclasses.replace(work, device="meta")
            ours(stand_in)(*stand_in.new_tensors())
    return list(dict.fromkeys(kernels))
