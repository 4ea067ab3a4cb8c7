"""Moves each running sequence to the queue of the work that it needs next."""

from collections.abc import Callable
from dataclasses import dataclass

from stage.api import Phase, SamplingParams, Token
from stage.scheduler.batch import Span
from stage.scheduler.kv_cache_manager import KVCacheManager
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.speculation import Speculator


@dataclass(frozen=True)
class Transitions:
    queues: WorkQueues
    kv_cache: KVCacheManager
    speculator: Speculator
    chunk_work: WorkKey  # with which the policy starts a chunk
    may_exit_early: Callable[[SamplingParams], bool]

    def start(self, sequence: Sequence) -> None:
        sequence.status, sequence.has_advanced = RequestStatus.ACTIVE, False
        self.queues.running[sequence] = None
        if self.may_exit_early(sequence.request.params):
            self.queues.early_exiting.add(sequence)
        self.resume(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Queue a sequence that was just admitted, or that has just completed a chunk."""
        if sequence.exit_rule is not None:
            self.loop_or_exit(sequence)
        elif sequence.num_computed < sequence.prefill_len:
            self.queues.move(sequence, self.chunk_work)
        elif sequence.request.phase is Phase.EXPORT:
            self.queues.remove(sequence)
            sequence.status = RequestStatus.TRANSFERRING
        elif sequence.request.params.max_tokens == 0:
            self.queues.move(sequence, None)
        elif sequence.num_computed == len(sequence.tokens):
            self.queues.move(sequence, WorkKey.DECODE_CODA)
        else:
            self.next_tokens([sequence])

    def loop_or_exit(self, sequence: Sequence) -> None:
        rule = sequence.exit_rule
        assert rule is not None
        if sequence.depth < rule.earliest:
            self.queues.move(sequence, WorkKey.DECODE_RECURRENT)
        elif sequence.depth == rule.latest:
            sequence.num_computed, sequence.exit_rule = sequence.num_computed + 1, None
            self.queues.move_to_sample(sequence, WorkKey.DECODE_CODA)
        else:
            self.queues.move(sequence, None)
            self.queues.awaiting_gate.add(sequence)

    def next_tokens(self, sequences: list[Sequence]) -> None:
        """Queue a round of speculation if it pays, else one token, as far as pages allow."""
        early_exiting = self.queues.early_exiting
        num_drafting = len(self.queues.running) - len(early_exiting)
        best = self.speculator.best_num_drafts(num_drafting, len(early_exiting))
        for sequence in sequences:
            left = sequence.max_kv_len - sequence.num_computed
            drafts = min(best, left - 1) if best and sequence not in early_exiting else 0
            if not left:
                self.queues.move(sequence, None)
            elif drafts and self.kv_cache.grow(sequence, sequence.num_computed + drafts + 1):
                sequence.num_drafts = drafts
                self.queues.move_to_sample(sequence, WorkKey.SPECULATIVE)
            elif self.kv_cache.grow(sequence, sequence.num_computed + 1):
                self.queues.move(sequence, WorkKey.DECODE_PRELUDE)
            else:
                self.queues.move(sequence, None)
                self.queues.awaiting_page[sequence] = None

    def on_gate(self, span: Span, gate: float) -> None:
        assert span.gate is not None
        span.gate.observe(span.depth + 1, gate)
        if span.sequence in self.queues.awaiting_gate:
            self.queues.awaiting_gate.remove(span.sequence)
            self.loop_or_exit(span.sequence)

    def on_drafted(self, sequence: Sequence, tokens: list[Token | None]) -> None:
        sequence.drafts += tokens
        if sequence.grammar and len(sequence.drafts) == sequence.num_drafts:
            self.queues.move(sequence, WorkKey.VERIFY)

    def on_sampled(self, sequence: Sequence, tokens: list[Token | None]) -> list[Token | None]:
        """Return the accepted tokens of a coda. The KV of rejected drafts is later overwritten."""
        if work := self.queues.awaiting_token.pop(sequence, None):
            self.queues.move(sequence, work)
        tokens = self.speculator.verify(sequence.drafts, tokens)
        if sequence.drafts:
            sequence.drafts = []
            sequence.num_computed += len(tokens)
            self.next_tokens([sequence])
        return tokens
