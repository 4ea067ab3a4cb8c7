"""Turns work queues into batches."""

import math
import time
from functools import partial
from itertools import chain, islice, repeat

from stage.api import PromptReport
from stage.scheduler import chunks
from stage.scheduler.admission import Admission
from stage.scheduler.batch import NO_LOOPS, Batch, Operation, Pass, Purpose, Span
from stage.scheduler.cost_model import CostMeter
from stage.scheduler.exits import may_leave_early, plan_exit
from stage.scheduler.kv_cache_manager import Memory, Swapper
from stage.scheduler.policy import POLICIES, WAIT, Policy, Turn
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.shape import Shape
from stage.scheduler.speculation import Speculation
from stage.scheduler.transitions import Progress
from stage.settings import StageSettings


class Scheduler:
    """Progress that needs no result is counted as a batch is made, and the rest at collect."""

    def __init__(self, settings: StageSettings, shape: Shape, swapper: Swapper) -> None:
        self.queues = WorkQueues()
        self.memory = Memory(settings, shape.pages, swapper)
        self.speculation = Speculation(settings, shape)
        self.meter = CostMeter(shape.costs)
        self._settings = settings
        self._budget = settings.budget
        self._loops = shape.loops
        one_round, self._chunk_work = POLICIES[settings.policy]
        is_shallow = partial(may_leave_early, settings, shape.loops)
        self.progress = Progress(
            self.queues, self.memory, self.speculation, self._chunk_work, is_shallow
        )
        self.admission = Admission(settings, self.memory, self.queues, self.progress)
        policy = Policy(self.queues, settings, shape.loops)
        self._turns = chain.from_iterable(map(one_round, repeat(policy)))

    def schedule(self) -> Batch | None:
        if not any(self.queues.values()):
            return None
        turn = next(t for t in self._turns if t == WAIT or any(self.queues[work] for work in t))
        if turn == WAIT:
            return None
        works = tuple(work for work in turn if self.queues[work])
        passes = self._passes(works)
        sequences = {span.sequence for span in passes[0].spans}
        for sequence in sequences:
            sequence.tickets += 1
        return Batch(works, passes, sequences)

    def received(self, sequence: Sequence, report: PromptReport) -> None:
        """Queue an import as if its prompt had just been computed here."""
        sequence.transferred_tokens = sequence.prompt_len - sequence.computed
        sequence.cached_tokens, sequence.scores = report.cached_tokens, list(report.scores)
        sequence.started_at, sequence.computed_at = report.started_at, report.computed_at
        sequence.computed, sequence.depth = sequence.prompt_len, self._loops
        self.memory.publish(sequence, sequence.prompt_len)
        self.admission.enqueue(sequence)

    def finish(self, sequence: Sequence) -> None:
        self.admission.remove(sequence)
        sequence.status = RequestStatus.FINISHED
        self.memory.release(sequence)

    # Making batches. The first pass of a batch has a span of each of its sequences.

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
                return self._end_tokens()
            case WorkKey.SPECULATIVE:
                return self._speculate()

    def _start_chunks(self) -> list[Pass]:
        """Chunks leave room in the batch for the streams, up to half of it."""
        streams = len(self.queues.running) - len(self.queues[self._chunk_work])
        room, offset, spans = self._budget - min(streams, self._budget // 2), 0, []
        seconds, costs = self._time_for_chunks(), self.meter.costs
        for sequence in sorted(self.queues[self._chunk_work], key=lambda each: each.order):
            sequence.started_at = sequence.started_at or time.time()
            self.memory.catch_up(sequence)
            row_s = costs.prompt(self._loops, sequence.computed, sequence.computed + 1)
            most = int(min(room - offset, max(1, seconds / row_s)))
            if self._settings.kv_layout == "shared":
                most = 1  # with one plane for all loops, a token must be done before the next looks
            sequence.chunk, sequence.depth = chunks.cut(sequence, most, offset, self._loops), 0
            spans.append(chunks.whole(sequence, sequence.chunk))
            self.queues.move(sequence, WorkKey.PROMPT_RECURRENT)
            rows = sequence.chunk.stop - sequence.chunk.start
            offset, seconds = offset + rows, seconds - rows * row_s
            if offset == room or seconds < row_s:
                break
        return [Pass(Operation.PRELUDE, spans)]

    def _time_for_chunks(self) -> float:
        """By how much they may lengthen the streams' step."""
        target, prompts = self._settings.gap_target, self.queues[self._chunk_work]
        if target is None or len(self.queues.running) == len(prompts):
            return math.inf
        lengths = [each.computed for each in self.queues.running if each not in prompts]
        step_s = self.meter.costs.step(self._loops, len(lengths), sum(lengths))
        return (target - 1) * step_s / self._settings.max_prompt_batches

    def _start_tokens(self) -> list[Pass]:
        spans = []
        for sequence in self._take(WorkKey.DECODE_PRELUDE):
            position, params = sequence.computed, sequence.request.params
            spans.append(Span(sequence, position, position + 1, 0))
            sequence.exit = plan_exit(self._settings, params, position - sequence.prompt_len)
            sequence.depth = 0
            self.queues.move(sequence, WorkKey.DECODE_RECURRENT)
        return [Pass(Operation.PRELUDE, spans)]

    def _loop(self, works: Turn) -> list[Pass]:
        streams = self._loop_tokens() if WorkKey.DECODE_RECURRENT in works else []
        prompts, completed = self._loop_chunks() if WorkKey.PROMPT_RECURRENT in works else ([], [])
        coda = [Pass(Operation.CODA, completed, Purpose.CHUNK)] if completed else []
        return [Pass(Operation.RECURRENT, streams + prompts), *coda]

    def _loop_tokens(self) -> list[Span]:
        spans = []
        for sequence in self._take(WorkKey.DECODE_RECURRENT):
            position, depth, plan = sequence.computed, sequence.depth, sequence.exit
            gate = plan if plan and plan.needs_gate(depth + 1) else None
            spans.append(Span(sequence, position, position + 1, depth, None, NO_LOOPS, gate))
            sequence.depth += 1
            self.progress.loop_or_leave(sequence)
        return spans

    def _loop_chunks(self) -> tuple[list[Span], list[Span]]:
        """The spans of this loop, and the chunks that it completes."""
        spans, completed = [], []
        for sequence in self._take(WorkKey.PROMPT_RECURRENT):
            chunk = sequence.chunk
            assert chunk is not None
            spans += chunks.in_loop(sequence, chunk)
            sequence.depth += 1
            if all(loops <= sequence.depth for *_, loops in chunk.runs):
                completed.append(chunks.whole(sequence, chunk))
                sequence.computed, sequence.chunk = chunk.stop, None
                self.progress.resume(sequence)
        return spans, completed

    def _end_tokens(self) -> list[Pass]:
        sequences, spans = self._take(WorkKey.DECODE_CODA), []
        for sequence in sequences:
            stop, depth = sequence.computed, sequence.depth
            skipped = chunks.skipped_loops(sequence, depth)
            spans.append(Span(sequence, stop - 1, stop, depth, None, skipped))
        # The next tokens start before these are known. A stop token ends its request at collect.
        self.progress.next_tokens(sequences)
        return [Pass(Operation.CODA, spans, Purpose.OUTPUT)]

    def _speculate(self) -> list[Pass]:
        sequences, rows = [], 0
        for sequence in self._take(WorkKey.SPECULATIVE):
            if (rows := rows + sequence.drafting + 1) > self._budget:
                break
            sequences.append(sequence)
            self.queues.move(sequence, None)  # where it goes on depends on the result
        return self.speculation.passes(sequences)

    def _take(self, work: WorkKey) -> list[Sequence]:
        return list(islice(self.queues[work], self._budget))
