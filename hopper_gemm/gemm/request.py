"""A product with an epilogue: its arguments, their checks, and its meaning in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopper_gemm.epilogues.base import KEY_SEPARATOR, key_of
from hopper_gemm.epilogues.quantize import FLOAT8_NAMES, converted, new_scales
from hopper_gemm.epilogues.recipe import Recipe, join, recipe_of
from hopper_gemm.epilogues.scale import ColumnScale
from hopper_gemm.gemm.checks import check_broadcast, check_like, check_product, check_values
from hopper_gemm.gemm.scales import Scaled
from hopper_gemm.ops.options import limits
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.float8.blocks import Quantization, scales_shape
from hopper_gemm.plan.gemm.problem import product_shape
from hopper_gemm.plan.program import FULL, SCALES, STORE

Signature = list[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each output


class Fusion(NamedTuple):
    recipe: Recipe
    tensors: Sequence[torch.Tensor] = ()
    scalars: Sequence[float] = ()
    up: torch.Tensor | None = None  # the second weight of a gated epilogue, where it has two
    outs: Sequence[torch.Tensor] = ()  # where the further outputs go; unchecked, so internal
    scales: Sequence[torch.Tensor] = ()  # for the mainloop: of `a`, of `b` and of any `up`
    fast_accum: bool = False
    delivery: str = STORE
    keeps_partials: bool = False  # a reduction comes back as its partial results, along axis 0
    saves_memory: bool = False

    def form(self) -> object:
        """What its plan depends on, apart from its tensors."""
        choices = self.fast_accum, self.delivery, self.keeps_partials, self.saves_memory
        return self.recipe, self.up is None, len(self.scales), choices

    def operands(self) -> Sequence[torch.Tensor]:
        return (*self.tensors, *self.scales, *(() if self.up is None else (self.up,)))

    def scaled(self, a: torch.Tensor, b: torch.Tensor) -> list[Scaled]:
        operands = [a, b] if self.up is None else [a, b, self.up]
        scaled = list(map(Scaled.of, "abb", operands, self.scales))
        if scaled and scaled[1].block[1] != scaled[-1].block[1]:
            raise RuntimeError("scale_b is a pair of two kinds. Quantise both weights alike.")
        return scaled

    def with_scales(
        self, a: torch.Tensor, b: torch.Tensor, scales: Sequence[torch.Tensor]
    ) -> "Fusion":
        """Puts FP8 operands' scales at the head of the epilogue, or else into the mainloop."""
        in_mainloop = self._replace(scales=scales)
        scaled = in_mainloop.scaled(a, b)
        if not scaled or not all(x.fits_an_epilogue() for x in scaled):
            return in_mainloop
        rows, cols = scaled[0].scales, scaled[1].scales.T
        if self.up is not None:
            cols = join([x.scales.T.expand(1, b.shape[1]) for x in scaled[1:]])
        key = key_of(ColumnScale, ColumnScale) + KEY_SEPARATOR + self.recipe.key
        return self._replace(recipe=recipe_of(key), tensors=[rows, cols, *self.tensors])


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
        if not recipe.is_gated or up.shape != b.shape or up.dtype != b.dtype:
            raise RuntimeError(
                f"a pair of weights, here {tuple(b.shape)} and {tuple(up.shape)}, needs one shape, "
                "one dtype and a gated epilogue. Otherwise pass a single weight."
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
        elif kind != SCALES:
            outputs.append((rows if kind.startswith("row") else (width,), torch.float32))
    return _quantized(outputs, recipe.quantization) if recipe.quantization else outputs


def stand_ins(like: torch.Tensor, recipe: Recipe, outputs: Signature) -> list[torch.Tensor]:
    """Tensors with the outputs' shapes and strides."""
    return [
        new_scales(like, shape) if slot.name == SCALES else like.new_empty(shape, dtype=dtype)
        for slot, (shape, dtype) in zip(recipe.outputs, outputs, strict=True)
    ]


def _quantized(outputs: Signature, form: Quantization) -> Signature:
    (shape, out_dtype), *others = outputs
    if len(shape) != 2:
        raise RuntimeError(f"Quantize needs a matrix, and the product is {shape}. Flatten a.")
    if FLOAT8_NAMES.get(out_dtype, form.dtype) != form.dtype:
        raise RuntimeError(f"out_dtype is {out_dtype}, unlike Quantize's. Pass that as its dtype.")
    scales = scales_shape(shape, form.block), torch.float32
    return [(shape, getattr(torch, form.dtype)), *others, scales]


def reference(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion | None, outputs: Signature
) -> list[torch.Tensor]:
    """For the CPU; and on a GPU for empty operands, where nothing is multiplied."""
    operands = [a, b] if fusion is None or fusion.up is None else [a, b, fusion.up]
    if fusion is not None and fusion.scales:
        left, *rights = (x.dequantized() for x in fusion.scaled(a, b))
        operands = [left, *(right.T for right in rights)]
    a, b = operands[0].float(), join([x.float() for x in operands[1:]])
    with torch.autocast("cpu", enabled=False):
        if a.is_cuda or (a.is_cpu and limits().batch_invariant):
            results = [_summed_in_order(a, b)]
        else:
            results = [a @ b]
        if fusion is not None:
            results = fusion.recipe.reference(results[0], fusion.tensors, fusion.scalars)
    if fusion is not None and fusion.keeps_partials:
        results[1:] = [result[None] for result in results[1:]]
    return [converted(result, dtype) for result, (_, dtype) in zip(results, outputs, strict=True)]


def _summed_in_order(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` in float64, one step of K at a time. BLAS would choose its order by the sizes.

    The result stays in float64 for the epilogue, since PyTorch's fp32 activations round the last
    elements of a tensor differently from the others.
    """
    shape = check_product(a, b, None)[0]
    a, b = torch.atleast_2d(a).double(), (b if b.dim() > 1 else b.unsqueeze(1)).double()
    sums = a.new_zeros(product_shape(a.shape, b.shape))
    for k in range(a.shape[-1] if sums.numel() else 0):
        sums.addcmul_(a[..., k, None], b[..., k, None, :])  # each product is exact
    return sums.view(shape)
