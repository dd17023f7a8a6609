"""FP8 training. A recipe quantises both operands of each GEMM just before it, from their own
values, so there is nothing to calibrate and no history to keep.
"""

import torch

from hopper_gemm.epilogues.recipe import recipe_of
from hopper_gemm.gemm.engine import product
from hopper_gemm.gemm.request import Fusion, signature
from hopper_gemm.ops.quantize import run_quantize
from hopper_gemm.plan.float8.blocks import WHOLE, Quantization

RECIPES = ("tile", "block", "row")
DEFAULT_RECIPE = "row"  # a token shares no scale with another, so a causal model stays causal
# The blocks of `a`, and of `b.T`. A weight gradient has no weight among its operands.
_BLOCKS = {
    "tile": ((256, 256), (256, 256)),
    "block": ((1, 128), (128, 128)),
    "block, no weight": ((1, 128), (1, 128)),
    "row": ((1, WHOLE), (1, WHOLE)),
}


def check_recipe(name: str, recipe: object) -> None:
    if recipe not in RECIPES:
        raise ValueError(f"{name} is {recipe!r}. Use one of {', '.join(map(repr, RECIPES))}.")


def for_weight_gradient(recipe: str) -> str:
    return "block, no weight" if recipe == "block" else recipe


def product_in(
    recipe: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    fusion: Fusion | None = None,
) -> list[torch.Tensor]:
    """`product` of two matrices by way of FP8; or, where the recipe is "", as they are."""
    if not recipe:
        return product(a, b, out, out_dtype, None, fusion)
    _, out_dtype = signature(a, b, out_dtype, None, fusion)[0]
    fusion = fusion or Fusion(recipe_of(""))
    a_form, b_form = (Quantization(block, "float8_e4m3fn") for block in _BLOCKS[recipe])
    a, scale_a = run_quantize(a, a_form)
    weights = [run_quantize(x.T, b_form) for x in (b, fusion.up) if x is not None]
    (b, *up), scales_b = ([x.T for x in group] for group in zip(*weights, strict=True))
    fusion = fusion._replace(up=up[0] if up else None).with_scales(a, b, [scale_a, *scales_b])
    return product(a, b, out, out_dtype, None, fusion)
