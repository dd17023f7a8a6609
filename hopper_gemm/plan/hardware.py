"""Hopper's constants. What differs from card to card is in `card.py`."""

WARP = 32  # threads
GPC_SMS = 18  # the most in one GPC
WARPGROUP = 128
WARPGROUP_WARPS = WARPGROUP // WARP
WGMMA_ROWS = 64
WARP_ROWS = 16  # rows of a WGMMA's result that one warp holds
CORE_LINES = 8  # a swizzle pattern repeats after this many lines
SWIZZLE_PERIOD = 1024  # bytes of the widest such pattern, to which a swizzled tile is aligned
SMEM_BYTES = 227 * 1024  # that one CTA may have
CTA_SMEM_BYTES = 1024  # that a second CTA on the SM costs beside its own
BARRIER_BYTES = 8
TMA_ALIGNMENT = 16  # bytes, of an address and of each stride
VECTOR_ITEMS = TMA_ALIGNMENT // 2  # of 16 bits, in so many bytes
LINE_BYTES = 128  # of a cache line


def swizzle_span(row_bytes: int) -> int:
    """The widest swizzle that divides a row. The wider it is, the longer TMA's reads."""
    return next(span for span in (128, 64, 32, 16) if row_bytes % span == 0)
