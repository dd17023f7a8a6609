"""A small model of each family, a batch for it, and a record of the fused ops that it calls."""

import collections
import copy

import torch
import transformers

import hopper_gemm as hg
from hopper_gemm.nn.lazy import branches
from hopper_gemm.nn.roles import attention, causal_lm, experts, mlp, norm, rotary

VOCAB = 264
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = SIZES | TEXT | {"num_key_value_heads": 2, "head_dim": 64}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# The model's class, and its config's arguments.
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 8}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER | WINDOWS | {"final_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3ForCausalLM", DECODER | WINDOWS),
    "phi3": ("Phi3ForCausalLM", DECODER | {"partial_rotary_factor": 0.5}),
    "olmo2": ("Olmo2ForCausalLM", DECODER),
    "granite": (
        "GraniteForCausalLM",
        DECODER | {"residual_multiplier": 0.3, "logits_scaling": 4.0},
    ),
    "smollm3": ("SmolLM3ForCausalLM", DECODER | {"no_rope_layers": [1, 0]}),
    "gpt2": ("GPT2LMHeadModel", TEXT | {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_inner": 512}),
    "gpt_neox": ("GPTNeoXForCausalLM", SIZES | TEXT),
    "bert": ("BertForMaskedLM", SIZES | TEXT | NO_DROPOUT),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 32, "patch_size": 8}),
}
FAMILIES["gpt2"][1].update(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
CAUSAL = [name for name in FAMILIES if name not in ("bert", "vit")]

ROUTED = DECODER | {"num_experts_per_tok": 2, "intermediate_size": 128}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4, "qk_rope_head_dim": 64}
GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
# Those with experts, of which each layer has four.
MIXTURES = {
    "mixtral": ("MixtralForCausalLM", ROUTED | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", ROUTED | {"num_experts": 4, "moe_intermediate_size": 64}),
    "olmoe": ("OlmoeForCausalLM", ROUTED | {"num_experts": 4}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        ROUTED | LATENT | GROUPS | {"moe_intermediate_size": 64},
    ),
    # A limit that these small weights reach.
    "gpt_oss": ("GptOssForCausalLM", ROUTED | {"num_local_experts": 4, "swiglu_limit": 0.5}),
}


def build(family, **changes):
    """`family` may also be the name of a decoder's class. No weight keeps a value that hides it."""
    name, settings = (FAMILIES | MIXTURES).get(family, (family, DECODER))
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(settings | changes)))
    if family == "gpt2":
        model.loss_type = "ForCausalLM"  # or a warning breaks the graph, in the stock model too
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1 or name.endswith("proj_bias"):
                weight += 0.2 * torch.randn_like(weight)
    return model


def batch(model, length=24):
    """Two sequences with labels. The second is padded."""
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, 32, 32, generator=generator).to(model.device, model.dtype)
        return {"pixel_values": images, "labels": torch.arange(2, device=model.device)}
    tokens = torch.randint(3, VOCAB, (2, length), generator=generator).to(model.device)
    mask = torch.ones_like(tokens)
    mask[1, -5:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, call=None, **changes):
    """The loss, and each trained parameter's gradient."""
    model.zero_grad()
    loss = (model if call is None else call)(**batch(model) | changes).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_near(got, want, bound=2e-4):
    floor = 1e-4 * max(x.float().norm() for x in want)  # a key's bias has no gradient but noise
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).float().norm() <= bound * (theirs.float().norm() + floor)


def results(model):
    with torch.no_grad():
        logits = model(**batch(model) | {"labels": None}).logits
    return [logits, *step(model)]


def assert_within_twice_the_error(ours, stock, wide):
    """A loss, or a gradient of a few elements, may be right by luck: each has a floor."""
    floor = 1e-5 * max(x.norm() for x in wide[2:])
    for got, theirs, right in zip(ours, stock, wide, strict=True):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        allowed = 2 * max((theirs - right).norm(), 2**-9 * right.norm()) + floor
        assert (got - right).norm() <= allowed


def pair(family, fuse_loss=False, **changes):
    """The stock model, and a converted copy."""
    stock = build(family, **changes)
    return stock, hg.nn.convert(copy.deepcopy(stock), fuse_loss=fuse_loss)


def describe(name, arguments):
    """An op's name, and what it has taken on."""
    parts = {}
    if name == "attention_input":
        _, before, layers, heads, _ = arguments
        parts = {"norm": before, "head_norms": heads.norms, "rope": heads.rotation}
    elif name == "attention_output":
        _, ending, residual, _ = arguments
        layers, parts = [ending.layer], {"post_norm": ending.norm, "residual": residual}
    elif name == "feed_forward":
        _, before, layers, _, ending, residual, _ = arguments
        parts = {"norm": before, "post_norm": ending.norm, "residual": residual}
    if parts:
        parts["lora"] = any(layer.adapter for layer in layers) or None
        parts["fp8"] = arguments[-1] or None
    return " ".join([name, *(part for part, value in parts.items() if value is not None)])


def watch(monkeypatch):
    """Counts from now on the calls of the fused ops."""
    calls = collections.Counter()

    def spy(owner, name):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            calls[describe(name, arguments)] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    spy(attention, "attention_input")
    spy(branches, "attention_output")
    spy(branches, "feed_forward")
    spy(mlp, "feed_forward")
    spy(experts, "moe")
    spy(norm, "normalize")
    spy(rotary, "rope")
    spy(causal_lm, "linear_cross_entropy")
    return calls
