"""Turns work queues into batches, under the token budget."""

import math
import time
from collections.abc import Collection
from functools import partial
from itertools import chain, repeat

from stage.api import PrefillStats
from stage.scheduler.admission import Admission
from stage.scheduler.batch import (
    NO_LOOPS,
    Batch,
    CodaPurpose,
    Operation,
    Pass,
    Span,
    chunk_loop_spans,
    chunk_span,
)
from stage.scheduler.cost_model import CostModel, EngineProfile
from stage.scheduler.exits import exit_rule_for, may_exit_early
from stage.scheduler.kv_cache_manager import KVCacheManager, Swapper
from stage.scheduler.policy import POLICIES, WAIT, Policy, Turn
from stage.scheduler.preemption import Preemptor
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.speculation import Speculator
from stage.scheduler.transitions import Transitions
from stage.settings import StageSettings


class Scheduler:
    """Progress that needs no result is counted as a batch is made, and the rest at collect."""

    def __init__(self, settings: StageSettings, profile: EngineProfile, swapper: Swapper) -> None:
        self.queues = queues = WorkQueues()
        self.kv_cache = kv_cache = KVCacheManager(settings, profile.pages, swapper)
        self.speculator = Speculator(settings, profile, queues, kv_cache)
        self.cost_model = CostModel(profile.costs)
        self.short_context = profile.short_context
        self._settings = settings
        self._budget = settings.token_budget
        self._loops = profile.loops
        one_round, chunk_work = POLICIES[settings.policy]
        may_exit = partial(may_exit_early, settings, profile.loops)
        self.transitions = Transitions(queues, kv_cache, self.speculator, chunk_work, may_exit)
        self.admission = Admission(settings, kv_cache, queues, self.transitions)
        self.preemptor = Preemptor(self.admission, kv_cache, queues, self.transitions)
        policy = Policy(queues, settings, profile.loops)
        self._turns = chain.from_iterable(map(one_round, repeat(policy)))

    def schedule(self) -> Batch | None:
        if not any(self.queues.values()):
            return None
        turn = next(t for t in self._turns if t == WAIT or any(self.queues[work] for work in t))
        if turn == WAIT:
            return None
        works = tuple(work for work in turn if self.queues[work])
        passes = self._passes(works)
        sequences = {span.sequence for each in passes for span in each.spans}
        for sequence in sequences:
            sequence.num_tickets += 1
        return Batch(works, passes, sequences)

    def on_received(self, sequence: Sequence, stats: PrefillStats) -> None:
        """Queue an import as if its prompt had just been computed here."""
        sequence.transferred_tokens = sequence.prompt_len - sequence.num_computed
        sequence.cached_tokens = stats.cached_tokens
        sequence.prompt_logprobs = list(stats.prompt_logprobs)
        sequence.started_at, sequence.computed_at = stats.started_at, stats.computed_at
        sequence.num_computed, sequence.exit_depths = sequence.prompt_len, list(stats.exit_depths)
        sequence.depth = stats.exit_depths[-1] if stats.exit_depths else self._loops
        self.kv_cache.cache_full_pages(sequence, sequence.prompt_len)
        self.admission.enqueue(sequence)

    def finish(self, sequence: Sequence) -> None:
        self.admission.remove(sequence)
        sequence.status = RequestStatus.FINISHED
        self.kv_cache.free(sequence)

    def _passes(self, works: Turn) -> list[Pass]:
        match works[0]:
            case WorkKey.PROMPT_ATOMIC:
                passes = self._start_chunks()
                while self.queues[WorkKey.PROMPT_RECURRENT]:
                    passes += self._loop((WorkKey.PROMPT_RECURRENT,))
                return passes
            case WorkKey.PROMPT_PRELUDE:
                return self._start_chunks()
            case WorkKey.PROMPT_RECURRENT | WorkKey.DECODE_RECURRENT:
                return self._loop(works)
            case WorkKey.DECODE_PRELUDE:
                return self._start_tokens()
            case WorkKey.DECODE_CODA:
                return self._sample_tokens()

    def _start_chunks(self) -> list[Pass]:
        """Cut a chunk from each prompt that fits, leaving up to half the batch to the streams."""
        prompts = self.queues[self.transitions.chunk_work]
        streams = len(self.queues.running) - len(prompts) + self.queues.draft_rows()
        room, offset, spans = self._budget - min(streams, self._budget // 2), 0, []
        seconds, costs = self._time_for_chunks(prompts), self.cost_model.costs
        for sequence in sorted(prompts, key=lambda each: each.sort_key):
            sequence.started_at = sequence.started_at or time.time()
            self.kv_cache.adopt_cached_pages(sequence)
            row_s = costs.prompt(self._loops, sequence.num_computed, sequence.num_computed + 1)
            limit = int(min(room - offset, max(1, seconds / row_s)))
            if self._settings.kv_layout == "shared":
                limit = 1  # with one plane, a token must finish its loops before the next attends
            rule_for = partial(exit_rule_for, self._settings, sequence.request.params)
            sequence.chunk = sequence.next_chunk(limit, offset, self._loops, rule_for)
            sequence.depth = 0
            spans.append(chunk_span(sequence, sequence.chunk))
            self.queues.move(sequence, WorkKey.PROMPT_RECURRENT)
            rows = sequence.chunk.stop - sequence.chunk.start
            offset, seconds = offset + rows, seconds - rows * row_s
            if offset == room or seconds < row_s:
                break
        return [Pass(Operation.PRELUDE, spans)]

    def _time_for_chunks(self, prompts: Collection[Sequence]) -> float:
        """Return the seconds that chunks may add to the streams' step under the gap target."""
        target = self._settings.gap_target
        if target is None or len(self.queues.running) == len(prompts):
            return math.inf
        lengths = [each.num_computed for each in self.queues.running if each not in prompts]
        step_s = self.cost_model.costs.step(self._loops, len(lengths), sum(lengths))
        return (target - 1) * step_s / self._settings.max_prompt_batches

    def _start_tokens(self) -> list[Pass]:
        sequences, spans = self._take(WorkKey.DECODE_PRELUDE), []
        for sequence in sequences:
            output, params = sequence.num_computed - sequence.exit_from, sequence.request.params
            sequence.exit_rule, sequence.depth = exit_rule_for(self._settings, params, output), 0
        drafting = self.speculator.draft(sequences)
        for sequence in sequences:
            position, known_drafts = sequence.num_computed, len(sequence.drafts)
            spans.append(Span(sequence, position, position + 1 + known_drafts, 0))
            if sequence.grammar and known_drafts < sequence.num_drafts:
                self.queues.awaiting_token[sequence] = False
        self.queues.move_all(sequences, WorkKey.DECODE_RECURRENT)
        return [Pass(Operation.PRELUDE, spans), *drafting]

    def _loop(self, works: Turn) -> list[Pass]:
        streams = self._loop_tokens() if WorkKey.DECODE_RECURRENT in works else []
        prompts, completed = self._loop_chunks() if WorkKey.PROMPT_RECURRENT in works else ([], [])
        loop = [Pass(Operation.RECURRENT, streams + prompts)] if streams or prompts else []
        return [*loop, Pass(Operation.CODA, completed, CodaPurpose.CHUNK)] if completed else loop

    def _loop_tokens(self) -> list[Span]:
        spans = []
        for sequence in self._take(WorkKey.DECODE_RECURRENT):
            start, depth, rule = sequence.num_computed, sequence.depth, sequence.exit_rule
            gate = rule if rule and rule.needs_gate(depth + 1) else None
            stop = start + 1 + sequence.num_drafts
            spans.append(Span(sequence, start, stop, depth, None, NO_LOOPS, gate))
            sequence.depth += 1
            self.transitions.loop_or_exit(sequence)
        return spans

    def _loop_chunks(self) -> tuple[list[Span], list[Span]]:
        """Return the spans of this loop, and those of the chunks that need no further one."""
        spans, completed = list[Span](), []
        for sequence in self._take(WorkKey.PROMPT_RECURRENT):
            chunk = sequence.chunk
            assert chunk is not None
            spans += chunk_loop_spans(sequence, chunk)
            sequence.depth += 1
            if all(rule.latest <= sequence.depth for *_, rule in chunk.runs):
                completed.append(chunk_span(sequence, chunk))
                sequence.complete_chunk()
                self.transitions.resume(sequence)
            else:
                self.transitions.loop_chunk(sequence)
        return spans, completed

    def _sample_tokens(self) -> list[Pass]:
        spans = []
        for sequence in self._take(WorkKey.DECODE_CODA):
            start, depth = sequence.num_computed - 1, sequence.depth
            stop, skipped = start + 1 + sequence.num_drafts, sequence.skipped_loops(depth)
            spans.append(Span(sequence, start, stop, depth, None, skipped))
            if sequence.grammar:
                self.queues.awaiting_token[sequence] = False
            if sequence.num_drafts:
                self.queues.move(sequence, None)  # where it goes on depends on the result
            else:  # its next token starts before this one is known; a stop ends it at collect
                self.transitions.next_token(sequence)
        return [Pass(Operation.CODA, spans, CodaPurpose.OUTPUT)]

    def _take(self, work: WorkKey) -> list[Sequence]:
        """Return the first sequences of a queue, as many as fit in a batch with their drafts."""
        sequences, room = [], self._budget
        for sequence in self.queues[work]:
            if (room := room - 1 - sequence.num_drafts) < 0:
                break
            sequences.append(sequence)
        return sequences
