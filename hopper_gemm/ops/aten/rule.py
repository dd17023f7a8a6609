"""The rule by which `accelerate` leaves a product to PyTorch for the sake of speed.

We gain where a product holds the card at its power limit. A smaller one ties or loses, and would
not repay the seconds that a new kernel takes to compile. The rule reads the sizes alone, so a
product's bits never depend on what ran before it.
"""

from hopper_gemm.gemm.settings import limits

MIN_FLOPS = 2**35  # a cube of about 2600
MIN_SIZE = 512  # of M, N and K
TILE = 128
MIN_RAGGED_SIZE = 3072  # from here on, the empty part of the last tile is a small share

SMALL = "small or thin"
RAGGED = f"M or N is below {MIN_RAGGED_SIZE} and no multiple of {TILE}"


def why_slower(batch: int, m: int, n: int, k: int) -> str | None:
    """The reason to expect that PyTorch is as fast, if there is one."""
    if is_small(batch, m, n, k):
        return SMALL
    is_ragged = any(size < MIN_RAGGED_SIZE and size % TILE for size in (m, n))
    return RAGGED if is_ragged and not limits().batch_invariant else None


def is_small(batch: int, m: int, n: int, k: int) -> bool:
    """All of the rule for a grouped product, whose tiles are ragged in PyTorch's kernel too."""
    if limits().batch_invariant:  # a row's bits must not change as the batch crosses the rule
        return False
    return 2 * batch * m * n * k < MIN_FLOPS or min(m, n, k) < MIN_SIZE


def small_bound() -> int:
    """A product is SMALL if `a.numel() * b.numel()` is below this, which is quicker to ask."""
    return MIN_FLOPS // 2 * MIN_SIZE
