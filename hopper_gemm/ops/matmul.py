"""`matmul`."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm.checks import check_out, check_types, split_pair
from hopper_gemm.gemm.engine import deliver, product
from hopper_gemm.gemm.request import Fusion
from hopper_gemm.ops.dispatch import autocast, is_plain, needs_grad
from hopper_gemm.ops.fused import fused
from hopper_gemm.ops.mm import mm
from hopper_gemm.plan.config import Config


def matmul(
    a: torch.Tensor,
    b: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | Chain | None = None,
    config: Config | None = None,
) -> Any:
    """`torch.matmul` for bf16, fp16, fp32 and FP8 tensors, accumulated in fp32.

    Args:
        a, b: vectors, matrices or batches of them, with any strides. Batches broadcast. For a
            gated epilogue `b` has the gates' columns and then their partners', or is such a pair.
        out: where to write the result. It may have any strides, and may overlap an input.
        out_dtype: the result's dtype, by default that of `a`, or bf16 for FP8. FP8 saturates.
        epilogue: what to do to the sums before they are rounded; see `hopper_gemm.epilogues`.
        config: how to run the GEMM. By default the planner chooses.

    Returns:
        The result; or, where the epilogue has further outputs, a tuple that starts with it.
    """
    up = None
    if epilogue is not None:
        b, up = split_pair("b", b)
    b = check_types(a, b, out, out_dtype, config)
    if out is None and torch._C._is_any_autocast_enabled():
        a, b, up = autocast(a), autocast(b), autocast(up)
    if epilogue is not None:
        return with_epilogue(a, b, up, out, out_dtype, epilogue, config, [], False)
    if not needs_grad(a, b, out) and is_plain(a, b, out):
        return product(a, b, out, out_dtype, config)[0]
    _check_differentiable(out, a, b)
    return _into(mm(a, b, out_dtype, "" if config is None else str(config), ""), out)


def with_epilogue(
    a: torch.Tensor,
    b: torch.Tensor,
    up: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    epilogue: Epilogue | Chain,
    config: Config | None,
    scales: list[torch.Tensor],
    fast_accum: bool,
) -> Any:
    key, tensors, scalars = flatten(epilogue)
    operands = a, b, up, *tensors, *scales
    if not needs_grad(out, *operands) and is_plain(out, *operands):
        fusion = Fusion(recipe_of(key), tensors, scalars, up, fast_accum=fast_accum)
        fusion = fusion.with_scales(a, b, scales) if scales else fusion
        result, *others = product(a, b, out, out_dtype, config, fusion)
    else:
        _check_differentiable(out, *operands)
        text = "" if config is None else str(config)
        result, *others = fused(
            a, b, up, tensors, scales, out_dtype, key, scalars, text, fast_accum
        )
        result = _into(result, out)
    return (result, *others) if others else result


def _check_differentiable(out: torch.Tensor | None, *operands: torch.Tensor | None) -> None:
    if out is not None and needs_grad(out, *operands):
        raise RuntimeError(
            "out= cannot be differentiated, but an argument requires grad. Drop out, or call "
            "under torch.no_grad()."
        )


def _into(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    check_out(out, tuple(result.shape), result.dtype, result.device)
    return deliver(result, out)
