"""FP8 operands with each kind of scale, and their exact products."""

import torch

from hopper_gemm import Config
from tests.helpers import (
    E4M3,
    integers,
)

# The blocks of a and of b.T, where None is all of a side.
KINDS = {
    "tensor": ((None, None), (None, None)),
    "row": ((1, None), (1, None)),
    "1x128 by 128x128": ((1, 128), (128, 128)),
    "1x128 by 1x128": ((1, 128), (1, 128)),
    "256x256": ((256, 256), (256, 256)),
    "row by 128x128": ((1, None), (128, 128)),
}

HYBRID = Config(tile_k=128)


def scaled(rows, k, block, device, dtype=E4M3):
    """An operand with K along its columns, its scales, and what the two stand for."""
    data = integers(rows, k, device=device)
    down, across = block[0] or rows, block[1] or k
    scales = 2.0 ** torch.randint(-2, 2, (-(-rows // down), -(-k // across)), device=device)
    each = scales.repeat_interleave(down, 0).repeat_interleave(across, 1)[:rows, :k]
    return data.to(dtype), scales, data.double() * each


def problem(kind, m, n, k, device="cuda"):
    (a, scale_a, left), (b, scale_b, right) = (
        scaled(rows, k, block, device) for rows, block in zip((m, n), KINDS[kind], strict=True)
    )
    return (a, b.T, scale_a, scale_b.T), left @ right.T
