"""A model of `transformers` that has all but its weights, and its names for a checkpoint's keys."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from hopper_gemm.gemm.checks import DTYPE_NAMES
from hopper_gemm.nn.checkpoints.folder import read_json


def build(folder: Path, device: torch.device, dtype: torch.dtype | None, changes: Any) -> Any:
    """Its state is on the meta device. Its other buffers, such as RoPE's, are computed."""
    config = _config(folder, changes)
    if dtype is None:
        dtype = config.dtype if config.dtype in DTYPE_NAMES else torch.bfloat16
    model = _on_meta(folder, config, dtype)
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, torch.empty_like(buffer, device=device))
    model.initialize_weights()  # as `from_pretrained` does, for those buffers
    if model.can_generate() and (path := folder / "generation_config.json").exists():
        values = read_json(path)
        try:
            model.generation_config = transformers.GenerationConfig.from_dict(values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot use {path}: {error} Mend it, or remove it.") from None
    return model.eval()


def _on_meta(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    try:
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        make = transformers.AutoModelForCausalLM.from_config if kind is None else kind._from_config
        with torch.device("meta"):
            return make(config, dtype=dtype)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"transformers cannot build the model of {folder / 'config.json'}: {error!r}. Mend "
            "it, or upgrade transformers."
        ) from error


def _config(folder: Path, changes: dict[str, Any]) -> Any:
    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            str(folder), trust_remote_code=False, return_unused_kwargs=True, **changes
        )
    except Exception as error:  # its checks of a config raise errors of many kinds
        reason = " ".join(str(error).split("\n\n")[0].split())
        raise ValueError(
            f"transformers cannot use {folder / 'config.json'}: {reason} Mend it, or upgrade "
            "transformers."
        ) from None
    if wrong := sorted(changes.keys() & unknown.keys()):
        raise TypeError(f"{wrong[0]} is no setting of a {type(config).__name__}. Drop it.")
    for part in (config, config.get_text_config()):  # what it saves will be in our format
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config


def namer(model: Any) -> Callable[[str], str]:
    """From a checkpoint's key to the model's name for it, by the renamings of `transformers`."""
    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    stored, parts = model.state_dict().keys(), dict(model.named_children())
    prefix = model.base_model_prefix

    def name_of(key: str) -> str:
        if key in stored:
            return key
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        if key.partition(".")[0] in parts:
            return key
        return f"{prefix}.{key}" if prefix in parts else key.removeprefix(f"{prefix}.")

    return name_of


def dtype_of(model: Any, name: str, like: torch.Tensor) -> torch.dtype:
    """That of a tensor of the model's state. Some families keep a few in fp32."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if like.dtype is torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    is_wide = like.is_floating_point() and any(re.search(x, name) for x in patterns)
    return torch.float32 if is_wide else like.dtype


def is_spare(model: Any, name: str) -> bool:
    """Whether the family's checkpoints are known to have this tensor, and not to need it."""
    patterns = ["rotary_emb.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, name) for pattern in patterns)
