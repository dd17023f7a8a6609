"""What `bench --attention` and `compile --attention` do."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hopper_gemm.bench import op_commands
from hopper_gemm.bench.attention import contenders
from hopper_gemm.bench.attention.workload import Attention
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.runtime import precompile
from hopper_gemm.runtime.compiler import Kernel


def bench(works: Sequence[Attention], method: Method, output: Path) -> int:
    left_out = f"{contenders.CUDNN} was left out where PyTorch would give it a dense mask."
    notes = [] if all(map(contenders.suits_torch, works)) else [left_out]
    return op_commands.bench(
        works, contenders.ours, contenders.contenders_of, method, output, notes
    )


def measure(
    runner: Runner, work: Attention, method: Method, first: Mapping[str, Contender] | None = None
) -> Case:
    """Times any contenders that are to come `first`, the peers, and ours."""
    field = {**(first or {}), **contenders.contenders_of(work)}
    return op_commands.measure(runner, work, field, method)


def compile_ours(works: Iterable[Attention]) -> None:
    """Call it before FlashAttention 4 is imported, which patches the DSL."""
    precompile.fill_cache(kernels_of(works))


def kernels_of(works: Iterable[Attention]) -> list[Kernel]:
    return op_commands.rehearse(works, contenders.ours)
