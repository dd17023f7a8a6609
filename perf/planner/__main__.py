"""Fits the cost model's rates to measurements, and judges the planner on a fresh draw.

python -m perf.planner sweep fresh.jsonl --seed 7       # on a Hopper card, in three minutes
python -m perf.planner judge fresh.jsonl                # the planner's choice against the best
python -m perf.planner fit perf/results/sweep-*         # anywhere; prints rates.py's numbers
"""

import argparse
from pathlib import Path

from hopper_gemm.bench.machine import planning_card
from hopper_gemm.bench.runner import BASELINE, open_runner, plan_of, problem_of
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.config import Config
from hopper_gemm.plan.gemm import planner
from hopper_gemm.runtime.precompile import fill_cache
from perf.planner import draws, fit, sweep

_COUNTS = {"training": 12, "serving": 160, "fp8": 40, "fp32": 40}
_COUNTS |= {"lora": 30, "small": 30, "batched": 30}
_CANDIDATES = 40
_AT_THE_LIMIT = 4  # of a heavy product's candidates: the planner's choice, and the fastest others


def _sweep(path: Path, seed: int, heavy: int) -> None:
    card = planning_card()
    products = [(kind, x) for kind, n in _COUNTS.items() for x in draws.products(kind, seed, n)]
    candidates = {gemm: _candidates(gemm, card) for _, gemm in products}
    plans = (plan_of(gemm, config) for gemm, configs in candidates.items() for config in configs)
    fill_cache(kernel for plan in plans for kernel in plan.kernels())
    with open_runner() as runner:
        for kind, gemm in products:
            times = sweep.time_quickly(gemm, candidates[gemm])
            sweep.Contest(kind, gemm, card, False, times.pop(BASELINE), times).append_to(path)
            if gemm.flops > draws.HEAVY_FLOPS and heavy:
                names = dict.fromkeys([next(iter(times)), *sorted(times, key=times.__getitem__)])
                configs = list(map(Config.parse, names))[:_AT_THE_LIMIT]
                times, heavy = sweep.time_at_the_limit(runner, gemm, configs), heavy - 1
                sweep.Contest(kind, gemm, card, True, times.pop(BASELINE), times).append_to(path)


def _candidates(gemm: Gemm, card: Card) -> list[Config]:
    problem = problem_of(gemm)
    ranked = planner.ranked(problem, card, _CANDIDATES)
    return list(dict.fromkeys([planner.choose(problem, card), *ranked]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits the cost model, and judges the planner.")
    parser.add_argument("step", choices=("sweep", "fit", "judge"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's products")
    parser.add_argument("--heavy", type=int, default=40, help="of them to time at the power limit")
    parser.add_argument("--rounds", type=int, default=8, help="of the fit")
    arguments = parser.parse_args()
    if arguments.step == "sweep":
        _sweep(arguments.files[0], arguments.seed, arguments.heavy)
    contests = [contest for path in arguments.files for contest in sweep.read(path)]
    if arguments.step == "fit":
        for name, value in fit.fit(contests, arguments.rounds)._asdict().items():
            print(f"{name} = {value:g}")
        return
    for kind, verdicts in fit.judge(contests).items():
        timed = list(filter(None, verdicts))
        print(f"{kind}: {len(timed)} of {len(verdicts)} choices were timed")
        for name, speeds in zip(("the best", "cuBLAS"), zip(*timed, strict=True), strict=False):
            print(f"  over {name}: {fit.summary(speeds)}")


if __name__ == "__main__":
    main()
