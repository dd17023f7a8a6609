"""`grouped_mm`, and how each of its four forms becomes a product that the kernel knows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue, flatten, pieces_of
from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.checks import (
    check_broadcast,
    check_like,
    check_tensor,
    check_type,
    check_types,
)
from hopper_gemm.gemm.request import Operand
from hopper_gemm.ops.grouped import product
from hopper_gemm.ops.matmul.matmul import with_epilogue
from hopper_gemm.ops.pytorch.autocast import autocast
from hopper_gemm.ops.pytorch.dispatch import DIRECT, way_for
from hopper_gemm.ops.transpose import transpose
from hopper_gemm.plan.config import Config
from hopper_gemm.torch_private import is_any_autocast_enabled


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | Chain | None = None,
    config: Config | None = None,
) -> Any:
    """`F.grouped_mm`: a product for each group, with groups of any size, zero included.

    | `a` | `b` | the groups cut | result |
    |---|---|---|---|
    | (M, K) | (G, K, N) | the rows | (M, N) |
    | (M, K) | (K, N) | K | (G, M, N) |
    | (G, M, K) | (K, N) | the columns | (M, N) |
    | (G, M, K) | (G, K, N) | nothing, so there is no `offs` | (G, M, N) |

    Args:
        a, b: bf16, fp16, fp32 or FP8, with any strides.
        offs: each group's end, in int32, on the operands' device. What lies past the last one is
            zero in the result. On a GPU, offsets that fall or pass the end make it all NaN.
        bias: (N,); (G, N), with a row for each group; or anything that broadcasts to (G, M, N).
        out_dtype, epilogue, config: as for `matmul`. An epilogue's tensors broadcast to (G, M, N),
            and each element reads its own group's.
    """
    if isinstance(b, tuple | list):
        raise TypeError(
            "b is a pair. Pass one tensor, with the gates' columns and then the others."
        )
    check_types(a, b, None, out_dtype, config)
    check_form(a, b, offs)
    if is_any_autocast_enabled():
        a, b, bias = autocast(a), autocast(b), autocast(bias)
    if bias is not None:
        bias = shaped_bias(bias, a, offs)
    is_plain = epilogue is None and (bias is None or bias.shape[-2:-1] in ((), (1,)))
    if is_plain and a.dim() == 2:
        return product.plain(a, b, offs, bias, out_dtype, "" if config is None else str(config))
    return with_pieces(a, b, offs, (), pieces_for(bias, epilogue), out_dtype, config)


def check_form(a: Tensor, b: Tensor, offs: Tensor | None) -> None:
    for name, operand in (("a", a), ("b", b)):
        if operand.dim() not in (2, 3):
            raise RuntimeError(
                f"{name} is {tuple(operand.shape)}. Pass a matrix, or one for each group."
            )
    if a.dim() == b.dim() == 3:
        if offs is not None or a.shape[0] != b.shape[0]:
            raise RuntimeError(
                f"a is {tuple(a.shape)} and b is {tuple(b.shape)}, so each has a matrix for each "
                "group. Give them equally many, and pass no offs."
            )
        return
    if offs is None:
        raise RuntimeError("offs is None, but a matrix is to be cut. Pass each group's end.")
    _check_offsets(offs, a.device)
    name, stacked = ("a", a) if a.dim() == 3 else ("b", b)
    if stacked.dim() == 3 and stacked.shape[0] != offs.shape[0]:
        raise RuntimeError(
            f"offs has {offs.shape[0]} groups, and {name} has {stacked.shape[0]}. Give each group "
            "one end."
        )
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"a and b cannot be multiplied: a is {tuple(a.shape)} and b is {tuple(b.shape)}. Give "
            "a as many columns as b has rows; for weights, pass `w.mT`."
        )


def _check_offsets(offs: Tensor, device: torch.device) -> None:
    check_tensor("offs", offs)
    if offs.dim() != 1 or offs.dtype != torch.int32 or offs.device != device:
        raise RuntimeError(
            f"offs is {offs.dtype}, {tuple(offs.shape)}, on {offs.device}. Pass each group's end "
            f"in a vector of torch.int32 on {device}: sizes.cumsum(0, dtype=torch.int32)."
        )


def shaped_bias(bias: Tensor, a: Tensor, offs: Tensor | None) -> Tensor:
    """The bias, such that it broadcasts to (G, M, N)."""
    check_type("bias", bias)
    groups = a.shape[0] if offs is None else offs.shape[0]
    if bias.dim() == 2 and bias.shape[0] != 1 and bias.shape[0] != groups:
        raise RuntimeError(
            f"bias is {tuple(bias.shape)}. Give it a row for each of the {groups} groups; for one "
            "that differs from row to row, pass bias[None]."
        )
    return bias.unsqueeze(1) if bias.dim() == 2 else bias


def pieces_for(bias: Tensor | None, epilogue: Epilogue | Chain | None) -> list[Epilogue]:
    pieces: list[Epilogue] = [] if bias is None else [Bias(bias)]
    return pieces if epilogue is None else [*pieces, *pieces_of(epilogue)]


def with_pieces(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scales: Sequence[Tensor],
    pieces: Sequence[Epilogue],
    out_dtype: torch.dtype | None,
    config: Config | None,
    fast_accum: bool = False,
) -> Any:
    """A checked form with an epilogue, which may be empty. Only groups of rows take `scales`."""
    key, inputs, scalars = flatten(Chain(tuple(pieces)))
    if offs is None:
        epilogue = key, inputs, scalars
        return with_epilogue(Operand(a), Operand(b), epilogue, None, out_dtype, config, fast_accum)
    cuts_columns, text = a.dim() == 3, "" if config is None else str(config)
    if cuts_columns:
        a, b, inputs = as_rows(a, b, key, inputs)
    arguments = a, b, offs, inputs, list(scales), out_dtype, key, scalars, text, fast_accum
    if not key and not scales and not fast_accum:
        results = [product.plain(a, b, offs, None, out_dtype, text)]
    elif way_for(a, b, offs, *inputs, *scales) == DIRECT:
        results = engine.run(product.request_of(*arguments))
    else:
        results = product.fused(*arguments)
    if cuts_columns:
        results = [transpose(x) for x in results]
    return tuple(results) if len(results) > 1 else results[0]


def as_rows(
    a: Tensor, b: Tensor, key: str, inputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The operands and inputs of the transposed product, whose groups cut the rows."""
    if _has_axes(key):
        raise NotImplementedError(
            "epilogue tells rows from columns, and groups of columns are computed transposed. Use "
            "one that works element by element, or pass b.T and a.mT."
        )
    check_like("b", b, "a", a)  # while the names and the shapes are still the caller's
    for x in inputs:
        check_broadcast("the bias, or an epilogue's tensor,", x, (*a.shape[:2], b.shape[1]))
    return b.T, a.mT, [torch.atleast_2d(x).mT for x in inputs]


@torch.compiler.assume_constant_result
def _has_axes(key: str) -> bool:
    recipe = recipe_of(key)
    program, repeats = recipe.program, any(slot.repeats for slot in recipe.inputs)
    reads_places = program.reads_rows or program.reads_columns or program.run > 1
    return bool(program.is_gated or program.reductions or reads_places or repeats)
