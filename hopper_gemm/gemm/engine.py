"""Computes a product of plain tensors, below autograd and the dispatcher."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import converted
from hopper_gemm.gemm import memo, planning
from hopper_gemm.gemm.checks import check_out
from hopper_gemm.gemm.prepare import Call
from hopper_gemm.gemm.request import Fusion, Signature, reference, signature
from hopper_gemm.ops.quantize import run_quantize
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import outputs
from hopper_gemm.plan.program import ADD, STORE
from hopper_gemm.runtime import streams


class _Request(NamedTuple):
    """`product`'s arguments, off the warm path."""

    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor | None
    out_dtype: torch.dtype | None
    config: Config | None
    fusion: Fusion | None

    def checked(self) -> Signature:
        results = signature(self.a, self.b, self.out_dtype, self.config, self.fusion)
        if self.out is not None:
            check_out(self.out, *results[0], self.a.device)
        return results


class _Prepared(NamedTuple):
    call: Call | None  # None where the kernel cannot write these outputs, or need not
    # For each operand, the values of `out`'s address minus its own at which the two would clash.
    clashes: list[tuple[range, bool]]


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    config: Config | None = None,
    fusion: Fusion | None = None,
) -> list[torch.Tensor]:
    """The result, then the epilogue's further outputs."""
    if not a.is_cuda:
        return _unfused(_Request(a, b, out, out_dtype, config, fusion))
    more: tuple[object, ...]
    try:
        if fusion is None:
            key, more = memo.key((out_dtype, config), a, b, out), ()
        else:
            operands, outs = fusion.operands(), fusion.outs
            key = memo.key((out_dtype, config, fusion.form()), a, b, out, *operands, *outs)
            more = operands, fusion.scalars, outs
        prepared = memo.recall(key)
    except (RuntimeError, TypeError):  # a sparse tensor, say. The checks explain it better.
        _Request(a, b, out, out_dtype, config, fusion).checked()
        raise
    if prepared is None:
        prepared = _prepare(_Request(a, b, out, out_dtype, config, fusion))
        memo.remember(key, prepared)
    call = prepared.call
    if call is None or (out is not None and _clashes(prepared, a, b, out, fusion)):
        return _indirectly(_Request(a, b, out, out_dtype, config, fusion))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    results: list[torch.Tensor] = streams.current(a.get_device()).run(call, a, b, out, *more)
    return results


def planned_call(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, fusion: Fusion | None
) -> Call | None:
    """For a caller with a quicker way to look it up. None where only `product` will do."""
    return _prepare(_Request(a, b, None, out_dtype, None, fusion)).call


def bound_product(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, fusion: Fusion
) -> Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], list[torch.Tensor]]:
    """`product` into an op's own buffers, which overlap nothing, at less host time.

    The function that it returns takes tensors like the fusion's, and any `outs`.
    """
    out_dtype, call = None if out is None else out.dtype, None
    if a.is_cuda:
        key = memo.key((bound_product, fusion.form()), a, b, out, *fusion.tensors)
        if (call := memo.recall(key)) is None:
            call = _prepare(_Request(a, b, out, out_dtype, None, fusion)).call
            memo.remember(key, call)

    def run(tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if call is None:
            return product(a, b, out, out_dtype, None, fusion._replace(tensors=tensors, outs=outs))
        arguments = a, b, out, tensors, fusion.scalars, outs
        results: list[torch.Tensor] = streams.current(a.get_device()).run(call, *arguments)
        return results

    return run


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def _prepare(request: _Request) -> _Prepared:
    a, b, out, _, config, fusion = request
    results, card = request.checked(), planning.card_of(a)
    if a.numel() * b.numel() == 0 or (out is not None and out.shape != results[0][0]):
        return _Prepared(None, [])
    parts = planning.Parts(a, b, out, results, fusion)
    plan = outputs.can_address(parts.problem) and planning.fused_plan(parts.problem, config, card)
    if not plan:
        return _Prepared(None, [])
    call = Call(plan, results, parts)
    if out is None:
        return _Prepared(call, [])
    # An epilogue's input may be `out` itself: a warp reads each element before it writes it.
    inputs = fusion.tensors if fusion else ()
    clashes = [
        (
            range(1 - _reach(out), _reach(x)),
            0 <= index < len(inputs) and memo.key(None, x) == memo.key(None, out),
        )
        for index, x in enumerate((a, b, *(fusion.operands() if fusion else ())), start=-2)
    ]
    return _Prepared(call, [] if fusion and fusion.outs else clashes)


def _reach(tensor: torch.Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _clashes(
    prepared: _Prepared, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, fusion: Fusion | None
) -> bool:
    start = out.data_ptr()
    operands = (a, b, *fusion.operands()) if fusion else (a, b)
    for (distances, may_coincide), operand in zip(prepared.clashes, operands, strict=False):
        distance = start - operand.data_ptr()
        if distance in distances and not (may_coincide and distance == 0):
            return True
    return False


def _indirectly(request: _Request) -> list[torch.Tensor]:
    a, b, out, out_dtype, config, fusion = request
    if a.numel() * b.numel() == 0 or (fusion and fusion.recipe.quantization):
        return _unfused(request)
    if out is not None:
        fresh = fusion and fusion._replace(outs=(), delivery=STORE)
        return _delivered(product(a, b, None, out_dtype, config, fresh), out, fusion)
    # Only an epilogue's input is left to blame: its batch axes are too scattered.
    assert fusion is not None
    batch = request.checked()[0][0][:-2]
    dense = [x.expand(*batch, -1, -1).contiguous() if x.dim() > 2 else x for x in fusion.tensors]
    return product(a, b, None, out_dtype, config, fusion._replace(tensors=dense))


def _unfused(request: _Request) -> list[torch.Tensor]:
    """By the reference; or in fp32, with a kernel of its own to quantise that."""
    a, b, out, _, config, fusion = request
    results = request.checked()
    if fusion and fusion.recipe.quantization:
        unquantized = fusion._replace(recipe=fusion.recipe.unquantized())
        wide, *others = product(a, b, None, torch.float32, config, unquantized)
        data, scales = run_quantize(wide, fusion.recipe.quantization)
        others = [converted(x, dtype) for x, (_, dtype) in zip(others, results[1:-1], strict=True)]
        return _delivered([data, *others, scales], out, None)
    if a.numel() * b.numel() and (config is not None or a.is_meta):  # refuse what a GPU would
        problem = planning.Parts(a, b, None, results, fusion).problem
        planning.plan_for(problem, config, planning.card_of(a))
    return _delivered(reference(a, b, fusion, results), out, fusion)


def _delivered(
    results: list[torch.Tensor], out: torch.Tensor | None, fusion: Fusion | None
) -> list[torch.Tensor]:
    if out is not None and fusion and fusion.delivery == ADD:
        return [out.add_(results[0]), *results[1:]]
    outs = [] if out is None else [out, *(fusion.outs if fusion else ())]
    return [*map(deliver, results, outs), *results[len(outs) :]]
