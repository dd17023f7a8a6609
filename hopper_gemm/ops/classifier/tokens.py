"""The small kernels round the head's GEMMs, each with its CPU reference."""

from typing import Any, NamedTuple

import torch

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.plan.classifier import softmax
from hopper_gemm.plan.classifier.route import pitch_of
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.call import addresses, launch_on

Tensor = torch.Tensor


class Targets(NamedTuple):
    logits: Tensor  # -inf where the target is not among these classes
    shifts: Tensor
    columns: Tensor  # as floats, or -1
    flags: Tensor  # whether each of two passes should run


def scratch_matrix(like: Tensor, rows: int, cols: int) -> Tensor:
    """Whatever its width, TMA can address it."""
    pitch = pitch_of(cols, like.element_size())
    return like.new_empty((rows, pitch))[:, :cols] if pitch > cols else like.new_empty((rows, cols))


def find_targets(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, cap: float, scale: float
) -> Targets:
    if not (x.is_cuda or rehearsal.covers(x)):
        has_target = (target >= 0) & (target < len(weight))
        rows = target.where(has_target, 0)
        logits = (x.float() * weight[rows]).sum(1)
        logits += 0 if bias is None else bias[rows].where(has_target, 0)
        logits = scale * (cap * (logits / cap).tanh() if cap else logits)
        shifts = logits.add(has_target, alpha=softmax.HEADROOM).clamp(min=softmax.LOWEST_SHIFT)
        columns, flags = rows.where(has_target, -1).float(), logits.new_tensor([1, 0])
        return Targets(logits.where(has_target, -torch.inf), shifts, columns, flags)
    found = Targets(*(x.new_empty(size, dtype=torch.float32) for size in (x.shape[0],) * 3 + (2,)))
    spec = softmax.TargetLogitsSpec(DTYPE_NAMES[x.dtype], _is_aligned(x) and _is_aligned(weight))
    operands = *_strided(x), *_strided(weight), *addresses(bias, target)
    launch_on(x.get_device(), spec, *operands, cap, scale, *addresses(*found))
    return found


def total_rows(maxima: Tensor, sums: Tensor, targets: Targets, turn: int, others: Tensor) -> None:
    """Fills `others` in, from the GEMM's partial results, if this pass's flag is up.

    A row that was out of range gets a new shift, and raises the second pass's flag.
    """
    _, shifts, _, flags = targets
    if others.is_cuda or rehearsal.covers(others):
        first_flag = flags.data_ptr()
        vectors = *addresses(maxima, sums, shifts, others), first_flag + 4 * turn, first_flag + 4
        launch_on(others.get_device(), softmax.RowTotalsSpec(), *sums.shape[::-1], *vectors)
    else:
        others.copy_(shifts + sums.sum(0).clamp(min=softmax.SMALLEST_SUM).log())
        maximum = maxima.amax(0)
        is_far = (maximum - shifts).abs() > softmax.MAX_DISTANCE
        shifts.copy_(maximum.clamp(min=softmax.LOWEST_SHIFT).where(is_far, shifts))
        flags[1] = is_far.any()


def scale_tokens(
    x: Tensor,
    exponentials: Tensor,
    columns: Tensor,
    shifts: Tensor,
    others: Tensor,
    of_target: Tensor,
    of_others: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sets each target's entry, so that the logits' gradient is `factors[:, None] * exponentials`.

    Returns the factors, and `x` times them. What the entries held before is never read.
    """
    scaled = scratch_matrix(x, *x.shape)
    if not (x.is_cuda or rehearsal.covers(x)):
        of_target = of_target.where(columns >= 0, 0)
        factors = of_others * (shifts - others).exp()
        reach = (shifts - others).clamp(max=softmax.HEADROOM).exp()
        least = of_target * softmax.SMALLEST_SHARE * reach
        factors = least.where(factors.abs() < least.abs(), factors)
        entries = (of_target / factors).where(factors != 0, 0).to(x.dtype)
        is_target = torch.arange(exponentials.shape[1], device=x.device) == columns[:, None]
        exponentials.data.copy_(entries[:, None].where(is_target, exponentials))
        return factors, scaled.copy_(x * factors[:, None])
    factors = torch.empty_like(others)
    spec = softmax.ScaleTokensSpec(DTYPE_NAMES[x.dtype], _is_aligned(x))
    matrices = *_strided(x), *_strided(scaled), exponentials.data_ptr(), exponentials.stride(0)
    vectors = columns, shifts, others, of_target.contiguous(), of_others.contiguous(), factors
    launch_on(x.get_device(), spec, *matrices, *addresses(*vectors))
    return factors, scaled


def _strided(matrix: Tensor) -> tuple[int, tuple[Any, ...]]:
    """Its address and its `Layout`."""
    return matrix.data_ptr(), (*matrix.shape, *matrix.stride(), (), ())


def _is_aligned(matrix: Tensor) -> bool:
    """Whether each row is whole vectors."""
    (pitch, step), item_bytes = matrix.stride(), matrix.element_size()
    offsets = matrix.data_ptr() | pitch * item_bytes | matrix.shape[1] * item_bytes
    return step == 1 and offsets % softmax.VECTOR_BYTES == 0
