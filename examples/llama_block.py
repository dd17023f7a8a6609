"""Trains one Llama block before and after `hg.nn.convert`, and prints both speeds.

    python examples/llama_block.py

On a GPU the block is Llama 3 8B's, on 8192 tokens. On a CPU it is tiny, and its speeds mean
nothing: there `hopper_gemm` runs a plain reference. It needs `transformers`.
"""

import copy
import time

import torch
from transformers import LlamaConfig, LlamaModel

import hopper_gemm as hg

ON_GPU = torch.cuda.is_available()
WIDTH, INTERMEDIATE, LENGTH, STEPS = (4096, 14336, 2048, 60) if ON_GPU else (256, 512, 16, 4)


def train(model: torch.nn.Module, x: torch.Tensor, target: torch.Tensor) -> tuple[float, float]:
    """Returns the last loss, and the seconds a step takes once the card has warmed up."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for _ in ("warm-up", "timed"):
        start = time.perf_counter()
        for _ in range(STEPS):
            output = model(inputs_embeds=x, use_cache=False).last_hidden_state
            loss = torch.nn.functional.mse_loss(output.float(), target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        last_loss = loss.item()  # waits for the GPU
    return last_loss, (time.perf_counter() - start) / STEPS


def main() -> None:
    config = LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=INTERMEDIATE,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=1,
        vocab_size=8,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        stock = LlamaModel(config).bfloat16()
        x, target = torch.randn(4, LENGTH, WIDTH).bfloat16(), torch.randn(4, LENGTH, WIDTH)

    converted = hg.nn.convert(copy.deepcopy(stock))  # the one line

    print(hg.nn.conversion_report(converted))
    for name, model in (("stock", stock), ("converted", converted)):
        loss, seconds = train(model, x, target)
        speed = f"{seconds * 1e3:.2f} ms a step, {4 * LENGTH / seconds:,.0f} tokens/s"
        print(f"{name:>9}: {speed}, loss {loss:.4f}")


if __name__ == "__main__":
    main()
