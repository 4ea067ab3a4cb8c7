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
            self.next_token(sequence)

    def loop_or_exit(self, sequence: Sequence) -> None:
        rule = sequence.exit_rule
        assert rule is not None
        if sequence.depth < rule.earliest:
            self.queues.move(sequence, WorkKey.DECODE_RECURRENT)
        elif sequence.depth == rule.latest:
            sequence.num_computed, sequence.exit_rule = sequence.num_computed + 1, None
            self.queues.move_to_coda(sequence)
        else:
            self._await_gate(sequence)

    def loop_chunk(self, sequence: Sequence) -> None:
        """Queue a chunk's next loop, once it is known which of its tokens take part."""
        assert sequence.chunk is not None
        if any(rule.is_undecided(sequence.depth) for *_, rule in sequence.chunk.runs):
            self._await_gate(sequence)
        elif sequence.work is None:
            self.queues.move(sequence, WorkKey.PROMPT_RECURRENT)

    def next_token(self, sequence: Sequence) -> None:
        if sequence.num_computed == sequence.max_kv_len:
            self.queues.move(sequence, None)
        elif self.kv_cache.grow(sequence, sequence.num_computed + 1):
            self.queues.move(sequence, WorkKey.DECODE_PRELUDE)
        else:
            self.queues.move(sequence, None)
            self.queues.awaiting_page[sequence] = None

    def on_gates(self, spans: list[Span], gates: list[float]) -> None:
        for span, gate in zip(spans, gates, strict=True):
            assert span.gate is not None
            span.gate.observe(span.depth + 1, gate)
        for sequence in dict.fromkeys(span.sequence for span in spans):
            if sequence in self.queues.awaiting_gate:
                self.queues.awaiting_gate.remove(sequence)
                (self.loop_chunk if sequence.chunk else self.loop_or_exit)(sequence)

    def on_drafted(self, sequence: Sequence, tokens: list[Token | None]) -> None:
        sequence.drafts += (token.id if token else 0 for token in tokens)  # as on the device
        self._release_coda(sequence)

    def on_sampled(self, sequence: Sequence, tokens: list[Token | None]) -> list[Token | None]:
        """Return the accepted tokens of a coda. The KV of rejected drafts is later overwritten."""
        self._release_coda(sequence)
        if len(tokens) == 1:  # any drafts are those of its next token, which has started already
            return self.speculator.verify([], tokens)
        tokens = self.speculator.verify(sequence.drafts, tokens)
        sequence.drop_drafts()
        sequence.num_computed += len(tokens) - 1
        self.next_token(sequence)
        return tokens

    def _await_gate(self, sequence: Sequence) -> None:
        self.queues.move(sequence, None)
        self.queues.awaiting_gate.add(sequence)

    def _release_coda(self, sequence: Sequence) -> None:
        has_drafts = len(sequence.drafts) == sequence.num_drafts
        if has_drafts and self.queues.awaiting_token.pop(sequence, False):
            self.queues.move(sequence, WorkKey.DECODE_CODA)
