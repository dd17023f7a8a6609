"""A packed weight's tensors, and what they mean in plain PyTorch.

`plan/packed/packing.py` describes the layout.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from hopper_gemm.formats import FORMATS
from hopper_gemm.formats.base import scale_values
from hopper_gemm.plan.integers import round_up
from hopper_gemm.plan.packed.packing import RUN_BYTES, SCALES_PADDING, Packing

Tensor = torch.Tensor


class Packed(NamedTuple):
    """An N x K weight, or with a further first axis one for each expert. It has been checked."""

    codes: Tensor  # uint8, N x the bytes of a row
    scales: Tensor  # groups x at least N
    zeros: Tensor | None  # uint8, like the scales
    order: Tensor | None  # int32: stored column j is the weight's column `order[j]`
    packing: Packing
    dtype: torch.dtype = torch.bfloat16  # that it was packed from, which no product reads

    @staticmethod
    def of(
        codes: Tensor, scales: Tensor, zeros: Tensor | None, packing: Packing, dtype: torch.dtype
    ) -> "Packed":
        """New tensors, from a uint8 code for each element, and N x groups of the others."""
        laid_out = None if zeros is None else padded(zeros.mT)
        runs = _to_runs(codes, FORMATS[packing.format].bits)
        return Packed(runs, padded(scales.mT), laid_out, None, packing, dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.packing.depth))

    def rows(self, begin: int, end: int) -> "Packed":
        """A view of these rows."""
        zeros = None if self.zeros is None else self.zeros[..., begin:end]
        codes, scales = self.codes[..., begin:end, :], self.scales[..., begin:end]
        return self._replace(codes=codes, scales=scales, zeros=zeros)

    def halves(self) -> list["Packed"]:
        """Of a gated layer's weight: the gate's, and the up projection's."""
        count = self.codes.shape[-2]
        return [self.rows(0, count // 2), self.rows(count // 2, count)]

    def blank(self, dtype: torch.dtype) -> Tensor:
        """A tensor of its shape, on its device, for checks to look at. It has one element."""
        return self.codes.new_empty((), dtype=dtype).expand(self.shape)

    def plain_codes(self) -> Tensor:
        """A code for each element, in the stored order of the columns."""
        return _from_runs(self.codes, FORMATS[self.packing.format].bits)[..., : self.packing.depth]

    def reference(self) -> Tensor:
        """The weights in fp32, in the stored order of the columns."""
        form, (_, group_size, depth) = FORMATS[self.packing.format], self.packing

        def spread(of_groups: Tensor) -> Tensor:
            by_row = of_groups[..., : self.codes.shape[-2]].mT
            return by_row.repeat_interleave(group_size, -1)[..., :depth]

        zeros = (form.zero or 0) if self.zeros is None else spread(self.zeros)
        return (form.values(self.plain_codes()) - zeros).mul_(spread(scale_values(self.scales)))


def can_share_a_launch(first: Packed, second: Packed) -> bool:
    """Whether two packed weights on one input differ at most in their numbers of rows.

    Two orders may be equal, but only the device knows.
    """
    return (
        first.packing == second.packing
        and first.scales.dtype is second.scales.dtype
        and (first.zeros is None) == (second.zeros is None)
        and first.order is second.order
    )


def padded_count(count: int) -> int:
    """The last size of the scales and zero points of so many rows."""
    return round_up(count, SCALES_PADDING)


def padded(by_group: Tensor) -> Tensor:
    """Scales or zero points, from groups x N to their stored shape."""
    count = by_group.shape[-1]
    result = by_group.new_zeros(*by_group.shape[:-1], padded_count(count))
    result[..., :count] = by_group
    return result


def _to_runs(codes: Tensor, bits: int) -> Tensor:
    run = 8 * RUN_BYTES // bits
    filled = pad(codes, (0, -codes.shape[-1] % run))
    ordered = torch.unflatten(filled, -1, (filled.shape[-1] // run, run // 8, 8)).mT.flatten(-3)
    return (ordered if bits == 8 else ordered[..., ::2] | ordered[..., 1::2] << 4).contiguous()


def _from_runs(runs: Tensor, bits: int) -> Tensor:
    ordered = runs if bits == 8 else torch.stack([runs & 15, runs >> 4], -1).flatten(-2)
    by_run = torch.unflatten(ordered, -1, (runs.shape[-1] // RUN_BYTES, 8, RUN_BYTES // bits))
    return by_run.mT.flatten(-3)
