"""Self-speculation: draft with the first few loops, and verify with only the rest.

Drafts and outputs are sampled with the same noise, so a draft is right exactly when it equals the
output, for greedy and sampled requests alike.
"""

from stage.api import Token
from stage.scheduler.batch import CodaPurpose, Operation, Pass, Span
from stage.scheduler.cost_model import EngineProfile
from stage.scheduler.sequence import Sequence
from stage.settings import StageSettings

_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.9, 8
_DECAY = 0.99  # evidence fades with every token, so drafting that has stopped is tried again


class Speculator:
    def __init__(self, settings: StageSettings, profile: EngineProfile) -> None:
        self.drafted = self.accepted = 0
        self._profile = profile
        self._max_drafts = min(settings.speculate, settings.token_budget - 1)
        self._draft_loops = settings.draft_loops or profile.loops // 2
        self._ridge_rows = settings.ridge_rows or float("inf")
        self._hits = self._tries = 0.0

    def best_num_drafts(self, streams: int, others: int) -> int:
        """Return the number of drafts, perhaps 0, that promises the most tokens per second.

        `others` cannot draft. They share the streams' batches only while those do not draft either.
        """
        hits, tries = self._hits + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT, self._tries + _PRIOR_WEIGHT

        def speed(drafts: int) -> float:
            if not drafts:
                return (streams + others) / self._cost(streams + others, 0)
            tokens = streams * sum((hits / tries) ** kept for kept in range(drafts + 1)) + others
            return tokens / (self._cost(streams, drafts) + (self._cost(others, 0) if others else 0))

        return max(range(self._max_drafts + 1), key=speed)

    def _cost(self, streams: int, drafts: int) -> float:
        """Return a round's cost in one-row loops. Up to the ridge, more rows cost nothing."""
        coda, deep_loops = self._profile.coda_cost, self._profile.loops - self._draft_loops
        drafting = max(1, streams / self._ridge_rows)
        drafting *= (drafts + 1) * self._draft_loops + drafts * coda
        return drafting + max(1, streams * (drafts + 1) / self._ridge_rows) * (deep_loops + coda)

    def passes(self, sequences: list[Sequence]) -> list[Pass]:
        """Build one round. Verifying reuses the shallow loops, whose KV ignores deeper ones."""
        passes = []
        for step in range(max(sequence.num_drafts for sequence in sequences) + 1):
            fed = [
                Span(s, s.num_computed + step, s.num_computed + step + 1, 0)
                for s in sequences
                if step <= s.num_drafts
            ]
            passes += [Pass(Operation.PRELUDE, fed), *_loops(fed, range(self._draft_loops))]
            if guessing := [span for span in fed if step < span.sequence.num_drafts]:
                shallow = _at(guessing, self._draft_loops)
                passes.append(Pass(Operation.CODA, shallow, CodaPurpose.DRAFT))
        passes += _loops(self._rounds(sequences), range(self._draft_loops, self._profile.loops))
        # A grammar's masks depend on the drafts, so its coda has to wait until those are read.
        free = [sequence for sequence in sequences if not sequence.grammar]
        return [*passes, self.verifying_coda(free)] if free else passes

    def verifying_coda(self, sequences: list[Sequence]) -> Pass:
        return Pass(Operation.CODA, self._rounds(sequences), CodaPurpose.OUTPUT)

    def _rounds(self, sequences: list[Sequence]) -> list[Span]:
        return [
            Span(s, s.num_computed, s.num_computed + s.num_drafts + 1, self._profile.loops)
            for s in sequences
        ]

    def verify(self, drafts: list[Token | None], outputs: list[Token | None]) -> list[Token | None]:
        """Return the outputs up to and including the first that differs from its draft."""
        self._hits *= _DECAY
        self._tries *= _DECAY
        if not drafts:
            return outputs
        right = 0
        for draft, output in zip(drafts, outputs, strict=False):
            if not (draft and output and draft.id == output.id):
                break
            right += 1
        self.drafted += len(drafts)
        self.accepted += right
        self._hits += right
        self._tries += min(right + 1, len(drafts))
        return outputs[: right + 1]


def _loops(spans: list[Span], depths: range) -> list[Pass]:
    return [Pass(Operation.RECURRENT, _at(spans, depth)) for depth in depths]


def _at(spans: list[Span], depth: int) -> list[Span]:
    return [Span(span.sequence, span.start, span.stop, depth) for span in spans]
