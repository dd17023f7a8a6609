"""The bars of FP8."""

import functools
from collections.abc import Iterator

import torch

import hopper_gemm as hg
from hopper_gemm.bench.meter import Contender, Method
from hopper_gemm.bench.runner import BASELINE, Runner
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.epilogues.quantize import quantization, reference
from hopper_gemm.gemm.float8 import DEFAULT_RECIPE, RECIPES
from hopper_gemm.plan.float8.blocks import WHOLE, Block
from perf import convergence, steps
from perf.bar import OURS, Bar, measure, ratio, speed
from perf.bars import mlp_step

CUBE = Shape(8192, 8192, 8192)
TENSOR, ROW, TILE = (WHOLE, WHOLE), (1, WHOLE), (256, 256)


def float8(runner: Runner) -> Iterator[Bar]:
    modes = {
        "unscaled, fast": (TENSOR, TENSOR, 1.06),
        "unscaled": (TENSOR, TENSOR, 1.0),
        "row-wise": (ROW, ROW, 1.0),
        "1x128 by 128x128": ((1, 128), (128, 128), 1.05),
    }
    for name, (of_a, of_b, least) in modes.items():
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": name.endswith("fast")}
        ours = _unscaled if of_a == TENSOR else hg.scaled_mm
        contenders: dict[str, Contender] = {
            BASELINE: functools.partial(torch._scaled_mm, **options),  # type: ignore[arg-type]
            OURS: functools.partial(ours, **options),  # type: ignore[arg-type]
        }
        case = measure(runner, name, CUBE, product(of_a, of_b), contenders, dtype="fp8")
        yield speed(f"FP8 {name}, over cuBLAS", ratio(case), least)

    epilogue = hg.epilogues.Quantize(TILE)
    contenders = {"unscaled": _unscaled, OURS: lambda *x: hg.scaled_mm(*x, epilogue=epilogue)[0]}
    case = measure(runner, "tiles in and out", CUBE, product(TILE, TILE), contenders, dtype="fp8")
    yield speed("FP8 256x256 in and out, over our unscaled", ratio(case), 0.95)
    yield from mlp_step(runner, DEFAULT_RECIPE, 1.5)


def quantizing(runner: Runner) -> Iterator[Bar]:
    """Bandwidth counts each element once for its read, and once for each copy that is written."""
    blocks = {"1x128": (1, 128), "128x128": (128, 128), "256x256": TILE, "rows": (1, None)}
    for name, block in blocks.items():
        for transposed in (False, True)[: 1 if name == "rows" else 2]:
            title = f"quantize {name}" + " with the transpose" * transposed
            case = measure(runner, title, Shape(16384, 8192, 1), *_casts(block, transposed))
            yield speed(
                f"{title}, bandwidth over a copy's", ratio(case) * (3 + transposed) / 4, 0.85
            )


def accuracy(runner: Runner) -> Iterator[Bar]:
    a, b, *_ = product(TENSOR, TENSOR).new_tensors()
    exact = a.double() @ b.double()
    for name, fast, most in [("promoted", False, 0.5), ("fast", True, 5)]:
        error = hg.scaled_mm(a, b, out_dtype=torch.float32, use_fast_accum=fast) - exact
        yield Bar(
            f"FP8 {name}, error in 1/1000", 1e3 * float(error.norm() / exact.norm()), most=most
        )


def recipes(runner: Runner) -> Iterator[Bar]:
    """Each FP8 recipe's loss, and the speed of those that are not the default."""
    contenders: dict[str, Contender] = {"unscaled": _unscaled, OURS: hg.scaled_mm}
    step = product((1, 128), (1, 128))
    case = measure(runner, "1x128 by 1x128", CUBE, step, contenders, dtype="fp8")
    yield speed("FP8 1x128 by 1x128, over our unscaled", ratio(case), 0.65)

    stock = convergence.final_loss(None)
    for recipe in RECIPES:
        figure = convergence.final_loss(recipe) / stock
        yield Bar(f"loss after 300 steps in FP8 ({recipe}), over bf16's", figure, 0.98, 1.02)
        if recipe != DEFAULT_RECIPE:
            yield next(mlp_step(runner, recipe, 1.0))


def product(of_a: Block, of_b: Block) -> steps.Step:
    tensors = [((CUBE.m, CUBE.k), 1), ((CUBE.n, CUBE.k), 1)]
    return steps.Float8Step(lambda a, b, *_: a @ b, tensors, Gemm(CUBE).flops, blocks=(of_a, of_b))


def _unscaled(a: torch.Tensor, b: torch.Tensor, *_: torch.Tensor, **options: object) -> object:
    return hg.scaled_mm(a, b, **options)  # type: ignore[arg-type]


def _casts(
    block: tuple[int, int | None], transposed: bool
) -> tuple[steps.Step, dict[str, Contender], Method]:
    class Cast(steps.Step):
        def check(self, out: torch.Tensor, expected: torch.Tensor) -> None:
            if out.element_size() == 1:
                expected = reference(expected, quantization(block, out.dtype))[0].float()
            super().check(out, expected)

    contenders: dict[str, Contender] = {
        "copy": torch.clone,
        OURS: lambda x: hg.quantize(x, block=block, transposed=transposed)[0],
    }
    return Cast(torch.clone, [((16384, 8192), 1)], 0), contenders, Method.of("burst", 0.05)
