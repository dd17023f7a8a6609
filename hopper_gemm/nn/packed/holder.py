"""`Holder`: how a module keeps packed weights, moves them, and saves and loads them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed import saving
from hopper_gemm.plan.packed.packing import Packing
from hopper_gemm.torch_private import Moving, Serializing

_BUFFERS = Packed._fields[:4]
_KEYS = ("header", *_BUFFERS)

Move = Callable[[Tensor], Tensor]


class Holder(Moving, Serializing):
    """A weight's tensors are buffers, whose names start with its prefix. A layer's is empty."""

    _packings: dict[str, Packing]  # by prefix
    _dtype: torch.dtype  # that dense weights would now have
    _dense_names: tuple[str, ...]  # of the parameters that packing has replaced

    def _held(self, prefix: str = "") -> Packed:
        return Packed(
            getattr(self, prefix + "codes"),
            getattr(self, prefix + "scales"),
            getattr(self, prefix + "zeros"),
            getattr(self, prefix + "order"),
            self._packings[prefix],
            self._dtype,
        )

    def _hold(self, weight: Packed, prefix: str = "") -> None:
        vars(self).setdefault("_packings", {})[prefix] = weight.packing
        self._dtype = weight.dtype
        for name in _BUFFERS:
            self.register_buffer(prefix + name, getattr(weight, name), persistent=False)

    def _drop(self) -> None:
        for name in [prefix + name for prefix in self._packings for name in _BUFFERS]:
            delattr(self, name)
        del self._packings, self._dtype

    def _before_move(self, move: Move) -> Move:
        """A cast changes the dtype that it computes in. Its own tensors move as bytes."""
        own = [x for prefix in self._packings for x in self._held(prefix) if isinstance(x, Tensor)]
        self._dtype = move(own[0].new_empty(0, dtype=self._dtype)).dtype

        def without_cast(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in own):
                return move(tensor)
            moved = move(tensor.view(torch.uint8))
            is_bytes = moved.dtype is torch.uint8  # `Module.type` casts integers too
            return moved.view(tensor.dtype) if is_bytes else tensor.to(moved.device)

        return without_cast

    def _save_extras(self, state: dict[str, Any], path: str) -> None:
        for prefix in self._packings:
            for key, tensor in saving.save(self._held(prefix)).items():
                # safetensors refuses memory that is shared, as some is among sibling layers.
                is_shared = key == "order" or tensor.nbytes < tensor.untyped_storage().nbytes()
                state[path + prefix + key] = tensor.clone() if is_shared else tensor

    def _load_extras(self, state: dict[str, Any], path: str, assigns: bool) -> list[str]:
        given, missing = self._read(state, path), []
        for prefix in self._packings:
            if prefix in given:
                self._take(given[prefix], prefix, assigns)
            else:
                missing += [path + prefix + key for key in saving.save(self._held(prefix))]
            for key in _KEYS:
                state.pop(path + prefix + key, None)
        return missing

    def _read(self, state: Mapping[str, Any], path: str) -> dict[str, Packed]:
        """Its weights in a state dict, by prefix. Raises if one is there, and cannot be loaded."""
        for name in self._dense_names:
            if path + name in state:
                raise ValueError(
                    f"{path}{name} is dense, and the model has it packed. Load the state dict "
                    "before convert, or call hopper_gemm.nn.revert(model) first."
                )
        given = {}
        for prefix in self._packings:
            if any(path + prefix + key in state for key in _KEYS):
                given[prefix] = weight = saving.load(state, path + prefix)
                theirs, own = described(weight), described(self._held(prefix))
                if theirs != own:
                    raise ValueError(
                        f"{path}{prefix}codes is {theirs}, and the model has {own}. Build the "
                        "model that was saved, and give convert the same weights and group_size."
                    )
        return given

    @torch.no_grad()
    def _take(self, weight: Packed, prefix: str, assigns: bool) -> None:
        """In place wherever that can be, since a CUDA graph may have the addresses."""
        own = self._held(prefix)
        if assigns:
            self._hold(weight, prefix)
        elif _fits(weight, own):
            count = own.shape[-2]
            for target, source in zip(own.rows(0, count)[:3], weight.rows(0, count), strict=False):
                if isinstance(target, Tensor) and isinstance(source, Tensor):
                    target.copy_(source)
        else:
            tensors: Any = (
                x if x is None else x.to(own.codes.device, copy=True) for x in weight[:4]
            )
            self._hold(Packed._make([*tensors, own.packing, own.dtype]), prefix)


def described(weight: Packed) -> str:
    format, group_size, _ = weight.packing
    return f"{format} of {tuple(weight.shape)} in groups of {group_size}"


def have_one_order(first: Packed, second: Packed) -> bool:
    """It reads the tensors. On the meta device, any two orders may be equal."""
    if first.order is None or second.order is None or first.order is second.order:
        return first.order is second.order
    if first.order.is_meta or second.order.is_meta:
        return True
    return torch.equal(first.order, second.order.to(first.order.device))


def _fits(weight: Packed, own: Packed) -> bool:
    """Whether its values can be copied. An order cannot, since siblings may share it."""
    kinds = [(x.scales.dtype, x.zeros is None) for x in (weight, own)]
    return kinds[0] == kinds[1] and have_one_order(weight, own)
