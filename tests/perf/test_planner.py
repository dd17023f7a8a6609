"""The planner against its recorded sweeps, which need no card."""

import itertools
import statistics

from hopper_gemm.plan.gemm.rates import RATES
from perf.planner import fit, sweep
from tests.helpers import ROOT

CONTESTS = list(sweep.read(ROOT / "perf/results/unseen-h100.jsonl.xz"))


def test_on_unseen_products_the_choice_stays_near_the_best():
    verdicts = list(itertools.chain(*fit.judge(CONTESTS).values()))
    timed = list(filter(None, verdicts))
    assert len(timed) > 0.9 * len(verdicts)
    assert statistics.geometric_mean(x.over_best for x in timed) > 0.97


def test_the_fit_finds_a_launch_that_has_become_slower():
    slower = [
        x._replace(times={name: time + 2 for name, time in x.times.items()})
        for x in CONTESTS
        if x.kind == "small"
    ]
    assert fit.fit(slower[:6], rounds=4).launch > RATES.launch + 0.5
