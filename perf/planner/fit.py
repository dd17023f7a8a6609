"""Fits the cost model's rates to a sweep's times, and judges the planner by them."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from hopper_gemm.bench.runner import problem_of
from hopper_gemm.plan.config import Config, cluster_of
from hopper_gemm.plan.gemm import cost, planner
from hopper_gemm.plan.gemm.grid import Grid, resident_workers
from hopper_gemm.plan.gemm.plan import make_plan
from hopper_gemm.plan.gemm.rates import RATES, Rates
from hopper_gemm.plan.gemm.spec import GemmSpec
from perf.planner.sweep import Contest

# A sweep says little about these, and would bend them to explain something else. The
# energies were fitted to sustained runs, beside the ablations.
_KNOWN = ("l2_usable", "item_bandwidth", "throttling", "workspace_price")
_FREE = [name for name in Rates._fields if name not in _KNOWN and not name.endswith("_energy")]
_CONTENDERS = 24  # of each contest: the fastest, and as many that the model holds to be


class Verdict(NamedTuple):
    """A config's speed."""

    over_best: float
    over_cublas: float


class _Field:
    """The configs of one contest that a fit looks at."""

    def __init__(self, contest: Contest) -> None:
        self._contest, problem = contest, problem_of(contest.gemm)
        self._kernels: dict[tuple[cost.Job, GemmSpec, int | None], list[tuple[Grid, float]]] = {}
        for text, time in contest.times.items():
            plan = make_plan(problem, Config.parse(text), contest.card)
            config, cluster = plan.config, cluster_of(plan.config)
            counts = resident_workers(plan.card, None, math.prod(cluster), hybrid=True)
            grid = (
                cluster,
                *((config.workers,) * 2 if config.workers else counts),
                config.max_splits or 1,
            )
            kernel = cost.Job.of(plan.problem, plan.operands), plan.spec, config.width
            self._kernels.setdefault(kernel, []).append((grid, time))
        self._narrow_down()

    def _narrow_down(self) -> None:
        """Drops the configs that are slow, and that the model knows to be."""
        times, predicted = self._times(), self.predict(RATES)
        self.weights = np.maximum(times.min() / times, predicted.min() / predicted) ** 8
        keeps = self.weights >= np.sort(self.weights)[-_CONTENDERS:][0]
        verdicts = iter(keeps)
        kept = {key: [x for x in grids if next(verdicts)] for key, grids in self._kernels.items()}
        self._kernels = {key: grids for key, grids in kept.items() if grids}
        self.weights, self.times = self.weights[keeps] / self.weights[keeps].sum(), times[keeps]

    def _times(self) -> np.ndarray:
        return np.array([time for grids in self._kernels.values() for _, time in grids])

    def predict(self, rates: Rates) -> np.ndarray:
        contest, times = self._contest, []
        rates = _as_timed(rates, contest.is_throttled)
        for (job, spec, width), grids in self._kernels.items():
            model = cost.Model(job, spec, contest.card, width, rates)
            times += [model.time(grid) for grid, _ in grids]
        return np.array(times)

    def residuals(self, rates: Rates) -> np.ndarray:
        """Ranking matters more than the level, and among the fast configs most."""
        errors = np.log(self.predict(rates) / self.times)
        level = errors @ self.weights
        weight = 2 if self._contest.is_throttled else 1  # those are few
        return np.append(4 * weight * (errors - level) * self.weights**0.5, 0.6 * weight * level)


def fit(contests: Sequence[Contest], rounds: int) -> Rates:
    """The rates, starting from those in use."""
    fields, start = list(map(_Field, contests)), np.log([getattr(RATES, name) for name in _FREE])

    def rates_of(logs: np.ndarray) -> Rates:
        return RATES._replace(**dict(zip(_FREE, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = rates_of(logs)
        return np.concatenate([0.1 * (logs - start), *(x.residuals(rates) for x in fields)])

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.08, max_nfev=rounds).x
    return Rates(*(float(f"{value:.3g}") for value in rates_of(logs)))


def judge(contests: Sequence[Contest]) -> dict[str, list[Verdict | None]]:
    """By kind, how the planner's choices did. None is a choice that its contest did not time."""
    verdicts = defaultdict(list)
    last = {(x.gemm, x.card): x for x in contests}  # a throttled one follows its quick one
    for contest in last.values():
        times = contest.times
        time = times.get(str(planner.choose(problem_of(contest.gemm), contest.card)))
        verdict = Verdict(min(times.values()) / time, contest.cublas / time) if time else None
        verdicts[contest.kind].append(verdict)
    return verdicts


def summary(speeds: Sequence[float]) -> str:
    return f"mean {statistics.geometric_mean(speeds):.3f}, worst {min(speeds):.3f}"


@functools.lru_cache(maxsize=2)
def _as_timed(rates: Rates, is_throttled: bool) -> Rates:
    """The rates of the time alone, in a contest."""
    return rates._replace(throttling=rates.throttling * is_throttled, workspace_price=0)
