"""The time that batches take: the latest ones as they were, and what they teach about costs."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from operator import mul

from stage.api import Costs, StepRecord
from stage.scheduler.batch import Batch, CodaPurpose, Operation
from stage.scheduler.sequence import WorkKey

_RATE = 0.2  # the share of an error that one batch corrects
_MOST_SURPRISE = 2  # so that a stall of the machine teaches little
_REMEMBERED = 8192  # batches
_SMALL_MODEL = Costs(coda=1e-3, loop=1e-2, row=1e-3, kv_read=1e-6, attention=1e-7)


@dataclass(frozen=True)
class EngineProfile:
    pages: int
    loops: int
    coda_cost: float = 0.0  # of a prelude and a coda, in loops
    costs: Costs = _SMALL_MODEL  # a guess, until batches have been timed


class CostModel:
    def __init__(self, guess: Costs) -> None:
        self.costs = guess
        self.timed: Counter[CodaPurpose | None] = Counter()  # batches, by their last pass
        self._free_since = 0.0
        self._latest: deque[tuple[tuple[WorkKey, ...], float, float, int, int, int]] = deque(
            maxlen=_REMEMBERED
        )

    @property
    def steps(self) -> list[StepRecord]:
        to_wall_clock = time.time() - time.perf_counter()
        return [
            StepRecord(
                " + ".join(work.name for work in works), began + to_wall_clock, seconds, *sizes
            )
            for works, began, seconds, *sizes in self._latest
        ]

    def predict(self, batch: Batch) -> float:
        """Roughly. A row of a prelude or a coda counts like one of a loop."""
        codas, loops, _, reads, pairs = _amounts(batch)
        rows = sum(span.stop - span.start for each in batch.passes for span in each.spans)
        return float(sum(map(mul, self.costs, (codas, loops, rows, reads, pairs))))

    def observe(self, batch: Batch, submitted: float, done: float) -> None:
        """Scale each cost by the error, as far as it accounts for the batch. None can reach 0."""
        seconds, self._free_since = done - max(submitted, self._free_since), done
        amounts = _, _, rows, reads, _ = _amounts(batch)
        self._latest.append(
            (batch.works, done - seconds, seconds, len(batch.sequences), rows, reads)
        )
        self.timed[batch.passes[-1].purpose] += 1
        parts = [cost * amount for cost, amount in zip(self.costs, amounts, strict=True)]
        if predicted := sum(parts):
            step = _RATE * (min(seconds / predicted, _MOST_SURPRISE) - 1) / predicted
            scaled = (
                cost * (1 + step * part) for cost, part in zip(self.costs, parts, strict=True)
            )
            self.costs = Costs(*scaled)


def _amounts(batch: Batch) -> tuple[int, int, int, int, int]:
    """How many of each of `Costs` the batch holds."""
    codas = loops = rows = reads = pairs = 0
    for each in batch.passes:
        if each.operation is Operation.RECURRENT:
            loops += 1
            for _, start, stop, *_ in each.spans:
                rows += stop - start
                reads += stop
                pairs += (stop - start) * (start + stop + 1) // 2
        elif each.purpose in (CodaPurpose.OUTPUT, CodaPurpose.DRAFT):
            codas += 1
    return codas, loops, rows, reads, pairs
