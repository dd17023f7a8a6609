"""How a call of PyTorch's grouped product becomes a request, if it is valid and fast in ours."""

import torch

from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.ops.aten import rule
from hopper_gemm.ops.aten.overloads import EMPTY, UNUSUAL, misfit
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.plan.integers import round_up

Tensor = torch.Tensor

FORM = "groups that cut neither the rows nor K"
LAYOUT = "grouped operands that we would have to copy"

_MAX_GROUPS = 1023  # PyTorch's kernel refuses more


def request_of(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Request | str:
    """The call as a request, or the reason to leave it to PyTorch."""
    if a.dim() == 3:
        return FORM
    if offs is None or bias is not None or not _is_valid(a, b, offs, out_dtype):
        return UNUSUAL
    if a.dtype not in (torch.bfloat16, torch.float16):  # ours would split every group's fp32
        return f"operands in {a.dtype}"
    if rule.is_small(1, a.shape[0], b.shape[-1], a.shape[1]):
        return rule.SMALL
    if 0 in (a.numel(), b.numel(), offs.numel()):
        return EMPTY
    request = Request(Operand(a), Operand(b), Options(out_dtype=a.dtype), offs=offs)
    if reason := misfit(request, (), [a, b, offs]):
        return reason
    # A group may start on any line of an operand, but not within one.
    if b.dim() == 3:
        is_direct = _has_aligned_rows(a) and (_has_aligned_rows(b) or _has_aligned_rows(b.mT))
    else:
        is_direct = _has_aligned_rows(a.T) and _has_aligned_rows(b)
    return request if is_direct else LAYOUT


def with_pytorchs_strides(result: Tensor) -> Tensor:
    """PyTorch pads each row to 16 bytes, and compiled code relies on that."""
    *_, rows, cols = result.shape
    pitch = round_up(cols, TMA_ALIGNMENT // result.element_size())
    strides = (rows * pitch, pitch, 1)[-result.dim() :]
    if result.stride() == strides:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _is_valid(a: Tensor, b: Tensor, offs: Tensor, out_dtype: torch.dtype | None) -> bool:
    if a.dim() != 2 or b.dim() not in (2, 3) or a.shape[1] != b.shape[-2]:
        return False
    if offs.dim() != 1 or offs.dtype != torch.int32 or not offs.is_contiguous():
        return False
    fits = b.shape[:-2] in ((), offs.shape) and len(offs) <= _MAX_GROUPS
    return fits and b.dtype == a.dtype and out_dtype in (None, a.dtype)


def _has_aligned_rows(x: Tensor) -> bool:
    *outer, step = x.stride()
    places = [x.data_ptr(), *(stride * x.element_size() for stride in outer)]
    return step == 1 and outer[-1] >= x.shape[-1] and not any(at % TMA_ALIGNMENT for at in places)
