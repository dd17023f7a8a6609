"""Computes a product of plain tensors, below autograd and the dispatcher.

The first call with given shapes, strides and settings is checked and planned. Later ones look the
result up and launch, which is what keeps a warm call as cheap as `torch.mm`.
"""

import math
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.scale_cast import ScaleCast
from hopper_gemm.ops import planning
from hopper_gemm.ops.checks import check_out, check_product
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.spec import TMA_ALIGNMENT
from hopper_gemm.plan.staging import kernel_layout
from hopper_gemm.runtime import gpu
from hopper_gemm.runtime.launch import BoundGemm

_MAX_REMEMBERED = 8192


class _Call(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    gemm: BoundGemm | None  # None where no kernel can, or need, write the output
    reach: tuple[int, ...]  # bytes from the first element to the end of a, b and any `out`


_calls: dict[tuple[object, ...], _Call] = {}


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    alpha: float,
    config: Config | None,
) -> torch.Tensor:
    if not a.is_cuda:
        return _reference(a, b, out, out_dtype, alpha, config)
    device = a.get_device()
    a_start, b_start = a.data_ptr(), b.data_ptr()
    key = (
        (a.shape, a.stride(), a.dtype, device, a_start % TMA_ALIGNMENT),
        (b.shape, b.stride(), b.dtype, b.get_device(), b_start % TMA_ALIGNMENT),
        out is not None
        and (out.shape, out.stride(), out.dtype, out.get_device(), out.data_ptr() % TMA_ALIGNMENT),
        (out_dtype, alpha == 1, config, planning.settings(a.dtype)),
    )
    call = _calls.get(key)
    if call is None:
        if len(_calls) >= _MAX_REMEMBERED:
            _calls.clear()
        call = _calls[key] = _prepare(a, b, out, out_dtype, alpha != 1, config)
    if out is None:
        if call.gemm is None:
            return a.new_zeros(call.shape, dtype=call.dtype)
    elif call.gemm is None or _overlaps(call.reach, a_start, b_start, out.data_ptr()):
        return deliver(product(a, b, None, out_dtype, alpha, config), out)
    else:
        torch.autograd.graph.increment_version(out)
    result: torch.Tensor = gpu.run_on(device, call.gemm, a_start, b_start, out, alpha)
    return result


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def forget() -> None:
    """Has every later call planned again, as after a change to the tuning file."""
    _calls.clear()


def _prepare(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    scales: bool,
    config: Config | None,
) -> _Call:
    shape, dtype = check_product(a, b, out_dtype, config)
    card = planning.card_of(a)
    if out is not None:
        check_out(out, shape, dtype, a.device)
    if math.prod(shape) * a.shape[-1] == 0 or (out is not None and out.shape != shape):
        return _Call(shape, dtype, None, ())
    problem = planning.problem_of(a, b, dtype, out)
    if kernel_layout(problem.out.layout) is None:
        return _Call(shape, dtype, None, ())
    gemm = BoundGemm(planning.plan_for(problem, config, card), scales, shape, a.get_device())
    return _Call(shape, dtype, gemm, tuple(_reach(x) for x in (a, b, out) if x is not None))


def _reach(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _overlaps(reach: tuple[int, ...], a: int, b: int, out: int) -> bool:
    out_end = out + reach[2]
    return (a < out_end and out < a + reach[0]) or (b < out_end and out < b + reach[1])


def _reference(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    alpha: float,
    config: Config | None,
) -> torch.Tensor:
    """The same checks and meaning in plain PyTorch, for the CPU."""
    shape, dtype = check_product(a, b, out_dtype, config)
    if out is not None:
        check_out(out, shape, dtype, a.device)
    if math.prod(shape) * a.shape[-1] and (config is not None or a.is_meta):
        planning.plan_for(planning.problem_of(a, b, dtype), config, planning.card_of(a))
    with torch.autocast("cpu", enabled=False):
        result = ScaleCast.reference(a.float() @ b.float(), alpha, dtype).contiguous()
    return result if out is None else deliver(result, out)
