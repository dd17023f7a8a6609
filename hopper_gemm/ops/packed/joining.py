"""Several packed weights as one: stacked as experts, or joined along N."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.packed import Packed, padded


def stack(weights: Sequence[Packed]) -> Packed:
    _check_alike(weights, "shape", lambda weight: tuple(weight.shape))
    for index, weight in enumerate(weights):
        if len(weight.shape) != 2:
            raise ValueError(f"weights[{index}] is {tuple(weight.shape)}. Stack matrices.")
        if not _same_order(weight.order, None):
            raise ValueError(
                f"weights[{index}] has an activation order, which experts cannot have. Run each "
                "expert with linear, or use a checkpoint without one."
            )
    return _joined(weights, torch.stack, torch.stack)._replace(order=None)


def cat(weights: Sequence[Packed]) -> Packed:
    _check_alike(weights, "experts and K", lambda weight: (*weight.shape[:-2], weight.shape[-1]))
    for index, weight in enumerate(weights):
        if not _same_order(weight.order, weights[0].order):
            raise ValueError(
                f"weights[{index}] and weights[0] have different activation orders. Keep them "
                "apart."
            )
    return _joined(weights, lambda parts: torch.cat(parts, -2), lambda parts: torch.cat(parts, -1))


def _joined(
    weights: Sequence[Packed],
    join_codes: Callable[[list[Tensor]], Tensor],
    join_groups: Callable[[list[Tensor]], Tensor],
) -> Packed:
    unpadded = [weight.rows(0, weight.shape[-2]) for weight in weights]
    zeros = None
    if any(weight.zeros is not None for weight in weights):
        zeros = padded(join_groups([_zeros_of(weight) for weight in unpadded]))
    codes = join_codes([weight.codes for weight in weights])
    scales = padded(join_groups([weight.scales for weight in unpadded]))
    return weights[0]._replace(codes=codes, scales=scales, zeros=zeros)


def _zeros_of(weight: Packed) -> Tensor:
    if weight.zeros is not None:
        return weight.zeros
    return weight.codes.new_full(weight.scales.shape, FORMATS[weight.packing.format].zero or 0)


def _check_alike(
    weights: Sequence[Packed], sizes: str, sizes_of: Callable[[Packed], object]
) -> None:
    def described(weight: Packed) -> dict[str, object]:
        return {
            "format": weight.packing.format,
            sizes: sizes_of(weight),
            "group size": weight.packing.group_size,
            "dtype": weight.dtype,
            "scales' dtype": weight.scales.dtype,
            "device": weight.codes.device,
        }

    first = described(weights[0])
    for index, weight in enumerate(weights):
        for name, own in described(weight).items():
            if own != first[name]:
                raise ValueError(
                    f"weights[{index}] has the {name} {own}, and weights[0] has {first[name]}. "
                    f"Give all the same {name}."
                )


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    """None is the identity. On the meta device, any two orders may be the same."""
    if first is None:
        return second is None or _same_order(second, None)
    if first.is_meta:
        return second is not None
    identity = torch.arange(len(first), dtype=first.dtype, device=first.device)
    return torch.equal(first, identity if second is None else second)
