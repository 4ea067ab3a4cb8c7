"""Measure the host's time for a step, with a device that takes none.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/scheduler.py
"""

import argparse
import gc
import random
import time
from collections import defaultdict
from statistics import median

from stage.api import Request, SamplingParams, Token
from stage.cache.layout import pages_for
from stage.engine import Engine
from stage.scheduler.batch import CodaPurpose, PassResult
from stage.scheduler.exits import loop_limits
from stage.scheduler.profile import EngineProfile
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings

RUNNING, LOOPS, STEPS, ROUNDS = 256, 4, 300, 15
SHARED, PROMPT, OUTPUTS = 2048, 16, 4096  # tokens of a common prefix, and of each request's own
CASES = {
    "full depth": {"max_num_seqs": RUNNING},
    "traced exits": {"max_num_seqs": RUNNING, "exit_mode": "trace", "exit_trace": (2, 3, 4, 3, 2)},
    "pool full": {"max_num_seqs": 2 * RUNNING, "page_growth": "reserved", "watermark": 0},
}


class Nothing:
    """A runner, its ticket and a connector, none of which does any work."""

    def submit(self, batch):
        Nothing.submitted = time.perf_counter()
        self.batch = batch
        return self

    def done(self):
        return True

    def collect(self):
        token = [Token(0, LOOPS, 0.0)]
        tokens = {None: None, CodaPurpose.CHUNK: [], CodaPurpose.OUTPUT: token}
        return [
            PassResult([], [tokens[p.purpose]] * len(p.spans) * bool(p.purpose))
            for p in self.batch.passes
        ]

    def poll(self):
        return []


def filled_engine(waiting: int, case: str) -> Engine:
    """Return an engine with 256 endless streams, and others that wait for a slot or pages."""
    settings, nothing = StageSettings(**CASES[case]), Nothing()
    # With pages reserved, the pool has room for the streams and for no other request.
    pages = RUNNING * pages_for(PROMPT + OUTPUTS - 1) + SHARED // 16
    profile = EngineProfile(pages, 10**6, loop_limits(settings, LOOPS, False))
    engine = Engine(Scheduler(settings, profile, nothing, nothing), nothing, nothing)
    rng = random.Random(0)
    for number in range(RUNNING + waiting):
        while number == 1 and not engine.requests["0"].depths:  # the first caches the prefix
            engine.step()
        prompt = (0,) * SHARED + tuple(rng.randrange(1000) for _ in range(PROMPT))
        engine.add(Request(str(number), prompt, SamplingParams(OUTPUTS, seed=number)))
    while not all(engine.requests[str(number)].depths for number in range(RUNNING)):
        engine.step()
    return engine


def step_times(engine: Engine) -> dict[str, float]:
    """Return the mean milliseconds from the start of a step to its submit, and to its end."""
    scheduling = whole = 0.0
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.step()
        whole += time.perf_counter() - began
        scheduling += Nothing.submitted - began
    return {"scheduling": scheduling / STEPS * 1e3, "with results": whole / STEPS * 1e3}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = {
        f"{case}, {waiting} waiting": filled_engine(waiting, case)
        for case in CASES
        for waiting in (400, 4000)
    }
    gc.freeze()  # as a worker does
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for case, engine in cases.items():
            for part, milliseconds in step_times(engine).items():
                rounds[f"{case}, {part}"].append(milliseconds)
    for name, means in rounds.items():
        print(f"{name}: {median(means):.2f} ms a step ({min(means):.2f} to {max(means):.2f})")


if __name__ == "__main__":
    main()
