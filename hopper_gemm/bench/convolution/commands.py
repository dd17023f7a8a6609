"""What `bench --convolution` and `compile --convolution` do."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hopper_gemm.bench import op_commands
from hopper_gemm.bench.convolution import contenders
from hopper_gemm.bench.convolution.workload import Convolution
from hopper_gemm.bench.meter import Method
from hopper_gemm.runtime.compiler import Kernel


def bench(works: Sequence[Convolution], method: Method, output: Path) -> int:
    return op_commands.bench(works, contenders.ours, contenders.contenders_of, method, output)


def kernels_of(works: Iterable[Convolution]) -> list[Kernel]:
    return op_commands.rehearse(works, contenders.ours)
