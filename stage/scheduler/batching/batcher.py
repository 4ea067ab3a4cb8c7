"""Turns work queues into batches, under the token budget."""

import math
import time
from collections import deque
from collections.abc import Collection
from functools import partial
from itertools import chain, islice, repeat
from statistics import median_high

from stage.scheduler.batch import (
    NO_LOOPS,
    CodaPurpose,
    Operation,
    Pass,
    Span,
    chunk_loop_spans,
    chunk_span,
)
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.batching.encoder import Encoder
from stage.scheduler.batching.policy import CODA, POLICIES, WAIT, Policy, Works
from stage.scheduler.exits import exit_rule_for
from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.sequence import Chunk, Sequence, Wait, WorkKey
from stage.scheduler.shares import MAX_TURN_S, Shares
from stage.scheduler.sources.loads import Loads
from stage.scheduler.speculation import Speculator
from stage.settings import StageSettings

_MIN_ROWS = 16  # below which no chunk is cut for the sake of other prompts
_RECENT_PROMPTS = 15
_MAX_TURNS = 64  # steps, within about which a stream that is above its share gets a token


class Batcher:
    """The batcher counts all progress that needs no result as it makes the passes."""

    def __init__(
        self,
        settings: StageSettings,
        queues: WorkQueues,
        kv_cache: KVCacheManager,
        cost_model: CostModel,
        loads: Loads,
        encoder: Encoder,
        shares: Shares,
    ) -> None:
        self._shares, self._quantum_s = shares, settings.share_quantum * cost_model.step_s
        self.speculator = Speculator(settings, queues, kv_cache, cost_model)
        self._settings, self._budget = settings, settings.token_budget
        self._loops, self._loads, self._encoder = cost_model.loops, loads, encoder
        self._queues, self._kv_cache, self._cost_model = queues, kv_cache, cost_model
        # The priority and the uncached length of each.
        self._recent_prompts = deque[tuple[int, int]](maxlen=_RECENT_PROMPTS)
        policy, (one_round, _) = Policy(queues, settings, self._loops), POLICIES[settings.policy]
        self._order = chain.from_iterable(map(one_round, repeat(policy)))

    def next_works(self) -> Works:
        """Return the queues that the policy runs next, or none if it waits for a result."""
        queues = self._queues
        if not queues.has_work:
            return WAIT
        if self._shares.is_contended and any(map(self._is_newcomer, queues[WorkKey.DECODE_CODA])):
            return CODA
        works = next(each for each in self._order if each == WAIT or any(map(queues.get, each)))
        return tuple(work for work in works if queues[work])

    def _is_newcomer(self, sequence: Sequence) -> bool:
        """Return whether its first token should be sampled without waiting for others' loops."""
        is_new = sequence.num_tokens == sequence.prompt_len
        return is_new and not self._shares.is_above_share(sequence.request)

    def passes(self, works: Works) -> list[Pass]:
        match works[0]:
            case WorkKey.PROMPT_ATOMIC:
                passes = self._start_chunks()
                while self._queues[WorkKey.PROMPT_RECURRENT]:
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
        """Cut a chunk from each prompt that fits, leaving up to half the batch to the streams.

        If the first prompt has come to a frame, the batch is a part of its encoding instead.
        """
        queues = self._queues
        prompts = queues[queues.chunk_work]
        streams = len(queues.running) - len(prompts) - len(queues[Wait.ENCODER])
        streams += queues.draft_rows()
        room, offset, spans = self._budget - min(streams, self._budget // 2), 0, list[Span]()
        seconds, ending = self._time_for_chunks(prompts), list[int]()
        # Prompts that arrive together share a batch if they all fit in it.
        are_new = len(prompts) > 1 and not any(each.started_at for each in prompts)
        all_fit = are_new and sum(each.prefill_len - each.num_computed for each in prompts) <= room
        if self._shares.is_contended:
            seconds = min(seconds, max(self._quantum_s, MAX_TURN_S))
        is_within_shares = False  # whether the batch has a chunk that others must not hold up
        for sequence in sorted(prompts, key=self._shares.key):
            if not self._shares.is_above_share(sequence.request):
                is_within_shares = self._shares.is_contended
            elif spans and is_within_shares:
                break
            else:
                seconds = min(seconds, self._quantum_s)
            self._kv_cache.adopt_cached_pages(sequence)
            start = sequence.num_computed
            if sequence.request.media and not self._encoder.admits(sequence):
                continue
            if not all_fit and (room := min(room, self._room_with(sequence, ending))) <= offset:
                break
            if not sequence.started_at:
                sequence.started_at, length = time.time(), sequence.prefill_len - start
                self._recent_prompts.append((sequence.request.priority, length))
            row_s = self._cost_model.costs.prompt(self._loops, start, start + 1)
            left = sequence.prefill_len - start
            is_nearly_done = self._shares.is_contended and not spans and left * row_s <= 2 * seconds
            limit = int(min(room - offset, left if is_nearly_done else max(1, seconds / row_s)))
            is_encoding = self._encoder.has_work_for(sequence)
            if spans and (is_encoding or offset + sequence.least_stop - start > room):
                break
            if is_encoding:
                return self._encoder.cut_pieces(limit)
            chunk = self._cut(sequence, limit, offset)
            spans.append(chunk_span(sequence, chunk))
            offset, seconds = offset + chunk.stop - start, seconds - (chunk.stop - start) * row_s
            if chunk.stop == sequence.prefill_len:
                ending.append(chunk.stop - (sequence.cached_tokens or 0))
            if offset >= room or seconds < row_s:
                break
        return [Pass(Operation.PRELUDE, spans)] if spans else []

    def _room_with(self, prompt: Sequence, ending: list[int]) -> int:
        """Return the most rows of a batch that takes a chunk from this prompt.

        A prompt that is longer than the usual one would keep that waiting. So its chunks are about
        as long as the usual prompt, and tiny while another ends in the batch or has pages loaded.
        `ending` has the uncached lengths of those that end. Lower priorities do not count.
        """
        own = prompt.request.priority
        recent = [length for priority, length in self._recent_prompts if priority <= own]
        usual = min(ending, default=median_high(recent or [self._budget]))
        usual = max(usual, self._budget // 4, _MIN_ROWS)
        if prompt.prefill_len - prompt.num_computed <= usual:
            return self._budget
        if ending or any(each.request.priority <= own for each in self._loads.waiting):
            return max(self._budget // 16, _MIN_ROWS)
        return self._budget if usual >= self._budget else 2 ** (usual.bit_length() - 1)

    def _cut(self, sequence: Sequence, limit: int, offset: int) -> Chunk:
        start = sequence.num_computed
        if self._settings.kv_layout == "shared":
            limit = 1  # with one plane, a token must finish its loops before the next attends
        if not self._kv_cache.grow(sequence, min(start + limit, sequence.prefill_len)):
            limit = sequence.page_tables.capacity - start
        rule_for = partial(exit_rule_for, self._settings, sequence.request.params)
        chunk = sequence.start_chunk(limit, offset, self._loops, rule_for)
        self.set_due(sequence, chunk.stop)
        self._queues.advance(sequence)
        return chunk

    def set_due(self, sequence: Sequence, start: int) -> None:
        """Order a prompt by its arrival plus a multiple of the time that it needs from `start` on.

        So short prompts go first, and a long one waits for later arrivals only for a bounded time.
        """
        stop = start if sequence.depths else sequence.prompt_len  # a stream must not stall
        left_s = self._cost_model.costs.prompt(self._loops, start, stop, sequence.request.media)
        sequence.due_at = sequence.arrived_at + self._settings.shortest_first * left_s

    def _time_for_chunks(self, prompts: Collection[Sequence]) -> float:
        """Return the seconds that chunks may add to the streams' step under the gap target."""
        target, running = self._settings.gap_target, self._queues.running
        if target is None:
            return math.inf
        others = (each for each in running if each not in prompts)
        if not (
            lengths := [each.num_computed for each in others if each.state is not Wait.ENCODER]
        ):
            return math.inf
        step_s = self._cost_model.costs.step(self._loops, len(lengths), sum(lengths))
        return (target - 1) * step_s / self._settings.max_prompt_batches

    def _start_tokens(self) -> list[Pass]:
        is_contended, spans = self._shares.is_contended, []
        sequences = self._take_turns() if is_contended else self._take(WorkKey.DECODE_PRELUDE)
        for sequence in sequences:
            output, params = sequence.num_computed - sequence.exit_from, sequence.request.params
            sequence.exit_rule, sequence.depth = exit_rule_for(self._settings, params, output), 0
        drafting = self.speculator.draft(sequences)
        for sequence in sequences:
            position = sequence.num_computed
            spans.append(Span(sequence.view, position, position + 1 + len(sequence.drafts), 0))
            self._queues.advance(sequence)
        return [Pass(Operation.PRELUDE, spans), *drafting]

    def _take_turns(self) -> list[Sequence]:
        """Choose the streams of a step. Those above their share only fill it up to a quantum.

        A few that have waited longest go in any case, which bounds the gaps of every stream.
        """
        shares, costs = self._shares, self._cost_model.costs
        ready = self._queues[WorkKey.DECODE_PRELUDE]
        bare_s = costs.step(self._loops, 0, 0)

        def seconds(stream: Sequence) -> float:
            return costs.step(self._loops, 1, stream.num_computed) - bare_s

        looping, overdue = self._queues[WorkKey.DECODE_RECURRENT], -(-len(ready) // _MAX_TURNS)
        sequences = list(islice(ready, overdue))
        # The learned costs predict a whole step better than its parts.
        left_s = max(self._quantum_s / 2, self._cost_model.step_s + self._quantum_s - bare_s)
        left_s -= sum(map(seconds, chain(looping, sequences)))
        for sequence in shares.in_order(islice(ready, overdue, None)):
            if left_s > 0 or not shares.is_above_share(sequence.request):
                sequences.append(sequence)
                left_s -= seconds(sequence)
        return sequences[: self._budget]

    def _loop(self, works: Works) -> list[Pass]:
        streams = self._loop_tokens() if WorkKey.DECODE_RECURRENT in works else []
        prompts, completed = self._loop_chunks() if WorkKey.PROMPT_RECURRENT in works else ([], [])
        loop = [Pass(Operation.RECURRENT, streams + prompts)] if streams or prompts else []
        return [*loop, Pass(Operation.CODA, completed, CodaPurpose.CHUNK)] if completed else loop

    def _loop_tokens(self) -> list[Span]:
        """One that loops again keeps its place, unless others are waiting for their turn."""
        spans, sequences, states = [], self._take(WorkKey.DECODE_RECURRENT), self._kv_cache.states
        others_wait = len(sequences) < len(self._queues[WorkKey.DECODE_RECURRENT])
        for sequence in sequences:
            start, depth, rule = sequence.num_computed, sequence.depth, sequence.exit_rule
            gate = rule if rule and rule.needs_gate(depth + 1) else None
            stop = start + 1 + sequence.num_drafts
            blocks = states.advance(sequence, start, range(start + 1, stop + 1)) if states else ()
            spans.append(Span(sequence.view, start, stop, depth, None, NO_LOOPS, gate, blocks))
            sequence.depth += 1
            if others_wait or not rule or sequence.depth >= rule.earliest:
                self._queues.advance(sequence)
        return spans

    def _loop_chunks(self) -> tuple[list[Span], list[Span]]:
        """Return the spans of this loop, and those of the chunks that need no further one."""
        spans, completed = list[Span](), []
        for sequence in self._take(WorkKey.PROMPT_RECURRENT):
            chunk = sequence.chunk
            assert chunk is not None
            spans += chunk_loop_spans(sequence, chunk)
            if states := self._kv_cache.states:  # such a model has one loop, and so one span
                spans[-1].blocks = states.advance(sequence, chunk.start, [chunk.stop])
            sequence.depth += 1
            if all(rule.latest <= sequence.depth for *_, rule in chunk.runs):
                completed.append(chunk_span(sequence, chunk))
                sequence.complete_chunk()
                self._encoder.on_chunk(sequence)
            self._queues.advance(sequence)
        return spans, completed

    def _sample_tokens(self) -> list[Pass]:
        """Sample tokens. Without drafts, the next one starts before this one has been read."""
        spans = []
        for sequence in self._take(WorkKey.DECODE_CODA):
            start, depth = sequence.num_computed - 1, sequence.depth
            stop, skipped = start + 1 + sequence.num_drafts, sequence.skipped_loops(depth)
            spans.append(Span(sequence.view, start, stop, depth, None, skipped))
            sequence.num_tokens += 1
            self._queues.advance(sequence)
        return [Pass(Operation.CODA, spans, CodaPurpose.OUTPUT)]

    def _take(self, work: WorkKey) -> list[Sequence]:
        """Return the first sequences of a queue, as many as fit in a batch with their drafts."""
        sequences, room = [], self._budget
        for sequence in self._queues[work]:
            if (room := room - 1 - sequence.num_drafts) < 0:
                break
            sequences.append(sequence)
        return sequences
