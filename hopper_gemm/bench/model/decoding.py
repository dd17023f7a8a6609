"""Decoding a token in a CUDA graph: by the stock model, by ours, and by ours once it is packed."""

import dataclasses
import gc
import inspect
from dataclasses import dataclass
from typing import Any

import torch

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender, Method, Unusual
from hopper_gemm.bench.model.building import Setup, build, twin, weight_bytes
from hopper_gemm.bench.model.contenders import OURS, convert
from hopper_gemm.bench.model.measuring import NO_ROOM
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Tensors, WrongResultError
from hopper_gemm.torch_private import copy_each

Tensor = torch.Tensor

OP = "decoding"
STOCK, PACKED = "stock", "ours, packed"
# Logits may be off by this many times the stock model's error, and then by a share of their norm.
_STOCK_ERRORS, _SHARE = 3, 0.02


class Decoder:
    """A model that has all but the last of some tokens in its static cache.

    Each call decodes a token at that same last position, so a graph of it can replay without end.
    """

    @torch.no_grad()
    def __init__(self, model: Any, tokens: Tensor) -> None:
        from transformers import StaticCache

        self._model, (batch, length) = model, tokens.shape
        self._cache = StaticCache(config=model.config, max_cache_len=length)
        positions = torch.arange(length, device=tokens.device)
        # The masks are made here, as `generate` makes them outside its graph.
        mask = torch.zeros(batch, 1, length, length, dtype=model.dtype, device=tokens.device)
        mask.masked_fill_(positions > positions[:, None], torch.finfo(model.dtype).min)
        self._logits(tokens[:, :-1], self._place(positions[:-1], mask[:, :, :-1]))
        self._last = self._place(positions[-1:], mask[:, :, -1:])
        counts = [
            (layer, name, value)
            for layer in self._cache.layers
            for name, value in vars(layer).items()
            if name.startswith("cumulative_length")
        ]
        self._numbers = [count for count in counts if not isinstance(count[2], Tensor)]
        self._counters = [value for *_, value in counts if isinstance(value, Tensor)]
        self._rewound = [counter.clone() for counter in self._counters]

    @torch.no_grad()
    def __call__(self, token: Tensor) -> Tensor:
        for layer, name, value in self._numbers:
            setattr(layer, name, value)
        if self._counters:
            copy_each(self._counters, self._rewound)
        return self._logits(token, self._last)

    def _place(self, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The arguments that say where tokens are. Early caches keep no count of their own."""
        arguments = {"position_ids": positions[None].clone(), "attention_mask": mask.clone()}
        if "cache_position" in inspect.signature(self._model.base_model.forward).parameters:
            arguments["cache_position"] = positions.clone()
        return arguments

    def _logits(self, tokens: Tensor, place: dict[str, Tensor]) -> Tensor:
        output = self._model(tokens, past_key_values=self._cache, use_cache=True, **place)
        logits: Tensor = output.logits[:, -1]
        return logits


@dataclass(frozen=True)
class _Token:
    """The meter's workload."""

    token: Tensor
    logits: Tensor  # of the dense model in fp32
    allowed_error: float
    flops: int = 0
    bytes: int = 1 << 40  # a step leaves nothing in L2 for the next, so one token will do

    def new_tensors(self) -> Tensors:
        return (self.token,)

    def expected(self, tensors: Tensors) -> Tensors:
        return (self.logits,)

    def check(self, out: Tensor, expected: Tensor) -> None:
        if not (error := _error(out, expected)) <= self.allowed_error:
            raise WrongResultError(
                f"the logits are off by {error:.2g} of their norm, and {self.allowed_error:.2g} is "
                "allowed"
            )


def measure(runner: Runner, setup: Setup, method: Method, device: str = "cuda") -> Case:
    """Times `STOCK`, `OURS` and `PACKED`. Ratios are over the first."""
    skeleton, step = build(setup, "meta")
    head = Shape(step.tokens, step.vocabulary, skeleton.config.hidden_size)
    case = Case(head, setup.dtype, method.mode, [], op=OP, model=step)
    try:
        runner.say(f"Building and packing {step}, and running it in fp32")
        stock = build(setup, device)[0]
        tokens = torch.randint(step.vocabulary, (step.batch, step.length), device=device)
        packed = convert(twin(stock), weights=setup.weights, group_size=setup.group_size)
        exact = _last_logits(twin(stock, torch.float32), tokens)
        gc.collect()  # two copies in fp32 may not fit
        dequantised = _last_logits(hg.nn.revert(twin(packed, torch.float32).float()), tokens)
        allowed = _STOCK_ERRORS * _error(_last_logits(stock, tokens), exact) + _SHARE
        torch.cuda.empty_cache()  # the meter has a stream of its own, and so its own blocks
        models = {STOCK: stock, OURS: convert(twin(stock)), PACKED: packed}
        decoders = {name: Decoder(model, tokens) for name, model in models.items()}
    except torch.OutOfMemoryError:
        return runner.keep(dataclasses.replace(case, skipped=NO_ROOM))

    workload = _Token(tokens[:, -1:].clone(), exact, allowed)
    wanted = {STOCK: exact, OURS: exact, PACKED: dequantised}
    contenders = {name: Unusual(x, _constant(wanted[name])) for name, x in decoders.items()}
    case = runner.run(case, workload, contenders, method)
    for index, result in enumerate(case.measurements):
        if not result.error:
            name = result.contender
            case.measurements[index] = dataclasses.replace(
                result,
                weight_bytes=weight_bytes(models[name]),
                logits_error=_error(decoders[name](workload.token), wanted[name]),
            )
    return case


@torch.no_grad()
def _last_logits(model: Any, tokens: Tensor) -> Tensor:
    """With no cache, so that the check covers that too."""
    logits: Tensor = model(tokens, use_cache=False).logits[:, -1].clone()
    return logits


def _constant(logits: Tensor) -> Contender:
    return lambda token: logits


def _error(logits: Tensor, exact: Tensor) -> float:
    return float((logits.float() - exact).norm() / exact.norm())
