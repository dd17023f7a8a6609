"""PyTorch's product operators, and how a call of each becomes a request for the engine.

Only a call that PyTorch is sure to accept becomes one. Any other gets a reason and goes back, so
every error and warning is PyTorch's own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hopper_gemm.epilogues.add import Bias, Residual
from hopper_gemm.epilogues.base import key_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.epilogues.scale import Scale
from hopper_gemm.gemm.checks import DTYPE_NAMES, is_expanded
from hopper_gemm.gemm.request import NO_EPILOGUE, Operand, Options, Request
from hopper_gemm.ops.aten import rule
from hopper_gemm.torch_private import SCALED_MM

Tensor = torch.Tensor

EMPTY = "nothing to multiply"
UNUSUAL = "unusual or invalid arguments"
OUT = "out must be resized, or does not fit"
SUBCLASS = "a tensor subclass, or named axes"
SCALES = "an FP8 layout, scale or bias that we do not take"

_BIAS, _RESIDUAL, _SCALE = (recipe_of(key_of(kind)) for kind in (Bias, Residual, Scale))
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_FLOAT8_PAIRS = ((_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3))
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Overload(NamedTuple):
    """One overload of an operator in the namespace `aten`."""

    name: str
    rank: int  # of its operands
    first: int  # the place of `a` among its arguments; `b` is next
    translate: Callable[..., Request | str]  # takes the result's shape, and then the arguments

    def operands(self, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        return arguments[self.first], arguments[self.first + 1]

    def request(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Request | str:
        """The call as a request, or the reason to leave it to PyTorch."""
        a, b = self.operands(arguments)
        if a.dim() != self.rank or b.dim() != self.rank:
            return UNUSUAL
        (*batch, m, k), (*b_batch, b_k, n) = a.shape, b.shape
        if k != b_k or batch != b_batch:
            return UNUSUAL
        if reason := rule.why_slower(batch[0] if batch else 1, m, n, k):
            return reason
        if a.numel() == 0 or b.numel() == 0:
            return EMPTY
        shape = (*batch, m, n)
        request = self.translate(shape, *arguments, **keywords)
        if isinstance(request, str):
            return request
        tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
        return misfit(request, shape, tensors) or request


def misfit(request: Request, shape: tuple[int, ...], tensors: list[Tensor]) -> str | None:
    """What is amiss with a call's tensors, whichever the operator."""
    out, device = request.out, tensors[0].device
    if any(type(x) not in _PLAIN_TYPES or any(getattr(x, "names", ())) for x in tensors):
        return SUBCLASS
    if any(x.device != device for x in tensors):
        return UNUSUAL
    if out is None:
        return None
    fits = out.shape == shape and out.dtype == request.options.out_dtype and not is_expanded(out)
    return None if fits else OUT


def _product(
    shape: tuple[int, ...],
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Request | str:
    """`mm` and `bmm`."""
    if a.dtype not in DTYPE_NAMES:
        return f"operands in {a.dtype}"
    if b.dtype != a.dtype or out_dtype not in (None, a.dtype, torch.float32):
        return UNUSUAL
    return Request(Operand(a), Operand(b), Options(out_dtype=out_dtype or a.dtype), out)


def _sum(
    shape: tuple[int, ...],
    input: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Request | str:
    """`addmm` and `baddbmm`."""
    request = _product(shape, a, b, out_dtype, out=out)
    if isinstance(request, str):
        return request
    # With an `out_dtype`, what PyTorch broadcasts and converts differs between its releases.
    fits = _broadcasts(input, shape) if out_dtype is None else input.shape == shape
    if not fits or input.dtype != request.options.out_dtype:
        return UNUSUAL
    if not (_is_fp32_scalar(alpha) and _is_fp32_scalar(beta)):
        return UNUSUAL
    if alpha == 0:  # as in BLAS, the operands are then not read
        return EMPTY
    if beta == 0:  # and here `input` is not, so its NaNs do not spread
        recipe, request.scalars = (NO_EPILOGUE, []) if alpha == 1 else (_SCALE, [float(alpha)])
    elif alpha == beta == 1 and input.dim() == 1:  # a linear layer, whose kernel it shares
        recipe, request.inputs = _BIAS, [input]
    else:
        recipe, request.inputs, request.scalars = _RESIDUAL, [input], [float(alpha), float(beta)]
    request.options = request.options._replace(recipe=recipe)
    return request


def _sum_in_place(
    shape: tuple[int, ...], input: Tensor, a: Tensor, b: Tensor, **scalars: Any
) -> Request | str:
    """`addmm_` and `baddbmm_`."""
    return _sum(shape, input, a, b, out=input, **scalars)


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(own in (1, size) for own, size in pairs)


def _is_fp32_scalar(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= torch.finfo(torch.float32).max


def _scaled_product(
    shape: tuple[int, ...],
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Request | str:
    """`_scaled_mm`, within the limits that PyTorch sets on a Hopper card."""
    (m, n), k = shape, a.shape[1]
    if (a.dtype, b.dtype) not in _FLOAT8_PAIRS:
        return f"operands in {a.dtype} and {b.dtype}"
    if out_dtype not in DTYPE_NAMES or scale_result is not None:
        return "a result in FP8, or with a scale"
    if not (a.is_contiguous() and b.T.is_contiguous()) or k % 16 or n % 16:
        return SCALES
    if scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        return SCALES
    if bias is not None:
        fits = bias.shape == (n,) and bias.is_contiguous() and bias.dtype == out_dtype
        if not fits or out_dtype == torch.float32:
            return SCALES
    if scale_a.numel() != 1 or scale_b.numel() != 1:
        shapes, strides = (scale_a.shape, scale_b.shape), (scale_a.stride(), scale_b.stride())
        by_rows = shapes == ((m, 1), (1, n)) and scale_a.is_contiguous() and scale_b.is_contiguous()
        by_blocks = (
            shapes == ((m, k // 128), (k // 128, n // 128))
            and strides == ((1, m), (1, k // 128))
            and m % 4 == n % 128 == k % 512 == 0
            and bias is None
            and not use_fast_accum
        )
        if not (by_rows or by_blocks) or a.dtype != b.dtype or out_dtype != torch.bfloat16:
            return SCALES
    recipe, inputs = (NO_EPILOGUE, []) if bias is None else (_BIAS, [bias])
    options = Options(recipe, out_dtype, fast_accum=use_fast_accum)
    return Request(Operand(a, scale_a), Operand(b, scale_b), options, out, inputs)


def _family(name: str, rank: int, first: int, translate: Callable[..., Any]) -> list[Overload]:
    overload = functools.partial(Overload, rank=rank, first=first, translate=translate)
    return [overload(name + suffix) for suffix in ("", ".out", ".dtype", ".dtype_out")]


OVERLOADS = [
    *_family("mm", 2, 0, _product),
    *_family("bmm", 3, 0, _product),
    *_family("addmm", 2, 1, _sum),
    *_family("baddbmm", 3, 1, _sum),
    Overload("addmm_", 2, 1, _sum_in_place),
    Overload("baddbmm_", 3, 1, _sum_in_place),
    Overload(SCALED_MM, 2, 0, _scaled_product),
    Overload(f"{SCALED_MM}.out", 2, 0, _scaled_product),
]
