"""What a running sequence needs next."""

from collections.abc import Callable
from dataclasses import dataclass

from stage.api import Leg, SamplingParams, Token
from stage.scheduler.batch import Span
from stage.scheduler.kv_cache_manager import Memory
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.speculation import Speculation


@dataclass(frozen=True)
class Progress:
    queues: WorkQueues
    memory: Memory
    speculation: Speculation
    chunk_work: WorkKey  # with which the policy starts a chunk
    may_leave_early: Callable[[SamplingParams], bool]

    def start(self, sequence: Sequence) -> None:
        sequence.status, sequence.has_advanced = RequestStatus.ACTIVE, False
        self.queues.running[sequence] = None
        if self.may_leave_early(sequence.request.params):
            self.queues.shallow.add(sequence)
        self.resume(sequence)

    def resume(self, sequence: Sequence) -> None:
        """For one that was just admitted, or has just completed a chunk."""
        if sequence.exit is not None:
            self.loop_or_leave(sequence)
        elif sequence.computed < sequence.chunked_len:
            self.queues.move(sequence, self.chunk_work)
        elif sequence.request.leg is Leg.EXPORT:
            self.queues.remove(sequence)
            sequence.status = RequestStatus.TRANSFERRING
        elif sequence.request.params.max_tokens == 0:
            self.queues.move(sequence, None)
        elif sequence.computed == len(sequence.tokens):
            self.queues.move(sequence, WorkKey.DECODE_CODA)
        else:
            self.next_tokens([sequence])

    def loop_or_leave(self, sequence: Sequence) -> None:
        plan = sequence.exit
        assert plan is not None
        if sequence.depth < plan.earliest:
            self.queues.move(sequence, WorkKey.DECODE_RECURRENT)
        elif sequence.depth == plan.latest:
            sequence.computed, sequence.exit = sequence.computed + 1, None
            self.queues.move(sequence, WorkKey.DECODE_CODA)
        else:
            self.queues.move(sequence, None)
            self.queues.at_gate.add(sequence)

    def next_tokens(self, sequences: list[Sequence]) -> None:
        """A round of speculation if that pays and has room, else one token if that has room."""
        shallow = self.queues.shallow
        best = self.speculation.best_drafts(len(self.queues.running) - len(shallow), len(shallow))
        for sequence in sequences:
            left = sequence.final_len - sequence.computed
            drafts = 0 if sequence in shallow else min(best, left - 1)
            if not left:
                self.queues.move(sequence, None)
            elif drafts and self.memory.grow(sequence, sequence.computed + drafts + 1):
                sequence.drafting = drafts
                self.queues.move(sequence, WorkKey.SPECULATIVE)
            elif self.memory.grow(sequence, sequence.computed + 1):
                self.queues.move(sequence, WorkKey.DECODE_PRELUDE)
            else:
                self.queues.move(sequence, None)
                self.queues.starved[sequence] = None

    def gated(self, span: Span, gate: float) -> None:
        assert span.gate is not None
        span.gate.observe(span.depth + 1, gate)
        if span.sequence in self.queues.at_gate:
            self.queues.at_gate.remove(span.sequence)
            self.loop_or_leave(span.sequence)

    def sampled(self, sequence: Sequence, tokens: list[Token | None]) -> list[Token | None]:
        """Which of a coda's tokens are outputs. The KV of wrong drafts is simply written over."""
        tokens = self.speculation.verify(sequence.drafts, tokens)
        if sequence.drafts:
            sequence.drafts = []
            sequence.computed += len(tokens)
            self.next_tokens([sequence])
        return tokens
