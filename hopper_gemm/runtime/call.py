"""Plans, bound to their compiled kernels. All that can be done once is done here, not per call."""

from itertools import islice
from typing import Any

import torch

from hopper_gemm.plan.float8.quantize import QuantizeArguments, QuantizeSpec
from hopper_gemm.plan.gemm.addresses import Addresses
from hopper_gemm.plan.gemm.plan import Plan
from hopper_gemm.plan.gemm.scales import Packing
from hopper_gemm.plan.repack import Copy
from hopper_gemm.runtime import cache, compiler, gpu, streams
from hopper_gemm.runtime.streams import Stream


class BoundCopy:
    def __init__(self, copy: Copy) -> None:
        self._launch = cache.launcher(copy.spec)
        self._arguments = (compiler.freeze(copy.source), compiler.freeze(copy.target), copy.ctas)
        self._bytes = copy.bytes

    def __call__(self, stream: Stream, source: int, target: int) -> None:
        self._launch(*self._arguments, source, target, stream.handle)

    def into_scratch(self, stream: Stream, source: int, scratch: list[torch.Tensor]) -> int:
        scratch.append(_new_bytes(self._bytes))
        target = scratch[-1].data_ptr()
        self(stream, source, target)
        return target


class BoundQuantize:
    def __init__(self, specs: list[QuantizeSpec], arguments: QuantizeArguments) -> None:
        self._launches = list(map(cache.launcher, specs))
        self._arguments = compiler.freeze(arguments)

    def __call__(self, stream: Stream, source: int, results: list[torch.Tensor]) -> None:
        """`results` has the data and then the scales of each target."""
        data, scales = results[::2], results[1::2]
        maxima = list(map(torch.zeros_like, scales)) if len(self._launches) > 1 else scales
        addresses = [
            [x.data_ptr() for x in each] for each in zip(data, scales, maxima, strict=True)
        ]
        for launch in self._launches:
            launch(self._arguments, source, addresses, stream.handle)


class BoundPacking:
    def __init__(self, packing: Packing, swaps: bool) -> None:
        self._launch = cache.launcher(packing.spec)
        self._arguments = (compiler.freeze(tuple(packing.sources)), packing.ctas)
        self._bytes, self._order = packing.bytes, -1 if swaps else 1
        first = len(packing.sources) - 2  # after any second B
        self._places = slice(first, first + len(packing.sources))

    def into_scratch(self, stream: Stream, more: list[Any], scratch: list[torch.Tensor]) -> None:
        """Replaces the scales' addresses, in `more`, by that of their packed copy."""
        scratch.append(_new_bytes(self._bytes))
        target = scratch[-1].data_ptr()
        self._launch(*self._arguments, more[self._places][:: self._order], target, stream.handle)
        more[self._places] = [target]


class BoundGemm:
    def __init__(self, plan: Plan) -> None:
        self._launch = cache.launcher(plan.spec)
        self._arguments = compiler.freeze(plan.arguments())
        copies = [copy and BoundCopy(copy) for copy in plan.operands.copies]
        self._copy_a, self._copy_b, self._copy_up = (*copies, None)[:3]
        self._swaps = plan.config.swap_ab
        self._packing = plan.packing and BoundPacking(plan.packing, plan.config.swap_ab)
        self._workspace_bytes = plan.workspace_bytes
        self._is_atomic = plan.spec.atomic
        self._spec = plan.spec

    def __call__(self, stream: Stream, a: int, b: int, out: int, more: Any) -> None:
        """Runs the GEMM on these addresses.

        `more` is None, or has the addresses of any second B, of each operand's scales, and of the
        epilogue's inputs, further matrices and partial results; and then its scalars.
        """
        # Freed on return. PyTorch hands the memory on only to later work on the same stream.
        scratch: list[torch.Tensor] = []
        if self._swaps:
            a, b = b, a
        if self._copy_a:
            a = self._copy_a.into_scratch(stream, a, scratch)
        if self._copy_b:
            b = self._copy_b.into_scratch(stream, b, scratch)
        if self._copy_up:
            more[0] = self._copy_up.into_scratch(stream, more[0], scratch)
        if self._packing:
            self._packing.into_scratch(stream, more, scratch)
        partials = arrivals = 0
        if self._workspace_bytes:
            workspace = _new_bytes(self._workspace_bytes)
            if self._is_atomic:
                workspace.zero_()
            partials, arrivals = workspace.data_ptr(), stream.counters()
        if more is None:
            named, scalars = Addresses(a, (b,), (out,), (), (), 0, partials, arrivals), []
        else:
            rest, epilogue = iter(more), self._spec.epilogue
            b_parts = (b, *islice(rest, self._spec.b.parts - 1))
            scales = next(rest) if self._packing else 0
            inputs = tuple(islice(rest, len(epilogue.inputs)))
            outs = (out, *islice(rest, len(epilogue.program.matrices) - 1))
            reductions = tuple(islice(rest, len(epilogue.program.reductions)))
            named = Addresses(a, b_parts, outs, inputs, reductions, scales, partials, arrivals)
            scalars = list(rest)
        self._launch(self._arguments, *named.flatten(), *scalars, stream.handle)


def launch_on(device: int, kernel: compiler.Kernel, *arguments: Any) -> None:
    """For a kernel that needs no plan."""
    stream, launch = streams.current(device), cache.launcher(kernel)
    stream.run(lambda _: launch(arguments, stream.handle))


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _new_bytes(size: int) -> torch.Tensor:
    return gpu.empty_strided((size,), (1,), torch.uint8)
