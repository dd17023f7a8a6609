"""The heat: a brief race of every peer's candidate configurations, to find each one's best."""

import sys
from collections.abc import Callable, Mapping

from hopper_gemm.bench.meter import Contender, Method, refusing
from hopper_gemm.bench.results import Case
from hopper_gemm.bench.runner import Runner
from hopper_gemm.bench.workloads import Gemm
from perf.peers.optional import MissingPeerError

Candidates = dict[str, Contender]  # by name
Peer = Callable[[], Candidates]  # raises MissingPeerError where it is not installed

# At the power limit, like the final: a cool card ranks the configurations differently.
_HEAT = Method("sustained", 0.4, 2)


def entrants(peers: Mapping[str, Peer]) -> dict[str, Candidates]:
    """Each installed peer's candidates, named for both. A peer that is broken has none."""
    found: dict[str, Candidates] = {}
    for peer, candidates in peers.items():
        try:
            found[peer] = {f"{peer} ({name})": refusing(run) for name, run in candidates().items()}
        except MissingPeerError as error:
            print(f"{peer} is skipped: {error}", file=sys.stderr)
        except Exception as error:
            print(f"{peer} failed: {error!r}", file=sys.stderr)
            found[peer] = {}
    return found


def winners(runner: Runner, gemm: Gemm, field: Mapping[str, Candidates]) -> dict[str, str]:
    """The name of each peer's fastest candidate. A peer is left out if all of its own failed."""
    everyone = {name: run for candidates in field.values() for name, run in candidates.items()}
    if not everyone:
        return {}
    case = Case(gemm.shape, gemm.dtype, _HEAT.mode, [], op="heat")
    case = runner.run(case, gemm, everyone, _HEAT)
    # In a case with no contender of ours, a report would take these for ours.
    runner.results.cases.remove(case)
    for result in case.measurements:
        outcome = f"{result.tflops:.0f} TFLOP/s" if result.seconds else f"failed: {result.error}"
        print(f"  {result.contender}: {outcome}", file=sys.stderr)
    seconds = {result.contender: result.seconds for result in case.measurements if result.seconds}
    return {
        peer: min(finishers, key=seconds.__getitem__)
        for peer, candidates in field.items()
        if (finishers := [name for name in candidates if name in seconds])
    }
