"""What the repack kernel is compiled for."""

from dataclasses import dataclass

REPACK_THREADS = 256


@dataclass(frozen=True)
class RepackSpec:
    """A copy between strided matrices, whose columns are the destination's contiguous dimension."""

    item_bytes: int  # of the source
    batch_rank: int
    transposes: bool  # the source is contiguous along its rows instead
    vector_loads: bool
    vector_stores: bool
    split: str | None = None  # "a" or "b": write fp32 as that operand's bf16 terms

    @property
    def name(self) -> str:
        kind = f"split_{self.split}" if self.split else f"{8 * self.item_bytes}bit"
        access = "sv"[self.vector_loads] + "sv"[self.vector_stores]
        return f"{'transpose' if self.transposes else 'copy'}_{kind}_{access}_b{self.batch_rank}"

    @property
    def side(self) -> int:
        """A thread moves a square patch of this side: 16 bytes of the destination, at most."""
        return min(8, 16 // self.target_item_bytes)

    @property
    def target_item_bytes(self) -> int:
        return 2 if self.split else self.item_bytes

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that one CTA moves."""
        down, across = (16, 16) if self.transposes else (8, 32)
        return down * self.side, across * self.side
