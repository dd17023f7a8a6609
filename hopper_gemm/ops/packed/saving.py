"""A packed weight as named tensors, and back. `docs/packed-formats.md` describes them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hopper_gemm.formats import FORMATS
from hopper_gemm.gemm.checks import DTYPE_NAMES, check_type
from hopper_gemm.gemm.packed import Packed, padded, padded_count
from hopper_gemm.ops.packed import checks
from hopper_gemm.ops.packed.checks import DAMAGED, check_rank, check_shape, check_stored
from hopper_gemm.plan.packed.packing import RUN_BYTES, VERSION, Packing

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Header(NamedTuple):
    """The int64s of a header. A name is up to eight ASCII bytes, little-endian."""

    version: int
    format: int
    group_size: int
    depth: int
    dtype: int
    has_zeros: int  # so that a lost tensor is an error, and not another weight
    has_order: int


def save(weight: Packed) -> dict[str, Tensor]:
    format, group_size, depth = weight.packing
    header = _Header(
        VERSION,
        _as_number(format),
        group_size,
        depth,
        _as_number(DTYPE_NAMES[weight.dtype]),
        weight.zeros is not None,
        weight.order is not None,
    )
    tensors = {
        "header": torch.tensor(header, dtype=torch.int64, device="cpu"),
        "codes": weight.codes,
        "scales": _as_stored(weight.scales, weight.shape[-2]),
        "zeros": None if weight.zeros is None else _as_stored(weight.zeros, weight.shape[-2]),
        "order": weight.order,
    }
    return {key: x.detach().contiguous() for key, x in tensors.items() if x is not None}


def load(mapping: Mapping[str, Tensor], prefix: str) -> Packed:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping is a {type(mapping).__name__}. Pass a dict of tensors.")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}. Pass a str, such as 'layer.weight.'.")
    header = _read_header(f"{prefix}header", _take(mapping, f"{prefix}header"))
    packing, dtype = _meaning(f"{prefix}header", header)
    optional = {"zeros": header.has_zeros, "order": header.has_order}
    for key, is_listed in optional.items():
        if prefix + key in mapping and not is_listed:
            raise ValueError(
                f"{prefix}{key} is there, and {prefix}header says that the weight has none. Pass "
                "the tensors of one weight."
            )
    codes, scales = (_take(mapping, prefix + key) for key in ("codes", "scales"))
    zeros, order = (_take(mapping, prefix + key) if has else None for key, has in optional.items())
    weight = Packed(codes, scales, zeros, order, packing, dtype)
    _check_layout(weight, prefix)
    _check_values(weight, prefix)
    zeros, order = (None if x is None else _aligned(x) for x in (zeros, order))
    return Packed(_aligned(codes), _aligned(scales), zeros, order, packing, dtype)


def _as_number(name: str) -> int:
    return int.from_bytes(name.encode("ascii"), "little")


def _as_name(number: int) -> str:
    return number.to_bytes(8, "little", signed=True).rstrip(b"\0").decode("ascii", "replace")


def _as_stored(by_group: Tensor, count: int) -> Tensor:
    """A view of some of a weight's rows has lost its padding."""
    return by_group if by_group.shape[-1] == padded_count(count) else padded(by_group[..., :count])


def _aligned(tensor: Tensor) -> Tensor:
    """A view into a file, or into a flat buffer, may start anywhere. TMA needs 16 bytes."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % RUN_BYTES == 0
    tensor = tensor.detach()
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


def _take(mapping: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in mapping:
        raise ValueError(
            f"{name} is missing. Pass all the tensors of a PackedWeight's state_dict(), and the "
            "prefix that their keys have."
        )
    check_type(name, mapping[name])
    return mapping[name]


def _read_header(name: str, tensor: Tensor) -> _Header:
    check_stored(name, tensor, [torch.int64])
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it cannot be read. Load it to the CPU.")
    numbers = tensor.tolist() if tensor.dim() == 1 else []
    if numbers and numbers[0] > VERSION:
        raise ValueError(
            f"{name} has version {numbers[0]} of the packed layout, and this release reads up to "
            f"version {VERSION}. Upgrade hopper-gemm."
        )
    if len(numbers) != len(_Header._fields) or numbers[0] != VERSION:
        raise ValueError(f"{name} is not the header of a packed weight. {DAMAGED}")
    return _Header(*numbers)


def _meaning(name: str, header: _Header) -> tuple[Packing, torch.dtype]:
    format, dtype = _as_name(header.format), _as_name(header.dtype)
    if format not in FORMATS:
        raise ValueError(
            f"{name} names the format {format!r}, and this release has {', '.join(FORMATS)}. "
            "Upgrade hopper-gemm."
        )
    damaged = ValueError(
        f"{name} describes no weight: {format} from {dtype!r}, with K = {header.depth}, groups "
        f"of {header.group_size} and the flags {header.has_zeros, header.has_order}. {DAMAGED}"
    )
    try:
        packing = checks.packing_for(format, header.group_size, header.depth)
    except ValueError:
        raise damaged from None
    zeros_flags = (0,) if FORMATS[format].zero is None else (0, 1)
    has_valid_flags = header.has_zeros in zeros_flags and header.has_order in (0, 1)
    has_valid_sizes = header.depth >= 0 and packing.group_size == header.group_size
    if dtype not in _DTYPES or not has_valid_flags or not has_valid_sizes:
        raise damaged
    return packing, _DTYPES[dtype]


def _check_layout(weight: Packed, prefix: str) -> None:
    codes, scales, zeros, order, packing, _ = weight
    form = FORMATS[packing.format]
    check_stored(f"{prefix}codes", codes, [torch.uint8])
    check_rank(f"{prefix}codes", codes, (2, 3), "(out, bytes), or (experts, out, bytes)")
    *experts, count, _ = codes.shape
    reason = f"{form.name} of {tuple(weight.shape)} in groups of {packing.group_size}"
    check_shape(f"{prefix}codes", codes, (*experts, count, packing.row_bytes(form.bits)), reason)
    by_group = (*experts, packing.groups, padded_count(count))
    for key, tensor, dtypes, shape in (
        ("scales", scales, form.scale_dtypes, by_group),
        ("zeros", zeros, (torch.uint8,), by_group),
        ("order", order, (torch.int32,), (packing.depth,)),
    ):
        if tensor is not None:
            check_stored(prefix + key, tensor, dtypes, codes.device)
            check_shape(prefix + key, tensor, shape, reason)


def _check_values(weight: Packed, prefix: str) -> None:
    codes, scales, zeros, order, packing, _ = weight
    checks.check_scale_values(f"{prefix}scales", scales)
    if packing.format == "fp8":
        checks.check_fp8_values(f"{prefix}codes", codes)
    last = 2 ** FORMATS[packing.format].bits - 1
    if zeros is not None and not checks.is_within(zeros, 0, last):
        raise ValueError(f"{prefix}zeros holds a zero point above {last}. {DAMAGED}")
    if order is not None:
        columns = torch.arange(packing.depth, device=order.device)
        if not checks.is_within(order.sort().values - columns, 0, 0):
            raise ValueError(f"{prefix}order is not a permutation of the columns. {DAMAGED}")
