"""FP8 training's recipes. Each quantises both operands of a GEMM just before it, from their own
values, so there is nothing to calibrate and no history to keep.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from hopper_gemm.gemm.request import Operand, Request
from hopper_gemm.plan.float8.blocks import WHOLE, Quantization

RECIPES = ("tile", "block", "row", "token")
DEFAULT_RECIPE = "token"  # a token shares no scale with another, so a causal model stays causal
# The blocks of `a`, and of `b.T`. A weight gradient has no weight among its operands.
_BLOCKS = {
    "tile": ((256, 256), (256, 256)),
    "block": ((1, 128), (128, 128)),
    "block, no weight": ((1, 128), (1, 128)),
    "row": ((1, WHOLE), (1, WHOLE)),
    "token": ((1, WHOLE), (1, WHOLE)),
}
# A weight's gradient sums over the tokens, so there a row is a feature. To measure one takes a pass
# over the whole matrix, which tiles do without.
_FOR_WEIGHT_GRADIENT = {"block": "block, no weight", "token": "tile"}


def check_recipe(name: str, recipe: object) -> None:
    if recipe not in RECIPES:
        raise ValueError(f"{name} is {recipe!r}. Use one of {', '.join(map(repr, RECIPES))}.")


def for_weight_gradient(recipe: str) -> str:
    """The recipe by which a layer with this one computes its weight's gradient."""
    return _FOR_WEIGHT_GRADIENT.get(recipe, recipe)


def quantize_operands(
    request: Request, quantize: Callable[[torch.Tensor, Quantization], Sequence[torch.Tensor]]
) -> Request:
    """An upright request of two matrices, with its FP8 recipe applied, if it has one.

    `quantize` gives a matrix's data and scales.
    """
    options = request.options
    if not options.float8:
        return request
    of_a, of_b = (Quantization(block, "float8_e4m3fn") for block in _BLOCKS[options.float8])

    def weight(operand: Operand) -> Operand:
        data, scales = quantize(operand.data.T, of_b)
        return Operand(data.T, scales.T, operand.partner and weight(operand.partner))

    data, scales = quantize(request.a.data, of_a)
    quantized = replace(request, a=Operand(data, scales), b=weight(request.b))
    return quantized.with_options(float8="", out_dtype=options.out_dtype or request.a.data.dtype)
