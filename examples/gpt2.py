"""Trains GPT-2 124M twice, stock and then with our layers and loss, both under torch.compile.

    python examples/gpt2.py [TEXT_FILE] [--steps N]

Bytes are the tokens, so it runs offline; the head still has all 50257 classes. The default text is
Python's language reference. On a CPU the model is tiny, and its speeds mean nothing: there
`hopper_gemm` runs a plain reference. It needs `transformers`.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import hopper_gemm as hg

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# With 16 sequences a step is so short that a slow host, not the card, can set the pace.
BATCH, LENGTH = (32, 1024) if ON_GPU else (2, 16)
SIZES = {} if ON_GPU else {"n_embd": 32, "n_layer": 2, "n_head": 2}

Loss = Callable[[GPT2LMHeadModel, torch.Tensor], torch.Tensor]


def stock_loss(model: GPT2LMHeadModel, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens).loss


def our_loss(model: GPT2LMHeadModel, tokens: torch.Tensor) -> torch.Tensor:
    hidden = model.base_model(tokens).last_hidden_state
    following = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    return hg.linear_cross_entropy(hidden, model.get_output_embeddings().weight, following)


def new_model() -> GPT2LMHeadModel:
    """Without dropout, so that the two losses can be compared."""
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, **SIZES)
    with torch.device(DEVICE):
        return GPT2LMHeadModel(config)


def train(model: GPT2LMHeadModel, loss_of: Loss, batches: torch.Tensor) -> str:
    """Speed and loss are those of the last half of the steps, when the card has warmed up."""
    steps, half = len(batches), len(batches) // 2
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    loss_of, total = torch.compile(loss_of, disable=not ON_GPU), torch.zeros((), device=DEVICE)
    for step, tokens in enumerate(batches):
        if step == half:
            if ON_GPU:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        total += loss.detach() * (step >= half)
    mean_loss = total.item() / (steps - half)  # waits for the GPU
    speed = batches[half:].numel() / (time.perf_counter() - start)
    memory = f"{torch.cuda.max_memory_allocated() >> 20} MiB, " if ON_GPU else ""
    return f"{speed:.0f} tokens/s, {memory}loss {mean_loss:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=300 if ON_GPU else 6)
    arguments = parser.parse_args()
    path = arguments.text_file
    try:
        data = path.read_bytes() if path else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {path}: {error.strerror}.")
    if len(data) <= LENGTH or arguments.steps < 2:
        parser.error(f"it needs more than {LENGTH} bytes of text, and at least 2 steps.")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    torch.manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (arguments.steps, BATCH, 1))
    batches = text[starts + torch.arange(LENGTH)].to(DEVICE, torch.long)

    print("stock:", train(new_model(), stock_loss, batches), flush=True)
    print(" ours:", train(hg.nn.convert(new_model()), our_loss, batches))


if __name__ == "__main__":
    main()
