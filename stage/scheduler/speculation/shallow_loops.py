"""Self-speculation: a looped model drafts with its first few loops, and verifies with the rest."""

from stage.scheduler.batch import CodaPurpose, Operation, Pass, Span
from stage.scheduler.cost_model import CostModel
from stage.scheduler.sequence import Sequence
from stage.settings import StageSettings

_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.9, 8
_DECAY = 0.99  # evidence fades with every token, so drafting that has stopped is tried again


class ShallowLoops:
    def __init__(self, settings: StageSettings, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._max_drafts = settings.speculate
        self._draft_loops = settings.draft_loops or cost_model.loops // 2
        self._hits = self._tries = 0.0

    def plan(self, sequences: list[Sequence], streams: int, others: int) -> list[int]:
        """Give all the one number of drafts that promises the most tokens a second.

        The `others` have to wait while these draft.
        """
        hits, tries = self._hits + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT, self._tries + _PRIOR_WEIGHT

        costs, loops = self._cost_model.costs_of_drafts, self._cost_model.loops
        length = sum(each.num_computed for each in sequences) // max(1, len(sequences))

        def step_s(loops: int, rows: int, sequences: int) -> float:
            return costs.step(loops, rows, sequences * length) if rows else 0

        def speed(drafts: int) -> float:
            if not drafts:
                return (streams + others) / step_s(loops, streams + others, streams + others)
            tokens = streams * sum((hits / tries) ** kept for kept in range(drafts + 1)) + others
            drafting_s = (drafts + 1) * step_s(self._draft_loops, streams, streams) - costs.coda
            verifying_s = step_s(loops - self._draft_loops, streams * (drafts + 1), streams)
            return tokens / (drafting_s + verifying_s + step_s(loops, others, others))

        return [max(range(self._max_drafts + 1), key=speed)] * len(sequences) if sequences else []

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


def _rows(sequences: list[Sequence], step: int, depth: int) -> list[Span]:
    return [
        Span(s.view, s.num_computed + step, s.num_computed + step + 1, depth) for s in sequences
    ]
