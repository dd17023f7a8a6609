"""`Setup`, which says what is to be timed, and the model with random weights that it describes."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from hopper_gemm.bench.model import configs
from hopper_gemm.bench.results import ModelStep
from hopper_gemm.bench.workloads import DTYPES
from hopper_gemm.nn.packed.packing import check_format

DEFAULT_LAYERS, DEFAULT_BATCH, DEFAULT_LENGTH = 4, 2, 4096
DEFAULT_CONTEXT = 128  # the tokens in the cache, while decoding
MODEL_DTYPES = ("bf16", "fp16", "fp32")


@dataclass(frozen=True)
class Setup:
    """A causal language model, or a slice of it, and how it is trained, or decodes."""

    name: str
    layers: int | None = DEFAULT_LAYERS  # None for all
    batch: int = DEFAULT_BATCH
    length: int | None = None  # by default DEFAULT_LENGTH, or as many positions as the model has
    checkpointing: bool = False
    lora_rank: int = 0
    float8: str = ""  # a recipe, for our contenders alone
    dtype: str = "bf16"
    weights: str = ""  # a format to pack them in. The step then decodes, and does not train.
    group_size: int | None = None

    @staticmethod
    def for_decoding(name: str, weights: str, **changes: Any) -> "Setup":
        """By default, the whole model and one sequence."""
        return replace(Setup(name, layers=None, batch=1, weights=weights), **changes)


def build(setup: Setup, device: str) -> tuple[Any, ModelStep]:
    """The stock model, in training mode unless it is to decode, and the record of its step."""
    if setup.dtype not in MODEL_DTYPES:
        raise ValueError(
            f"a model cannot be built in {setup.dtype}. Use one of {', '.join(MODEL_DTYPES)}; "
            "for FP8, add --float8."
        )
    check_format(setup.weights or None, setup.group_size, setup.float8)
    transformers, whole = configs.require("transformers"), configs.load(setup.name)
    if type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"--model: {setup.name} is a {whole.model_type}. Name a causal model.")
    config = configs.sliced(whole, setup.layers or whole.num_hidden_layers)
    step = ModelStep(
        name=setup.name,
        layers=config.num_hidden_layers,
        whole_layers=whole.num_hidden_layers,
        vocabulary=config.vocab_size,
        batch=setup.batch,
        length=_length(setup, config),
        checkpointing=setup.checkpointing,
        lora_rank=setup.lora_rank,
        float8=setup.float8,
        weights=setup.weights,
        group_size=setup.group_size,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[setup.dtype])
    if setup.checkpointing:
        checkpoint_layers(model)
    if setup.lora_rank:
        model = _with_lora(model, setup.lora_rank)
    return model.train(not setup.weights), step


def twin(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A model of its own, whose parameters share this one's memory unless `dtype` converts them."""
    parameters = {
        id(x): torch.nn.Parameter(x.detach().to(dtype or x.dtype), x.requires_grad)
        for x in model.parameters()
    }
    return copy.deepcopy(model, parameters)


def weight_bytes(model: Any) -> int:
    """Packed weights are buffers."""
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


def checkpoint_layers(model: Any) -> None:
    """Has each layer recomputed in backward. `transformers` has renamed the switch."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def _length(setup: Setup, config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if setup.weights and (window := getattr(config, "sliding_window", None)):
        positions = min(window, positions or window)  # past it, a cache rolls and cannot replay
    if setup.length is None:
        usual = DEFAULT_CONTEXT if setup.weights else DEFAULT_LENGTH
        return min(usual, positions or usual)
    if not 2 <= setup.length <= (positions or setup.length):
        most = f", and at most the model's {positions}" if positions else ""
        raise ValueError(f"--length is {setup.length}. Use at least 2{most}.")
    return setup.length


def _with_lora(model: Any, rank: int) -> Any:
    """Adapters on every projection, in the model's dtype.

    Both matrices are random: with the usual zeros in B, A would have no gradient to check.
    """
    peft = configs.require("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=rank,
        target_modules="all-linear",
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
