"""FP8 and its scales: the epilogue that writes them, and what they mean in plain PyTorch."""

from typing import Any

import torch

from hopper_gemm.epilogues.base import Epilogue
from hopper_gemm.plan.dtypes import FLOAT8_MAX
from hopper_gemm.plan.float8.blocks import (
    LARGEST_ABSMAX,
    OPERAND_BLOCKS,
    SMALLEST_SCALE,
    WHOLE,
    Block,
    Quantization,
    scales_shape,
)

FLOAT8_NAMES = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
KEY_PREFIX = "quantize:"
_BLOCKS = (*OPERAND_BLOCKS, (WHOLE, 1), (128, 1))


class Quantize(Epilogue):
    """Ends a chain: the result is FP8, and its scales come last, as from `hopper_gemm.quantize`."""

    def __init__(
        self,
        block: tuple[int | None, int | None] | None = (1, 128),
        dtype: torch.dtype = torch.float8_e4m3fn,
    ) -> None:
        (rows, cols), name = quantization(block, dtype)
        self._key = f"{KEY_PREFIX}{rows}:{cols}:{name}"  # type: ignore[misc]


def parse_key(key: str) -> Quantization:
    rows, cols, dtype = key.removeprefix(KEY_PREFIX).split(":")
    return Quantization((int(rows), int(cols)), dtype)


def quantization(block: Any, dtype: Any, shape: tuple[int, ...] = (0, 0)) -> Quantization:
    """The form that a user's arguments name. A side of None, or the matrix's own, is the whole."""
    if dtype not in tuple(FLOAT8_NAMES):
        raise ValueError(f"dtype is {dtype}. Use torch.float8_e4m3fn or torch.float8_e5m2.")
    sides = (None, None) if block is None else block
    if isinstance(sides, tuple | list) and len(sides) == 2:
        wanted = tuple(WHOLE if side is None else side for side in sides)
        for known in _BLOCKS:
            if wanted == known:
                return Quantization(known, FLOAT8_NAMES[dtype])
        for known in _BLOCKS:
            if all(
                x == y or (y == WHOLE and x == n)
                for x, y, n in zip(wanted, known, shape, strict=True)
            ):
                return Quantization(known, FLOAT8_NAMES[dtype])
    raise ValueError(
        f"block is {block!r}. Use (1, 128), (128, 1), (128, 128) or (256, 256); (1, None) for each "
        "row, (None, 1) for each column, or None for the whole tensor."
    )


def reference(x: torch.Tensor, form: Quantization) -> list[torch.Tensor]:
    """Quantises in plain PyTorch, to the data and the scales. The kernels give the same bits."""
    x, (down, across) = x.float(), scales_shape(x.shape, form.block)
    rows, cols = (min(side, max(size, 1)) for side, size in zip(form.block, x.shape, strict=True))
    sizes = x.new_zeros(down * rows, across * cols)
    sizes[: x.shape[0], : x.shape[1]] = x.abs().nan_to_num(0, LARGEST_ABSMAX)
    absmax = sizes.view(down, rows, across, cols).amax((1, 3))
    scales = (absmax * (1 / FLOAT8_MAX[form.dtype])).clamp(min=SMALLEST_SCALE)
    data = x * spread(scales.reciprocal(), form.block, x.shape)
    return [converted(data, getattr(torch, form.dtype)), new_scales(x, scales.shape).copy_(scales)]


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy. FP8 saturates, where PyTorch's own conversion gives NaN or Inf."""
    if dtype in FLOAT8_NAMES:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


def spread(scales: torch.Tensor, block: Block, shape: tuple[int, ...]) -> torch.Tensor:
    """Each element's scale."""
    rows, cols = (
        torch.arange(size, device=scales.device) // side
        for size, side in zip(shape, block, strict=True)
    )
    return scales[..., rows, :][..., cols]


def new_scales(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """An empty matrix of scales. It is column-major, since a GEMM reads a K step's together."""
    return like.new_empty_strided(shape, (1, shape[0]), dtype=torch.float32)
