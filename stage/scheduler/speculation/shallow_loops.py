"""Self-speculation: a looped model drafts with its first few loops, and verifies with the rest."""

from stage.scheduler.batch import CodaPurpose, Operation, Pass, Span
from stage.scheduler.cost_model import EngineProfile
from stage.scheduler.sequence import Sequence
from stage.settings import StageSettings

_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.9, 8
_DECAY = 0.99  # evidence fades with every token, so drafting that has stopped is tried again


class ShallowLoops:
    def __init__(self, settings: StageSettings, profile: EngineProfile) -> None:
        self._profile = profile
        self._max_drafts = settings.speculate
        self._draft_loops = settings.draft_loops or profile.loops // 2
        self._ridge_rows = settings.ridge_rows or float("inf")
        self._hits = self._tries = 0.0

    def plan(self, sequences: list[Sequence], streams: int, others: int) -> list[int]:
        """Give all the one number of drafts that promises the most tokens a second.

        The `others` have to wait while these draft.
        """
        hits, tries = self._hits + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT, self._tries + _PRIOR_WEIGHT

        def speed(drafts: int) -> float:
            if not drafts:
                return (streams + others) / self._cost(streams + others, 0)
            tokens = streams * sum((hits / tries) ** kept for kept in range(drafts + 1)) + others
            return tokens / (self._cost(streams, drafts) + (self._cost(others, 0) if others else 0))

        return [max(range(self._max_drafts + 1), key=speed)] * len(sequences)

    def propose(self, sequences: list[Sequence]) -> list[Pass]:
        """Run each token and draft through the first loops, whose KV ignores the deeper ones.

        A sequence without drafts comes along for its one token, and so stays in step.
        """
        if not (most := max((sequence.num_drafts for sequence in sequences), default=0)):
            return []
        passes = []
        for step in range(most + 1):
            fed = [sequence for sequence in sequences if step <= sequence.num_drafts]
            if step:
                passes.append(Pass(Operation.PRELUDE, _rows(fed, step, 0)))
            for depth in range(self._draft_loops):
                passes.append(Pass(Operation.RECURRENT, _rows(fed, step, depth)))
            if guessing := [sequence for sequence in fed if step < sequence.num_drafts]:
                shallow = _rows(guessing, step, self._draft_loops)
                passes.append(Pass(Operation.CODA, shallow, CodaPurpose.DRAFT))
        for sequence in sequences:
            sequence.depth = self._draft_loops
        return passes

    def observe(self, drafted: int, accepted: int) -> None:
        self._hits = self._hits * _DECAY + accepted
        self._tries = self._tries * _DECAY + min(accepted + 1, drafted)

    def _cost(self, streams: int, drafts: int) -> float:
        """Return a round's cost in one-row loops. Up to the ridge, more rows cost nothing."""
        coda, deep_loops = self._profile.coda_cost, self._profile.loops - self._draft_loops
        drafting = max(1, streams / self._ridge_rows)
        drafting *= (drafts + 1) * self._draft_loops + drafts * coda
        return drafting + max(1, streams * (drafts + 1) / self._ridge_rows) * (deep_loops + coda)


def _rows(sequences: list[Sequence], step: int, depth: int) -> list[Span]:
    return [Span(s, s.num_computed + step, s.num_computed + step + 1, depth) for s in sequences]
