"""Checks of what a packed weight is made from. A meta tensor has no values to check."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.checks import check_tensor
from hopper_gemm.plan.packed.packing import GROUP_STEP, Packing

FLOAT_SCALES = (torch.bfloat16, torch.float16, torch.float32)
DAMAGED = "The checkpoint is damaged: download or save it again."


def packing_for(format: str, group_size: int, depth: int) -> Packing:
    """A `group_size` of -1, or of K or more, is a whole row."""
    if not isinstance(group_size, int) or isinstance(group_size, bool):
        raise TypeError(f"group_size is {group_size!r}. Pass an int, or None.")
    size = depth if group_size == -1 else min(group_size, depth)
    if (group_size < 1 and group_size != -1) or (size < depth and size % GROUP_STEP):
        raise ValueError(
            f"group_size is {group_size}. Quantise in groups of a multiple of {GROUP_STEP}, or "
            "with -1 in whole rows."
        )
    form = FORMATS[format]
    if form.has_one_group_size and size != min(form.group_size or depth, depth):
        raise ValueError(
            f"group_size is {group_size}, and {format} has groups of {form.group_size}. "
            "Leave it out."
        )
    return Packing(format, size or GROUP_STEP, depth)


def check_stored(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    """For a tensor of a checkpoint. `device` is that of the checkpoint's codes."""
    check_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}. Pass it as "
            "the checkpoint stores it, without a cast."
        )
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}. Move it to the weight's {device}.")


def check_rank(name: str, tensor: Tensor, ranks: Collection[int], layout: str) -> None:
    if tensor.dim() not in ranks:
        raise ValueError(f"{name} is {tuple(tensor.shape)}. Pass it as {layout}.")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], reason: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{name} is {tuple(tensor.shape)}, and must be {tuple(shape)} for {reason}. Pass the "
            "tensors of one layer, as the checkpoint stores them."
        )


def is_within(tensor: Tensor, least: float, most: float) -> bool:
    """Whether every element is. NaN is not. It makes no copy of the tensor."""
    if tensor.is_meta or tensor.numel() == 0:
        return True
    return least <= tensor.amin().item() and tensor.amax().item() <= most


def is_finite(tensor: Tensor) -> bool:
    largest = torch.finfo(tensor.dtype).max
    return is_within(tensor, -largest, largest)


def check_scale_values(name: str, scales: Tensor) -> None:
    # As a bare exponent, 255 is NaN.
    if not (is_within(scales, 0, 254) if scales.dtype is torch.uint8 else is_finite(scales)):
        raise ValueError(f"{name} holds a NaN or an infinity. {DAMAGED}")


def check_fp8_values(name: str, codes: Tensor) -> None:
    """The two NaNs of e4m3 are the largest signed byte and the largest unsigned one."""
    signed, unsigned = codes.view(torch.int8), codes.view(torch.uint8)
    if not is_within(signed, -128, 126) or not is_within(unsigned, 0, 254):
        raise ValueError(f"{name} holds a NaN. {DAMAGED}")
