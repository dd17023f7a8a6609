"""What `bench --attention` and `compile --attention` do."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from hopper_gemm.bench import machine, table
from hopper_gemm.bench.attention import contenders
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner, open_runner
from hopper_gemm.bench.text import print_line
from hopper_gemm.runtime import files, precompile, rehearsal
from hopper_gemm.runtime.compiler import Kernel


def bench(works: Sequence[Attention], method: Method, output: Path) -> int:
    """Returns the exit status, to which a peer's failure makes no difference."""
    if not machine.has_hopper():
        rows = ([x.op, str(x.shape), kernel.name] for x in works for kernel in kernels_of([x]))
        table.print_table(("op", "shape", "kernel"), (), rows)
        print("\nNothing was run. Timing these kernels needs a Hopper card (H100, H200 or GH200).")
        return 0
    files.check_writable(output)
    compile_ours(works)
    with open_runner() as runner, runner.results.saving(output) as save:
        for work in works:
            measure(runner, work, method)
            save()
    table.print_results(runner.results)
    if not all(map(contenders.suits_torch, works)):
        print(f"{contenders.CUDNN} was left out where PyTorch would give it a dense mask.")
    print_line(f"Results are in {output}.")
    results = (result for case in runner.results.cases for result in case.measurements)
    return any(result.error for result in results if result.contender == contenders.OURS)


def measure(
    runner: Runner, work: Attention, method: Method, first: Mapping[str, Contender] | None = None
) -> Case:
    """Times any contenders that are to come `first`, the peers, and ours."""
    torch.cuda.empty_cache()
    case = Case(work.shape, work.dtype, method.mode, [], op=work.op)
    return runner.run(case, work, {**(first or {}), **contenders.contenders_of(work)}, method)


def compile_ours(works: Iterable[Attention]) -> None:
    """Call it before FlashAttention 4 is imported, which patches the DSL."""
    precompile.fill_cache(kernels_of(works))


def kernels_of(works: Iterable[Attention]) -> list[Kernel]:
    """Those that our contender launches, on this card or else on an H100."""
    with rehearsal.rehearsing(machine.planning_card()) as kernels:
        for work in works:
            stand_in = dataclasses.replace(work, device="meta")
            contenders.ours(stand_in)(*stand_in.new_tensors())
    return list(dict.fromkeys(kernels))
