"""`matmul`."""

from collections.abc import Sequence
from typing import Any

import torch

from hopper_gemm.epilogues.base import Chain, Epilogue, flatten
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.checks import check_out, check_types, split_pair
from hopper_gemm.gemm.request import DEFAULT_OPTIONS, NO_EPILOGUE, Operand, Options, Request
from hopper_gemm.ops.matmul.fused import fused
from hopper_gemm.ops.matmul.plain import mm
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import DIRECT, needs_grad, way_for
from hopper_gemm.plan.config import Config
from hopper_gemm.torch_private import is_any_autocast_enabled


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
    if out is None and is_any_autocast_enabled():
        a, b, up = autocast(a), autocast(b), autocast(up)
    if epilogue is not None:
        weight = Operand(b, partner=None if up is None else Operand(up))
        return with_epilogue(Operand(a), weight, flatten(epilogue), out, out_dtype, config)
    if way_for(a, b, out) == DIRECT:
        options = DEFAULT_OPTIONS
        if out_dtype is not None or config is not None:
            options = Options(NO_EPILOGUE, out_dtype, config)
        return engine.run(Request(Operand(a), Operand(b), options, out))[0]
    _check_differentiable(out, a, b)
    return _into(mm(a, b, out_dtype, "" if config is None else str(config), ""), out)


def with_epilogue(
    a: Operand,
    b: Operand,
    epilogue: tuple[str, Sequence[torch.Tensor], Sequence[float]],
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    config: Config | None,
    fast_accum: bool = False,
) -> Any:
    """A product of operands that may have scales, with a flattened epilogue that may be empty."""
    key, inputs, scalars = epilogue
    up, up_scales = (None, None) if b.partner is None else (b.partner.data, b.partner.scales)
    tensors = a.data, a.scales, b.data, b.scales, up, up_scales, *inputs
    if way_for(out, *tensors) == DIRECT:
        options = Options(recipe_of(key), out_dtype, config, fast_accum=fast_accum)
        results = engine.run(Request(a, b, options, out, inputs, scalars))
    else:
        _check_differentiable(out, *tensors)
        scales = [x for x in (a.scales, b.scales, up_scales) if x is not None]
        text = "" if config is None else str(config)
        result, *others = fused(
            a.data, b.data, up, inputs, scales, out_dtype, key, scalars, text, fast_accum
        )
        results = [_into(result, out), *others]
    return tuple(results) if len(results) > 1 else results[0]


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
    return engine.deliver(result, out)
