"""Lays out the packed layers that read one input, so that a single launch can take them all.

It is never needed for the result. A call looks at how the tensors lie, and makes do.
"""

from typing import Any

import torch
from torch import nn

from hopper_gemm.gemm.packed import can_share_a_launch
from hopper_gemm.nn.layers import base_layer
from hopper_gemm.nn.packed.holder import Holder, have_one_order
from hopper_gemm.ops.block.packed import side_by_side
from hopper_gemm.ops.packed import joining
from hopper_gemm.plan.packed.packing import SCALES_PADDING
from hopper_gemm.torch_private import SUBMODULES, Moving


class Parent(Moving):
    """A module with such layers. It arranges them again whenever their tensors are replaced."""

    def _arrange(self) -> None:
        raise NotImplementedError

    def _after_move(self) -> None:
        self._arrange()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._arrange()


def arrange_all(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Parent):
            module._arrange()


@torch.inference_mode(False)
def arrange(owner: nn.Module, names: tuple[str, ...], *, adjoins: bool) -> None:
    """Has alike layers share their activation order; and with `adjoins`, one run of memory."""
    parts = [getattr(owner, SUBMODULES).get(name) for name in names]
    # While a cycle is unpickled, a part may still be empty.
    layers = [base_layer(part) for part in parts if part is not None and vars(part)]
    if len(layers) < 2 or not all(isinstance(layer, Holder) for layer in layers):
        return
    weights = [layer._held() for layer in layers]
    first = weights[0]
    for weight in weights:
        is_beside = (weight.codes.device, weight.dtype) == (first.codes.device, first.dtype)
        if not is_beside or not have_one_order(first, weight):
            return
    weights = [weight._replace(order=first.order) for weight in weights]
    if not all(can_share_a_launch(first, weight) for weight in weights):
        return
    counts = [weight.shape[0] for weight in weights]
    is_aligned = not any(count % SCALES_PADDING for count in counts)
    if adjoins and is_aligned and side_by_side(weights) is None:
        whole = joining.cat(weights)
        weights = [whole.rows(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(counts))]
    for layer, weight in zip(layers, weights, strict=True):
        layer._hold(weight)
