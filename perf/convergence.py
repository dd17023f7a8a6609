"""Trains a small Llama on the bytes of Python's language reference, to compare precisions."""

from pydoc_data.topics import topics

import torch

import hopper_gemm as hg
from hopper_gemm.bench.model import contenders

_STEPS, _BATCH, _LENGTH = 300, 32, 256
_AVERAGED_STEPS = 30


def final_loss(recipe: str | None, is_fused: bool = False) -> float:
    """By an FP8 recipe, or else in bf16. The weights and batches are always the same.

    With `is_fused` the model is converted with its loss. With neither, it is stock PyTorch's.
    """
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes)).cuda()
    if is_fused:
        contenders.convert(model, recipe or "")
    elif recipe:
        hg.nn.convert(model, float8=recipe)
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda")
    starts = torch.randint(len(text) - _LENGTH, (_STEPS, _BATCH, 1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1 - step / _STEPS)
    )
    losses = []
    for start in starts:
        tokens = text[start + torch.arange(_LENGTH, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return float(torch.stack(losses[-_AVERAGED_STEPS:]).mean())
