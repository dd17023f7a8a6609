"""Hopper's constants. What differs from card to card is in `card.py`."""

WARP = 32
WARPGROUP = 128
WARP_ROWS = 16  # rows of a WGMMA's result that one warp holds
WGMMA_ROWS = 64
CORE_LINES = 8  # a swizzle pattern repeats after this many lines
SMEM_BYTES = 227 * 1024
TMA_ALIGNMENT = 16
BARRIER_BYTES = 8
LINE_BYTES = 128  # a copy's rows start on cache lines, so that no TMA read straddles two


def swizzle_span(row_bytes: int) -> int:
    """The widest swizzle that divides a row. The wider it is, the longer TMA's reads."""
    return next(span for span in (128, 64, 32, 16) if row_bytes % span == 0)
