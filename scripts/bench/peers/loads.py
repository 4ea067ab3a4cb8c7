"""The loads that compare.py sends, and the pace of each."""

from pathlib import Path

from pdloop.bench.result import Result, Settings
from pdloop.bench.runner import arrivals, run
from pdloop.bench.workload import Workload, fixed
from stage.api import SetupError

from lib.serving import azure_lengths

AZURE, SHORT, LONG = CLOSED = ("azure", "short", "long")
POISSON = {"poisson-50": 0.5, "poisson-90": 0.9}  # shares of vLLM's capacity
LOADS = (*CLOSED, *POISSON)

Workloads = dict[str, Workload]


def first_row(round_number: int) -> int:
    """Return where a round's stretch of the trace begins."""
    return 1000 + 300 * (round_number - 1)


def make(trace: Path, round_number: int) -> Workloads:
    """Return a round's workloads. Each has its own prompts, so that none finds another's cached."""
    skip = first_row(round_number)
    return {
        SHORT: fixed(128, 128, 2),
        LONG: fixed(2048, 4, 2),
        **{load: azure_lengths(trace, skip=skip) for load in (AZURE, *POISSON)},
    }


def send(url: str, load: str, workloads: Workloads, label: str, capacity: float = 0) -> Result:
    workload = workloads[load]
    if load not in POISSON:
        result = run(url, workload, clients=8 if load == AZURE else 1, label=label)
    elif capacity:
        result = run(url, workload, rate=rate_for(workload, POISSON[load] * capacity), label=label)
    else:
        raise SetupError("the Poisson loads have no rate, since vLLM has no figure for azure")
    if result.summary.unfinished:
        raise KeyboardInterrupt
    return result


def rate_for(workload: Workload, mean_rate: float) -> float:
    """Return the rate at which this workload's seeded arrivals average exactly `mean_rate`.

    Two dozen draws stray from their expected mean by a fifth, which could turn 90% into overload.
    """
    unit = Settings(url="", model="", workload=workload.source, rate=1, timeout_s=0)
    times = arrivals(workload, unit)
    return mean_rate * times[-1] / (len(times) - 1)
