"""A product with an epilogue: its arguments, their checks, and its meaning in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.recipe import Recipe
from hopper_gemm.ops.checks import check_broadcast, check_like, check_product, check_values
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.program import FULL

Signature = list[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each output


class Fusion(NamedTuple):
    recipe: Recipe
    tensors: Sequence[torch.Tensor] = ()
    scalars: Sequence[float] = ()
    up: torch.Tensor | None = None  # the second weight of a gated epilogue, where it has two
    outs: Sequence[torch.Tensor] = ()  # where the further matrices go; unchecked, so internal

    def form(self) -> object:
        """What its plan depends on, apart from its tensors."""
        return self.recipe, self.up is None

    def operands(self) -> Sequence[torch.Tensor]:
        return self.tensors if self.up is None else (*self.tensors, self.up)


def signature(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype | None,
    config: Config | None,
    fusion: Fusion | None,
) -> Signature:
    """Checks the arguments, and returns what they give."""
    shape, dtype = check_product(a, b, out_dtype, config)
    if fusion is None:
        return [(shape, dtype)]
    recipe, up = fusion.recipe, fusion.up
    if a.dim() < 2 or b.dim() < 2:
        raise RuntimeError("an epilogue needs matrices, and a or b is a vector. Unsqueeze it.")
    rows, cols = shape[:-1], shape[-1]
    if up is not None:
        check_like("up", up, "gate", b)
        if not recipe.is_gated or up.shape != b.shape:
            raise RuntimeError(
                f"a pair of weights, here {tuple(b.shape)} and {tuple(up.shape)}, needs one shape "
                "and a gated epilogue. Otherwise pass a single weight."
            )
    elif recipe.is_gated:
        if cols % 2:
            raise RuntimeError(
                f"a gated epilogue halves the columns, and the weight gives {cols}. Concatenate "
                "the gate's weight and the up weight, or pass them as a pair."
            )
        cols //= 2
    for (name, is_wide), tensor in zip(recipe.inputs, fusion.tensors, strict=True):
        check_values(name, tensor, a.device)
        check_broadcast(name, tensor, (*rows, cols * (1 + is_wide)))
    outputs: Signature = []
    for kind, is_wide in recipe.outputs:
        width = cols * (1 + is_wide)
        if kind == FULL:
            outputs.append(((*rows, width), dtype))
        else:
            outputs.append((rows if kind.startswith("row") else (width,), torch.float32))
    return outputs


def reference(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion | None, outputs: Signature
) -> list[torch.Tensor]:
    """For the CPU; and on a GPU for empty operands, where nothing is multiplied."""
    if fusion is not None and fusion.up is not None:
        b = torch.cat([b, fusion.up], -1)
    with torch.autocast("cpu", enabled=False):
        if a.is_cuda:
            results = [a.new_zeros(check_product(a, b, None)[0], dtype=torch.float32)]
        else:
            results = [a.float() @ b.float()]
        if fusion is not None:
            results = fusion.recipe.reference(results[0], fusion.tensors, fusion.scalars)
    return [
        a.new_empty(shape, dtype=dtype).copy_(result)
        for result, (shape, dtype) in zip(results, outputs, strict=True)
    ]
