"""Small Hugging Face models, and one training step of them."""

import torch
from torch import nn


def small(kind, **changes):
    import transformers

    common = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "use_cache": False}
    if kind == "llama":
        sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            num_hidden_layers=2, tie_word_embeddings=True, **sizes, **common, **changes
        )
        return transformers.LlamaForCausalLM(config)
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, **dropouts, **common)
    return transformers.GPT2LMHeadModel(config)


def logits_and_gradients(model):
    tokens = torch.arange(96, device=model.device).view(2, 48) * 7 % 264
    logits = model(tokens).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).double(), tokens.flatten().roll(-1))
    return [logits.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
