"""A model's config: from a preset, a folder or the Hugging Face Hub, and cut down to a slice."""

import copy
import importlib
import math
from pathlib import Path
from typing import Any

_VOCABULARY_STEP = 32

_COLUMNS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)
# The public widths of some models, so that they need no network and no licence's gate.
PRESETS = {
    "llama3-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, 8192, False),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, False),
    "gemma2-9b": ("gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192, True),
    "llama3.2-1b": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, True),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, 40960, False),
}
_EXPERTS = {
    "qwen3-30b-a3b": {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }
}


def require(package: str) -> Any:
    """Imports a package that only whole models need."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ValueError(f"this needs {package} ({error}). Run: pip install {package}") from None


def load(name: str) -> Any:
    """The config of a folder or file, else of a preset, else of a model on the Hub."""
    configs, path = require("transformers").AutoConfig, Path(name).expanduser()
    cure = f"Name a folder with a config.json, a model on the Hub, or one of {', '.join(PRESETS)}."
    is_local = path.is_file() or (path / "config.json").is_file()
    if not is_local and name.lower() in PRESETS:
        widths = dict(zip(_COLUMNS, PRESETS[name.lower()], strict=True))
        return configs.for_model(**widths, **_EXPERTS.get(name.lower(), {}))
    if not is_local and (path.exists() or name.startswith((".", "/", "~"))):
        raise ValueError(f"--model: {name} has no config.json. {cure}")
    try:
        config = configs.from_pretrained(str(path) if is_local else name, trust_remote_code=False)
    except Exception as error:  # its checks of a config raise errors of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"--model: cannot read the config of {name}: {reason} {cure}") from None
    return config.get_text_config(decoder=True)


def sliced(config: Any, layers: int) -> Any:
    """The first layers, with the same fraction of the vocabulary, and no dropout.

    So the slice's time divides between its layers and its head as the whole model's does.
    """
    config, whole = copy.deepcopy(config), config.num_hidden_layers
    if layers < whole:
        steps = math.ceil(config.vocab_size * layers / whole / _VOCABULARY_STEP)
        config.vocab_size = min(config.vocab_size, steps * _VOCABULARY_STEP)
        config.num_hidden_layers = layers
    for key, value in list(vars(config).items()):
        if key.endswith("token_id") and layers < whole:  # it may lie past the vocabulary's end
            setattr(config, key, None)
        elif "layer" in key and isinstance(value, list) and len(value) == whole:
            setattr(config, key, value[:layers])
        elif key.endswith(("dropout", "dropout_prob", "pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)  # or no two contenders could agree
    return config
