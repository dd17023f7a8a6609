"""`run`: computes a request on plain tensors, below autograd and the dispatcher."""

from collections.abc import Callable
from dataclasses import replace

import torch

from hopper_gemm.epilogues.quantize import converted
from hopper_gemm.gemm import copies, groups, memo, planning, unpacking
from hopper_gemm.gemm.float8 import quantize_operands
from hopper_gemm.gemm.prepare import Declined, prepare
from hopper_gemm.gemm.reference import reference
from hopper_gemm.gemm.request import Request
from hopper_gemm.gemm.results import check
from hopper_gemm.plan.program import ADD, STORE
from hopper_gemm.runtime import rehearsal, streams
from hopper_gemm.runtime.streams import Stream

Tensor = torch.Tensor

# While `hopper_gemm.record` lists products, this gets each request, and the function to run it by.
observer: Callable[[Callable[[Request], list[Tensor]], Request], list[Tensor]] | None = None


def run(request: Request) -> list[Tensor]:
    """The result, then the epilogue's further outputs. Bad input raises before any launch."""
    return _run(request) if observer is None else observer(_run, request)


def _run(request: Request) -> list[Tensor]:
    a = request.a.data
    if not (a.is_cuda or rehearsal.covers(a)):
        return _by_reference(request)
    return streams.run_on(a.get_device(), _run_on_gpu, request)


def deliver(result: Tensor, out: Tensor) -> Tensor:
    """Copies a result into an `out` that has passed its checks."""
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def _run_on_gpu(stream: Stream, request: Request) -> list[Tensor]:
    prepared, addresses = memo.recall(prepare, request, stream, request.options, request.tensors())
    outcome = prepared if isinstance(prepared, Declined) else prepared(stream, addresses, request)
    return _WAYS_ROUND[outcome](request) if isinstance(outcome, Declined) else outcome


def _by_reference(request: Request) -> list[Tensor]:
    """In plain PyTorch: on the CPU, and on a GPU where there is nothing to multiply."""
    results = check(request)
    if request.options.packing is not None:
        return _by_reference(unpacking.unpacked(request.with_options(config=None)))
    if request.options.recipe.quantization:
        return _quantizing_after(request)
    request = quantize_operands(groups.gathered(request.joined()).upright(), copies.quantize)
    a, config = request.a.data, request.options.config
    if (config is not None or a.is_meta) and not request.is_empty():  # refuse what a GPU would
        problem = planning.problem_of(replace(request, out=None, outs=()))
        planning.plan_for(problem, config, planning.card_of(a))
    return _delivered(reference(request, results), request)


def _into_temporaries(request: Request) -> list[Tensor]:
    fresh = replace(request.with_options(delivery=STORE), out=None, outs=())
    return _delivered(run(fresh), request)


def _with_dense_inputs(request: Request) -> list[Tensor]:
    batch = check(request)[0].shape[:-2]
    inputs = [x.expand(*batch, -1, -1).contiguous() if x.dim() > 2 else x for x in request.inputs]
    return run(replace(request, inputs=inputs))


def _quantizing_after(request: Request) -> list[Tensor]:
    """In fp32, with a kernel of its own to quantise that."""
    form, further = request.options.recipe.quantization, check(request)[1:-1]
    assert form is not None
    wide, *others = run(planning.before_quantizing(request))
    data, scales = copies.quantize(wide, form)
    others = [converted(x, result.dtype) for x, result in zip(others, further, strict=True)]
    return _delivered([data, *others, scales], request)


def _delivered(results: list[Tensor], request: Request) -> list[Tensor]:
    """The results, of which those that the request has a tensor for are moved into that."""
    if request.out is None:
        return results
    if request.options.delivery == ADD:
        return [request.out.add_(results[0]), *results[1:]]
    outs = [request.out, *request.outs]
    return [*map(deliver, results, outs), *results[len(outs) :]]


_WAYS_ROUND = {
    Declined.EMPTY: _by_reference,
    Declined.OUT: _into_temporaries,
    Declined.INPUTS: _with_dense_inputs,
    Declined.QUANTIZE: _quantizing_after,
    Declined.SECTIONS: lambda request: run(request.joined()),
    Declined.GATHER: lambda request: run(groups.gathered(request)),
    Declined.PACKED: lambda request: run(unpacking.unpacked(request)),
}
