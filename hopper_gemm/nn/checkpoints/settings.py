"""What a checkpoint's config says about its quantisation, beyond what its tensors show.

The tensors show which layers are quantised, so lists of targets and of ignored layers go unread.
"""

from pathlib import Path
from typing import Any, NamedTuple

from hopper_gemm.nn.checkpoints.folder import read_json

GPTQ, AWQ, COMPRESSED, FP8 = "gptq", "awq", "compressed-tensors", "fp8"
_METHODS = (GPTQ, AWQ, COMPRESSED, FP8, "fbgemm_fp8", "mxfp4")
_COMPRESSIONS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_SIDE_FILES = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's, and early AutoAWQ's
_KINDS = {int: "a whole number", str: "text", bool: "true or false", dict: "a map", list: "a list"}
_REQUANTISE = "Use another checkpoint, or pack the dense model with hopper_gemm.nn.convert."


class Settings(NamedTuple):
    method: str = ""  # none for a model of our own, whose tensors say all
    bits: int | None = None  # None where layers may differ, and so for the next
    group_size: int | None = None
    layout: str = GPTQ  # GPTQ's `checkpoint_format`
    block: tuple[int, int] | None = None  # of weights that share a scale
    needs: frozenset[str] = frozenset()  # tensors without which a layer would read as another


class _Section(NamedTuple):
    """A JSON object, whose errors name its file."""

    path: Path
    values: dict[str, Any]

    def get(self, kind: type, *spellings: str) -> Any:
        """The first of these keys that is set, or None."""
        for key in spellings:
            if (value := self.values.get(key)) is not None:
                if type(value) is not kind:
                    raise ValueError(f"{self.path} has {key} = {value!r}. Make it {_KINDS[kind]}.")
                return value.lower() if isinstance(value, str) else value
        return None

    def inner(self, key: str) -> "_Section":
        return _Section(self.path, self.get(dict, key) or {})

    def choice(self, allowed: tuple[Any, ...], *spellings: str) -> Any:
        """Likewise, but it raises unless the value is allowed."""
        value = self.get(type(allowed[0]), *spellings)
        if value is not None and value not in allowed:
            key = next(key for key in spellings if self.values.get(key) is not None)
            raise ValueError(
                f"{self.path} has {key} = {value!r}, and hopper-gemm reads "
                f"{', '.join(map(repr, allowed))}. {_REQUANTISE}"
            )
        return value

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"{self.path} has {what}, which hopper-gemm cannot run. {_REQUANTISE}")


def read_settings(folder: Path) -> Settings:
    """From config.json's `quantization_config`, or else from a file beside it."""
    config = _Section(folder / "config.json", read_json(folder / "config.json"))
    section = config.inner("quantization_config")
    if not section.values:
        section = config.inner("text_config").inner("quantization_config")
    if not section.values and config.get(dict, "compression_config"):  # the key's first name
        section = config.inner("compression_config")
    paths = [folder / name for name in _SIDE_FILES if (folder / name).exists()]
    side = _Section(paths[0], read_json(paths[0])) if paths else None
    if side is not None and not section.values:
        section = side
    elif not section.values:
        return Settings()
    method = section.choice(_METHODS, "quant_method", "method")
    if method is None and section is not side:
        raise section.refusal("a quantization_config with no quant_method")
    if method == AWQ or (method is None and "w_bit" in section.values):
        return _awq(section)
    if method in (GPTQ, None):
        return _gptq(section, side or section)
    if method == COMPRESSED:
        return _compressed(section)
    return Settings(method, block=_block(section, "weight_block_size"))


def _gptq(section: _Section, side: _Section) -> Settings:
    """To mistake the format shifts every weight by a step, so two files must agree on it."""
    layouts = {x.choice((GPTQ, "gptq_v2"), "checkpoint_format", "format") for x in (section, side)}
    if len(layouts := layouts - {None}) > 1:
        raise ValueError(
            f"{section.path} and {side.path} differ in checkpoint_format. Correct the wrong one."
        )
    if section.get(bool, "is_marlin_format"):
        raise section.refusal("Marlin's layout")
    bits, group_size = section.choice((4, 8), "bits"), section.get(int, "group_size")
    is_shuffled = section.get(bool, "desc_act") and not section.get(bool, "static_groups")
    if section.get(dict, "dynamic"):  # GPTQModel's settings for single layers
        bits = group_size = None
    needs = frozenset(["g_idx"] if is_shuffled and group_size not in (None, -1) else [])
    return Settings(GPTQ, bits, group_size, layouts.pop() if layouts else GPTQ, needs=needs)


def _awq(section: _Section) -> Settings:
    section.choice(("gemm",), "version", "checkpoint_format", "format")
    section.choice((4,), "bits", "w_bit")
    group_size = section.get(int, "group_size", "q_group_size")
    return Settings(AWQ, 4, None if section.get(dict, "dynamic") else group_size)


def _compressed(section: _Section) -> Settings:
    section.choice(_COMPRESSIONS, "format")
    section.choice(("compressed", "frozen"), "quantization_status")
    section.inner("sparsity_config").choice(("dense",), "format")
    if section.get(dict, "transform_config"):
        raise section.refusal("a transform_config")
    groups, kinds, needs = section.inner("config_groups"), set(), []
    for group in map(groups.inner, groups.values):
        group.choice(_COMPRESSIONS, "format")
        if (weights := group.inner("weights")).values:
            bits, block = weights.choice((4, 8), "num_bits"), _block(weights, "block_structure")
            kinds.add(Settings(COMPRESSED, bits, weights.get(int, "group_size"), block=block))
            needs.append(_compressed_needs(weights))
    settings = kinds.pop() if len(kinds) == 1 else Settings(COMPRESSED)
    return settings._replace(needs=frozenset.intersection(*needs)) if needs else settings


def _compressed_needs(weights: _Section) -> frozenset[str]:
    """An `actorder` of "weight" or "static" leaves the groups in their places."""
    is_needed = {
        "weight_zero_point": weights.get(bool, "symmetric") is False,
        "weight_g_idx": weights.values.get("actorder") in (True, "group", "dynamic"),
    }
    return frozenset(name for name in is_needed if is_needed[name])


def _block(section: _Section, key: str) -> tuple[int, int] | None:
    match section.get(list, key):
        case None:
            return None
        case [int(rows), int(cols)] if rows > 0 and cols > 0:
            return rows, cols
        case other:
            raise ValueError(f"{section.path} has {key} = {other!r}. Make it two positive sizes.")
