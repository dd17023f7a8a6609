"""`PackedWeight` and `quantize_weight`. Pickles name the class, so it must stay importable here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.gemm.packed import Packed
from hopper_gemm.ops.packed import joining, saving
from hopper_gemm.ops.packed.checkpoints import awq, compressed_tensors, gptq, mxfp4
from hopper_gemm.ops.packed.product import dequantized
from hopper_gemm.ops.packed.rounding import round_weight


class PackedWeight:
    """An immutable weight in 4 or 8 bits, for `linear` and `moe`.

    Make one with `quantize_weight`, or from a checkpoint's tensors with a `from_` method.
    """

    __slots__ = ("__weakref__", "_packed")

    def __init__(self, packed: Packed) -> None:
        if not isinstance(packed, Packed):
            raise TypeError(
                f"PackedWeight cannot be made from a {type(packed).__name__}. Call "
                "quantize_weight(weight, format), or a method such as PackedWeight.from_gptq."
            )
        self._packed = packed

    @property
    def format(self) -> str:
        """The name that `quantize_weight` takes."""
        return self._packed.packing.format

    @property
    def shape(self) -> torch.Size:
        """(out, in), or (experts, out, in)."""
        return self._packed.shape

    @property
    def group_size(self) -> int:
        """The elements of a row that share a scale. The last group may be shorter."""
        return self._packed.packing.group_size

    @property
    def dtype(self) -> torch.dtype:
        """That of the tensor that was quantised, or of a checkpoint's scales."""
        return self._packed.dtype

    @property
    def device(self) -> torch.device:
        return self._packed.codes.device

    @property
    def nbytes(self) -> int:
        """Of all its tensors."""
        return sum(x.nbytes for x in self._packed if isinstance(x, Tensor))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values as a new tensor, in `dtype` or else in its own."""
        if dtype is None:
            dtype = self.dtype
        if dtype is torch.float64:
            return dequantized(self._packed, torch.float32).double()
        if not isinstance(dtype, torch.dtype) or dtype not in DTYPE_NAMES:
            raise TypeError(f"dtype is {dtype!r}. Use torch.bfloat16, float16, float32 or float64.")
        return dequantized(self._packed, dtype)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedWeight":
        """The weight on a device: itself, if it is there already."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"device is {device!r}. Pass a device; for another dtype, call dequantize(dtype)."
            )
        tensors = {k: x for k, x in self._packed._asdict().items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {
            key: x.to(torch.device(device), non_blocking=non_blocking) for key, x in tensors.items()
        }
        is_there = moved["codes"] is tensors["codes"]
        return self if is_there else PackedWeight(self._packed._replace(**moved))

    def cuda(self, device: torch.device | str | int | None = None) -> "PackedWeight":
        return self.to("cuda" if device is None else device)

    def cpu(self) -> "PackedWeight":
        return self.to("cpu")

    def __repr__(self) -> str:
        extras = ", zero_points=True" if self._packed.zeros is not None else ""
        extras += ", activation_order=True" if self._packed.order is not None else ""
        return (
            f"PackedWeight({self.format!r}, shape={tuple(self.shape)}, "
            f"group_size={self.group_size}{extras}, dtype={self.dtype}, device='{self.device}')"
        )

    @staticmethod
    def stack(weights: Iterable["PackedWeight"]) -> "PackedWeight":
        """Matrices of one shape and format as the experts of one weight, for `moe`."""
        return PackedWeight(joining.stack(_contents(weights)))

    @staticmethod
    def cat(weights: Iterable["PackedWeight"]) -> "PackedWeight":
        """Weights of one format joined along their outputs, such as a gate and an up projection."""
        return PackedWeight(joining.cat(_contents(weights)))

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors, which safetensors takes. They share the weight's memory."""
        return saving.save(self._packed)

    @staticmethod
    def from_state_dict(mapping: Mapping[str, Tensor], prefix: str = "") -> "PackedWeight":
        """The inverse of `state_dict`, from the keys that start with `prefix`.

        It checks the tensors in full, and shares their memory where it can.
        """
        return PackedWeight(saving.load(mapping, prefix))

    def __getstate__(self) -> dict[str, Any]:
        """The header is a list here, so that `map_location="meta"` leaves it readable."""
        state = self.state_dict()
        return state | {"header": state["header"].tolist()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        header = torch.tensor(state["header"], device="cpu")
        self._packed = saving.load(state | {"header": header}, "")

    @staticmethod
    def from_gptq(
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
    ) -> "PackedWeight":
        """A layer of a GPTQ checkpoint. The keywords are those of its config.

        Args:
            qweight: int32, (in * bits / 32, out).
            qzeros: int32, (groups, out * bits / 32).
            scales: (groups, out).
            g_idx: Each input's group, which activation order shuffles.
            bits: 4 or 8.
            group_size: Needed only where the tensors do not tell it.
            checkpoint_format: "gptq", which stores each zero point less one, or "gptq_v2".
        """
        tensors = qweight, qzeros, scales, g_idx
        return PackedWeight(gptq.read(*tensors, bits, group_size, checkpoint_format))

    @staticmethod
    def from_awq(
        qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
    ) -> "PackedWeight":
        """A layer of an AWQ checkpoint in the GEMM layout.

        Args:
            qweight: int32, (in, out / 8).
            qzeros: int32, (groups, out / 8).
            scales: (groups, out).
            group_size: Needed only where the tensors do not tell it.
        """
        return PackedWeight(awq.read(qweight, qzeros, scales, group_size))

    @staticmethod
    def from_compressed_tensors(
        weight: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        weight_shape: Tensor | Sequence[int] | None = None,
        *,
        num_bits: int | None = None,
        group_size: int | None = None,
    ) -> "PackedWeight":
        """A layer of a compressed-tensors checkpoint. The keywords are those of its config.

        Args:
            weight: Its `weight_packed`, which is int32 for integers and uint8 for MXFP4; or its
                `weight`, in int8 or e4m3.
            weight_scale: One for the tensor, or for each row, group or block of 128 x 128.
            weight_zero_point: Of an asymmetric checkpoint.
            weight_g_idx: Each input's group, in a checkpoint with activation order.
            weight_shape: (out, in). An int32 weight needs this or `num_bits`.
            num_bits: 4 or 8.
            group_size: Needed only where the tensors do not tell it.
        """
        tensors = weight, weight_scale, weight_zero_point, weight_g_idx, weight_shape
        return PackedWeight(compressed_tensors.read(*tensors, num_bits, group_size))

    @staticmethod
    def from_mxfp4(blocks: Tensor, scales: Tensor) -> "PackedWeight":
        """An MXFP4 weight, as gpt-oss stores it. Both tensors may have a first axis of experts.

        Args:
            blocks: uint8, (out, in / 32, 16) or (out, in / 2).
            scales: uint8 exponents, (out, in / 32).
        """
        return PackedWeight(mxfp4.read(blocks, scales))


# It is checked in full as it is unpickled, so `torch.load` may open it with `weights_only`.
torch.serialization.add_safe_globals([PackedWeight])


def quantize_weight(
    weight: Tensor, format: str, *, group_size: int | None = None, zero_points: bool | None = None
) -> PackedWeight:
    """Rounds a weight to the nearest values of a format.

    Args:
        weight: (out, in) or (experts, out, in), in bf16, fp16 or fp32.
        format: "int4", "int8", "fp8" or "mxfp4".
        group_size: The elements of a row that share a scale: a multiple of 32, or -1 for all.
            By default 128 for int4, and a row for int8 and fp8. For mxfp4 it is always 32.
        zero_points: Whether each group of integers has one. By default only int4's do.
    """
    return PackedWeight(round_weight(weight, format, group_size, zero_points))


def _contents(weights: Iterable[PackedWeight]) -> list[Packed]:
    if not isinstance(weights, Iterable):
        raise TypeError(f"weights is a {type(weights).__name__}. Pass a list of PackedWeights.")
    contents = []
    for index, weight in enumerate(weights):
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"weights[{index}] is a {type(weight).__name__}. Pass a PackedWeight.")
        contents.append(weight._packed)
    if not contents:
        raise ValueError("weights is empty. Pass at least one PackedWeight.")
    return contents
