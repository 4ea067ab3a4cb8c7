"""Predicts how long a batch takes, with costs that it learns from the batches that have run."""

import time
from collections import Counter, deque
from operator import mul

from stage.api import Costs, StepRecord
from stage.scheduler.batch import Batch, CodaPurpose, Operation
from stage.scheduler.sequence import WorkKey

_LEARNING_RATE = 0.2  # the share of an error that one batch corrects
_MAX_RATIO = 2  # of measured to predicted time, so that a stall of the machine teaches little
_HISTORY = 8192  # batches
SMALL_MODEL = Costs(coda=1e-3, loop=1e-2, row=1e-3, kv_read=1e-6, attention=1e-7)


class CostModel:
    def __init__(
        self, guess: Costs, loops: int = 1, ridge_rows: float | None = None, step_s: float = 0
    ) -> None:
        self.costs, self.loops, self._ridge_rows = guess, loops, ridge_rows
        self.step_s = step_s or guess.step(loops, 1, 0)  # that gives a lone stream a token
        self._coda_share = guess.coda / guess.loop
        self.timed: Counter[CodaPurpose | None] = Counter()  # batches, by their last pass
        self._free_since = 0.0
        self._history: deque[tuple[tuple[WorkKey, ...], StepRecord]] = deque(maxlen=_HISTORY)

    @property
    def costs_of_drafts(self) -> Costs:
        """The costs by which drafts are planned, with a row and a coda as fixed shares of a loop.

        Batches of streams differ too little in size to teach what a row costs. And a draft's coda
        shares its batch, so it has none of the overhead that is learned with the others.
        """
        loop, row = self.costs.loop, self.costs.row
        row = loop / self._ridge_rows if self._ridge_rows else row
        return self.costs._replace(coda=loop * self._coda_share, row=row)

    @property
    def steps(self) -> list[StepRecord]:
        """The latest batches. Their work is named here, so that no step pays for it."""
        offset = time.time() - time.perf_counter()  # to the wall clock
        return [
            step._replace(work=" + ".join(work.name for work in works), began=step.began + offset)
            for works, step in self._history
        ]

    def predict(self, batch: Batch) -> float:
        """Estimate a batch's seconds. A row of a prelude or a coda counts like one of a loop."""
        codas, loops, _, reads, pairs = _amounts(batch)
        rows = sum(span.stop - span.start for each in batch.passes for span in each.spans)
        rows += round(sum(each.piece.cost for each in batch.passes if each.piece))
        return float(sum(map(mul, self.costs, (codas, loops, rows, reads, pairs))))

    def observe(self, batch: Batch, submitted: float, done: float) -> float:
        """Correct each cost by its share of the batch's time, and return that time."""
        seconds, self._free_since = done - max(submitted, self._free_since), done
        amounts = _, _, rows, reads, _ = _amounts(batch)
        record = StepRecord("", done - seconds, seconds, len(batch.sequences), rows, reads)
        self._history.append((batch.works, record))
        self.timed[batch.passes[-1].purpose] += 1
        parts = list(map(mul, self.costs, amounts))
        if predicted := sum(parts):
            step = _LEARNING_RATE * (min(seconds / predicted, _MAX_RATIO) - 1) / predicted
            self.costs = Costs(*map(mul, self.costs, (1 + step * part for part in parts)))
        return seconds


def _amounts(batch: Batch) -> tuple[int, int, int, int, int]:
    """Count how often the batch incurs each field of `Costs`."""
    codas = loops = rows = reads = pairs = 0
    for each in batch.passes:
        if each.operation is Operation.RECURRENT:
            loops += 1
            for span in each.spans:
                start, stop = span.start, span.stop
                rows += stop - start
                reads += stop
                pairs += (stop - start) * (start + stop + 1) // 2
        elif each.purpose in (CodaPurpose.OUTPUT, CodaPurpose.DRAFT):
            codas += 1
    return codas, loops, rows, reads, pairs
