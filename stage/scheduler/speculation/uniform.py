"""What the proposers that draft with the model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from stage.scheduler.batch import Span
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.sequence import Sequence
from stage.settings import StageSettings

StepTime = Callable[[int, int], float]  # the seconds of a step of so many loops, and rows a stream

_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.9, 8
_DECAY = 0.99  # evidence fades with every token, so drafting that has stopped is tried again


class UniformProposer(ABC):
    """Such a proposer gives all streams one number of drafts, since they share its passes."""

    def __init__(self, settings: StageSettings, cost_model: CostModel) -> None:
        self._cost_model, self._max_drafts = cost_model, settings.speculate
        self._hits = self._tries = 0.0

    @abstractmethod
    def round_s(self, drafts: int, step_s: StepTime) -> float:
        """Return the seconds in which the streams make so many drafts each, and verify them."""

    def plan(self, sequences: list[Sequence], streams: int, others: int) -> list[int]:
        """Choose the number that promises the most tokens a second.

        The `others` have to wait while these draft.
        """
        hits, tries = self._hits + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT, self._tries + _PRIOR_WEIGHT
        costs, loops = self._cost_model.costs_of_drafts, self._cost_model.loops
        length = sum(each.num_computed for each in sequences) // max(1, len(sequences))

        def plain_s(rows: int) -> float:
            return costs.step(loops, rows, rows * length) if rows else 0

        def step_s(loops: int, rows: int) -> float:
            return costs.step(loops, streams * rows, streams * length)

        def speed(drafts: int) -> float:
            if not drafts:
                return (streams + others) / plain_s(streams + others)
            tokens = streams * sum((hits / tries) ** kept for kept in range(drafts + 1)) + others
            return tokens / (self.round_s(drafts, step_s) + plain_s(others))

        return [max(range(self._max_drafts + 1), key=speed)] * len(sequences) if sequences else []

    def observe(self, drafted: int, accepted: int) -> None:
        self._hits = self._hits * _DECAY + accepted
        self._tries = self._tries * _DECAY + min(accepted + 1, drafted)


def rows_at(sequences: list[Sequence], step: int, depth: int) -> list[Span]:
    """Return each sequence's row that lies `step` after the token with which its round starts."""
    return [
        Span(s.view, s.num_computed + step, s.num_computed + step + 1, depth) for s in sequences
    ]
