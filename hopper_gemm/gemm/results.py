"""Checks a request, and says what its results are."""

from typing import NamedTuple

import torch

from hopper_gemm.epilogues.quantize import FLOAT8_NAMES, new_scales
from hopper_gemm.gemm import groups, unpacking
from hopper_gemm.gemm.checks import (
    check_broadcast,
    check_dtypes,
    check_like,
    check_out,
    check_product,
    check_values,
)
from hopper_gemm.gemm.request import NO_EPILOGUE, Request, Sections
from hopper_gemm.gemm.scales import scaled_operands
from hopper_gemm.plan.float8.blocks import Quantization, scales_shape
from hopper_gemm.plan.gemm.planner import runs_in_a_tile
from hopper_gemm.plan.program import FULL, SCALES


class Result(NamedTuple):
    """One output of a request."""

    kind: str  # FULL, SCALES or a reduction
    shape: tuple[int, ...]
    dtype: torch.dtype

    def new(self, like: torch.Tensor) -> torch.Tensor:
        """An empty tensor on the device of `like`, laid out as the engine returns this output."""
        if self.kind == SCALES:
            return new_scales(like, self.shape)
        return like.new_empty(self.shape, dtype=self.dtype)


def check(request: Request) -> list[Result]:
    """Raises unless the request is sound. Returns its result, then the epilogue's other outputs."""
    if request.options.check is not None:
        request.options.check(request)
    request = unpacking.as_if_dense(request).upright()
    a, options = request.a.data, request.options
    if request.offs is None:
        shape, dtype = check_product(a, request.b.data, options.out_dtype, options.config)
    else:
        dtype = check_dtypes(a, request.b.data, options.out_dtype, options.config)
        shape = groups.product_shape(request)
    if request.sections is not None:
        shape = _with_sections(request, request.sections)
    results = [Result(FULL, shape, dtype)]
    if options.recipe is not NO_EPILOGUE or request.b.partner is not None:
        results = _through_epilogue(request, results[0])
    scaled_operands(request)
    if request.out is not None:
        check_out(request.out, results[0].shape, results[0].dtype, a.device)
    return results


def _with_sections(request: Request, sections: Sections) -> tuple[int, int]:
    """The shape of the product with all of its stack."""
    a, b = request.a.data, request.b.data
    cols = sum(check_product(a, x, None)[0][1] for x in (b, *sections.stack))
    for left, right in sections.terms:
        check_like("a further term", left, "a", a)
        shape, wanted = (
            check_product(left, right, None)[0],
            (a.shape[0], cols * len(request.b.parts())),
        )
        if shape != wanted:
            raise RuntimeError(f"a further term gives {shape}. Make it give {wanted}.")
    return a.shape[0], cols


def _through_epilogue(request: Request, product: Result) -> list[Result]:
    a, recipe = request.a.data, request.options.recipe
    if a.dim() < 2 or request.b.data.dim() < 2:
        raise RuntimeError("an epilogue needs matrices, and a or b is a vector. Unsqueeze it.")
    rows, cols = product.shape[:-1], _gated_cols(request, product.shape[-1])
    # Groups of rows share one result, but each may have inputs of its own.
    of_groups = () if request.offs is None else request.b.data.shape[:-2]
    for slot, tensor in zip(recipe.inputs, request.inputs, strict=True):
        check_values(slot.name, tensor, a.device)
        width = 2 * cols if slot.is_wide else cols
        if slot.repeats:
            width = tensor.shape[-1] if tensor.dim() else 1
            _check_run(f"{slot.name} repeats in", width, cols, recipe.is_gated)
        check_broadcast(slot.name, tensor, (*of_groups, *rows, width))
    for distance in recipe.program.distances:
        _check_run("the epilogue has partners in", 2 * distance, cols, recipe.is_gated, pairs=True)
    for width in recipe.program.widths:
        _check_run("the epilogue takes means over", width, cols, recipe.is_gated)
    results = []
    for kind, is_wide, _, dtype in recipe.outputs:
        width = 2 * cols if is_wide else cols
        if kind == FULL:
            results.append(Result(kind, (*rows, width), dtype or product.dtype))
        elif kind != SCALES:
            results.append(
                Result(kind, rows if kind.startswith("row") else (width,), torch.float32)
            )
    return _quantized(results, recipe.quantization) if recipe.quantization else results


def _check_run(what: str, run: int, cols: int, is_gated: bool, pairs: bool = False) -> None:
    runs = runs_in_a_tile(is_gated, pairs)
    if run not in runs or cols % run:
        raise RuntimeError(
            f"{what} runs of {run} columns, and the result has {cols}. Use runs that divide it, of "
            f"{', '.join(map(str, runs))} columns."
        )


def _gated_cols(request: Request, cols: int) -> int:
    """The result's columns, where those of `b` are `cols`."""
    b, is_gated = request.b.data, request.options.recipe.is_gated
    if request.b.partner is not None:
        up = request.b.partner.data
        check_like("up", up, "gate", b)
        if not is_gated or up.shape != b.shape or up.dtype != b.dtype:
            raise RuntimeError(
                f"a pair of weights, here {tuple(b.shape)} and {tuple(up.shape)}, needs one shape, "
                "one dtype and a gated epilogue. Otherwise pass a single weight."
            )
        return cols
    if is_gated and cols % 2:
        raise RuntimeError(
            f"a gated epilogue halves the columns, and the weight gives {cols}. Concatenate "
            "the gate's weight and the up weight, or pass them as a pair."
        )
    return cols // 2 if is_gated else cols


def _quantized(results: list[Result], form: Quantization) -> list[Result]:
    (_, shape, out_dtype), *others = results
    if len(shape) != 2:
        raise RuntimeError(f"Quantize needs a matrix, and the product is {shape}. Flatten a.")
    if FLOAT8_NAMES.get(out_dtype, form.dtype) != form.dtype:
        raise RuntimeError(f"out_dtype is {out_dtype}, unlike Quantize's. Pass that as its dtype.")
    scales = Result(SCALES, scales_shape(shape, form.block), torch.float32)
    return [Result(FULL, shape, getattr(torch, form.dtype)), *others, scales]
