"""Learning what work costs on this device, from the time that batches take."""

from stage.api import Costs
from stage.scheduler.batch import Batch, Operation, Purpose

_RATE = 0.2  # the share of an error that one batch corrects
_MOST_SURPRISE = 2  # so that a stall of the machine teaches little


class CostMeter:
    def __init__(self, guess: Costs) -> None:
        self.costs = guess
        self._free_since = 0.0

    def observe(self, batch: Batch, submitted: float, done: float) -> None:
        """Scale each cost by the error, as far as it accounts for the batch. None can reach 0."""
        seconds, self._free_since = done - max(submitted, self._free_since), done
        parts = [cost * amount for cost, amount in zip(self.costs, _amounts(batch), strict=True)]
        if predicted := sum(parts):
            step = _RATE * (min(seconds / predicted, _MOST_SURPRISE) - 1) / predicted
            scaled = (
                cost * (1 + step * part) for cost, part in zip(self.costs, parts, strict=True)
            )
            self.costs = Costs(*scaled)


def _amounts(batch: Batch) -> tuple[float, ...]:
    """How many of each of `Costs` the batch holds."""
    codas = loops = rows = reads = pairs = 0
    for each in batch.passes:
        if each.operation is Operation.RECURRENT:
            loops += 1
            for _, start, stop, *_ in each.spans:
                rows += stop - start
                reads += stop
                pairs += (stop - start) * (start + stop + 1) // 2
        elif each.purpose in (Purpose.OUTPUT, Purpose.DRAFT):
            codas += 1
    return codas, loops, rows, reads, pairs
