"""A pretrained model's perplexity on a text, in bf16 and with its weights packed in each format.

python examples/perplexity.py alice29.txt
"""

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopper_gemm as hg

FORMATS = [("int8", None), ("fp8", None), ("int4", 32), ("int4", 64), ("int4", 128), ("mxfp4", 32)]


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
    return math.exp(torch.stack(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--windows", type=int, default=8, help="how many, from the text's start")
    parser.add_argument("--length", type=int, default=512, help="the tokens in each window")
    arguments = parser.parse_args()
    if arguments.windows < 1 or arguments.length < 2:
        parser.error("use at least one window, of at least two tokens")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    count = arguments.windows * arguments.length
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    if len(tokens) < count:
        parser.error(
            f"{arguments.text} has {len(tokens)} tokens, not {count}. Use fewer --windows."
        )
    windows = torch.tensor(tokens[:count], device=device).view(arguments.windows, -1)
    stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)

    def show(title: str, model: torch.nn.Module) -> None:
        size = model.get_memory_footprint() / 2**20
        print(
            f"{title:24} perplexity {perplexity(model, windows):6.2f} {size:6.0f} MiB", flush=True
        )

    show("bf16", hg.nn.convert(copy.deepcopy(stock)))
    for weights, group_size in FORMATS:
        model = hg.nn.convert(copy.deepcopy(stock), weights=weights, group_size=group_size)
        show(f"{weights}, " + (f"groups of {group_size}" if group_size else "by row"), model)


if __name__ == "__main__":
    main()
