"""Fits the cost model's rates to measurements.

    python -m perf.fit_planner sweep sweep.json             # on a Hopper card, about four minutes
    python -m perf.fit_planner fit sweep.json               # anywhere; prints cost.py's rates
    python -m perf.fit_planner sweep fresh.json --seed 2    # shapes that it was not fitted to
    python -m perf.fit_planner judge fresh.json             # the planner's choice against the best

The sweep times the planner's best candidates on random shapes.
"""

import argparse
import math
import random
import statistics
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from hopper_gemm.bench.machine import planning_card
from hopper_gemm.bench.meter import Method
from hopper_gemm.bench.results import Case, Results
from hopper_gemm.bench.runner import open_runner, plan_of, problem_of
from hopper_gemm.bench.shapes import Shape
from hopper_gemm.bench.workloads import Gemm
from hopper_gemm.plan.card import H100, H200, Card
from hopper_gemm.plan.config import Config, cluster_of
from hopper_gemm.plan.gemm import cost, planner
from hopper_gemm.plan.gemm.grid import resident_workers
from hopper_gemm.plan.gemm.plan import make_plan
from hopper_gemm.runtime.precompile import fill_cache

# Above this a call reaches the power limit, and only long windows rank configs rightly.
HEAVY_FLOPS = 3e10
# The data say little about these, or would bend them to explain something else.
KNOWN_RATES = ("dram_efficiency", "l2_usable", "item_store", "fill_bandwidth", "l2_energy")


def random_shapes(seed: int, each: int) -> list[Shape]:
    """Steps of a server, mid-sized products, layers of a training step, and weight gradients."""
    generator = random.Random(seed)

    def size(low: int, high: int, multiple: int) -> int:
        drawn = math.exp(generator.uniform(math.log(low), math.log(high)))
        return max(multiple, round(drawn / multiple) * multiple)

    def weight() -> tuple[int, int]:
        sides = [size(1024, 8192, 256), size(1024, 28672, 256)]
        generator.shuffle(sides)
        return sides[0], sides[1]

    shapes = []
    for index in range(each):
        shapes += [
            Shape(size(1, 64, 1), *weight()),
            Shape(size(17, 512, 1), *weight()),
            Shape(size(129, 2500, 1), *weight()),
            Shape(size(256, 4096, 8), size(256, 4096, 64), size(512, 8192, 64)),
            Shape(size(4096, 32768, 1024), size(1024, 12288, 256), size(768, 8192, 256))
            if index % 3
            else Shape(size(768, 3072, 256), size(768, 3072, 256), size(16384, 65536, 8192), "tn"),
        ]
    return shapes


def sweep(path: Path, shapes: list[Shape]) -> None:
    card = planning_card()
    candidates = {
        gemm: [
            planner.choose(problem_of(gemm), card),
            *planner.ranked(problem_of(gemm), card, 6 if gemm.flops > HEAVY_FLOPS else 32),
        ]
        for gemm in map(Gemm, shapes)
    }
    for gemm, configs in candidates.items():
        if min(gemm.shape.m, gemm.shape.n) >= 4096:
            configs.append(Config())
    plans = [plan_of(gemm, config) for gemm, configs in candidates.items() for config in configs]
    fill_cache(kernel for plan in plans for kernel in plan.kernels())
    with open_runner() as runner:
        for gemm, configs in candidates.items():
            heavy = gemm.flops > HEAVY_FLOPS
            method = Method("burst", 0.36, 2) if heavy else Method("burst", 0.003, 3, 0.001)
            runner.gemm(gemm, {str(config): config for config in configs}, method)
            runner.results.save(path)


class Contest:
    """The configs that were timed on one shape."""

    def __init__(self, case: Case, card: Card) -> None:
        timed = [result for result in case.measurements[1:] if result.seconds]
        problem = problem_of(Gemm(case.shape, case.dtype))
        self.plans = [make_plan(problem, Config.parse(x.contender), card) for x in timed]
        self.microseconds = np.array([statistics.median(x.round_seconds) * 1e6 for x in timed])

    def predict(self, rates: cost.Rates) -> np.ndarray:
        times = []
        for plan in self.plans:
            job = cost.Job.of(plan.problem, plan.operands)
            cluster = cluster_of(plan.config)
            workers = resident_workers(plan.card, None, math.prod(cluster), hybrid=True)
            model = cost.Model(job, plan.spec, plan.card, plan.config.width, rates)
            times.append(model.time(cluster, *workers, plan.config.max_splits or 1))
        return np.array(times)

    def residuals(self, rates: cost.Rates) -> np.ndarray:
        """Ranking matters more than the level, and among the fast configs most."""
        errors = np.log(self.predict(rates) / self.microseconds)
        weights = (self.microseconds.min() / self.microseconds) ** 3
        level = np.average(errors, weights=weights)
        return np.append((errors - level) * weights * 5 / math.sqrt(len(errors)), level)

    def regret(self, rates: cost.Rates) -> float:
        return float(self.microseconds[self.predict(rates).argmin()] / self.microseconds.min())


def contests_in(paths: list[Path]) -> list[Contest]:
    return [
        Contest(case, H200 if "H200" in results.machine["card"] else H100)
        for results in map(Results.load, paths)
        for case in results.cases
        if not case.skipped
    ]


def judge(contests: list[Contest]) -> None:
    """The first config of each contest was the planner's choice."""
    speeds = [float(x.microseconds.min() / x.microseconds[0]) for x in contests]
    mean = statistics.geometric_mean(speeds)
    print(f"the planner's choice over the best candidate: mean {mean:.3f}, worst {min(speeds):.3f}")


def fit(contests: list[Contest]) -> cost.Rates:
    start = np.log(cost.RATES)
    pull = np.array([2.0 if name in KNOWN_RATES else 0.1 for name in cost.Rates._fields])

    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = cost.Rates(*np.exp(logs).tolist())
        return np.concatenate([pull * (logs - start), *(c.residuals(rates) for c in contests)])

    bounds = start - 1, start + 1  # further off, a rate would no longer mean what its name says
    logs = least_squares(
        residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.05, max_nfev=30
    ).x
    rates = cost.Rates(*(float(f"{value:.3g}") for value in np.exp(logs)))
    regrets = [contest.regret(rates) for contest in contests]
    print(rates)
    print(f"chosen over best time: mean {np.mean(regrets):.3f}, worst {max(regrets):.3f}")
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fits the cost model's rates to measurements.")
    parser.add_argument("step", choices=("sweep", "fit", "judge"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's shapes")
    arguments = parser.parse_args()
    if arguments.step == "sweep":
        sweep(arguments.files[0], random_shapes(arguments.seed, each=16))
    elif arguments.step == "fit":
        fit(contests_in(arguments.files))
    else:
        judge(contests_in(arguments.files))
