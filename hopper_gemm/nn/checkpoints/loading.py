"""`load_quantized`."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from hopper_gemm.gemm.checks import DTYPE_NAMES, check_flag
from hopper_gemm.nn.conversion import change_classes, convert


@torch.inference_mode(False)
def load_quantized(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    fuse_loss: bool = False,
    attention: bool = True,
    **config: Any,
) -> Any:
    """A converted model of `transformers`, in eval mode, from a quantised checkpoint.

    It reads GPTQ, AWQ, compressed-tensors, FP8, gpt-oss's MXFP4, and what `save_pretrained` wrote
    of a packed model. Quantised weights are packed without loss, and are never held dense.

    Args:
        folder: has config.json, and safetensors files.
        device: where the model is to be; by default, on PyTorch's default device.
        dtype: of the activations and the dense weights; by default the config's, or else bf16.
        fuse_loss, attention: as for `convert`.
        config: changes to the config, such as `attn_implementation="eager"`.
    """
    path, target = _checked_folder(folder), _checked_device(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DTYPE_NAMES):
        raise TypeError(f"dtype is {dtype!r}. Use torch.bfloat16, float16 or float32, or None.")
    check_flag("fuse_loss", fuse_loss)
    check_flag("attention", attention)
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("load_quantized needs transformers. Run: pip install transformers")
    from hopper_gemm.nn.checkpoints import filling, skeleton
    from hopper_gemm.nn.checkpoints.folder import open_tensors
    from hopper_gemm.nn.checkpoints.settings import read_settings

    settings = read_settings(path)
    with open_tensors(path, target) as tensors:
        model = skeleton.build(path, target, dtype, config)
        change_classes(model)
        filling.fill(model, tensors, settings)
    return convert(model, fuse_loss=fuse_loss, attention=attention)


def _checked_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder is a {type(folder).__name__}. Pass a path.")
    path = Path(folder).expanduser()
    if not (path / "config.json").is_file():
        raise FileNotFoundError(
            f"{path} is no folder with a config.json. For a model on the Hub, pass "
            "huggingface_hub.snapshot_download(name)."
        )
    return path


def _checked_device(device: Any) -> torch.device:
    try:
        target = torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        target = None
    if target is None or target.type == "meta":
        raise ValueError(f"device is {device!r}. Pass one with memory, such as 'cuda' or 'cpu'.")
    return target
