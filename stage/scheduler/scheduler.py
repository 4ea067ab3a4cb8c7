"""Turns work queues into batches, and moves each sequence on to its next work."""

from itertools import chain, islice, repeat

from stage.api import Leg, PromptReport, Token
from stage.scheduler import chunks
from stage.scheduler.admission import Admission
from stage.scheduler.batch import NO_LOOPS, Batch, Operation, Pass, Purpose, Span
from stage.scheduler.exits import plan_exit
from stage.scheduler.memory import Memory, Swapper
from stage.scheduler.policy import POLICIES, WAIT, Policy, Turn
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey
from stage.scheduler.shape import Shape
from stage.scheduler.speculation import Speculation
from stage.settings import StageSettings


class Scheduler:
    """Progress that needs no result is counted as a batch is made, and the rest at collect."""

    def __init__(self, settings: StageSettings, shape: Shape, swapper: Swapper) -> None:
        self.queues = WorkQueues()
        self.memory = Memory(settings, shape.pages, swapper)
        self.admission = Admission(settings, self.memory, self.queues, self._resume)
        self.speculation = Speculation(settings, shape)
        self._settings = settings
        self._budget = settings.max_num_batched_tokens
        self._loops = shape.loops
        one_round, self._chunk_work = POLICIES[settings.policy]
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
        sequence.computed, sequence.depth = sequence.prompt_len, self._loops
        self.memory.publish(sequence, sequence.prompt_len)
        self.admission.enqueue(sequence)

    def gated(self, span: Span, gate: float) -> None:
        assert span.gate is not None
        span.gate.observe(span.depth + 1, gate)
        if span.sequence in self.queues.at_gate:
            self.queues.at_gate.remove(span.sequence)
            self._loop_or_leave(span.sequence)

    def sampled(self, span: Span, tokens: list[Token | None]) -> list[Token | None]:
        """Which of a coda's tokens are outputs. The KV of wrong drafts is simply written over."""
        sequence = span.sequence
        tokens = self.speculation.verify(sequence.drafts, tokens)
        if sequence.drafts:
            sequence.drafts = []
            sequence.computed += len(tokens)
            self._next_tokens([sequence])
        return tokens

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
        streams = len(self.admission.running) - len(self.queues[self._chunk_work])
        room, offset, spans = self._budget - min(streams, self._budget // 2), 0, []
        for sequence in sorted(self.queues[self._chunk_work], key=lambda each: each.order):
            # With one plane for all loops, a token must be done before the next one looks at it.
            most = 1 if self._settings.kv_layout == "shared" else room - offset
            sequence.chunk, sequence.depth = chunks.cut(sequence, most, offset, self._loops), 0
            spans.append(chunks.whole(sequence, sequence.chunk))
            self.queues.move(sequence, WorkKey.PROMPT_RECURRENT)
            offset += sequence.chunk.stop - sequence.chunk.start
            if offset == room:
                break
        return [Pass(Operation.PRELUDE, spans)]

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
        spans, completed = [], []
        for sequence in (
            self._take(WorkKey.DECODE_RECURRENT) if WorkKey.DECODE_RECURRENT in works else ()
        ):
            position, depth, plan = sequence.computed, sequence.depth, sequence.exit
            gate = plan if plan and plan.needs_gate(depth + 1) else None
            spans.append(Span(sequence, position, position + 1, depth, None, NO_LOOPS, gate))
            sequence.depth += 1
            self._loop_or_leave(sequence)
        for sequence in (
            self._take(WorkKey.PROMPT_RECURRENT) if WorkKey.PROMPT_RECURRENT in works else ()
        ):
            chunk = sequence.chunk
            assert chunk is not None
            spans += chunks.in_loop(sequence, chunk)
            sequence.depth += 1
            if all(loops <= sequence.depth for *_, loops in chunk.runs):
                completed.append(chunks.whole(sequence, chunk))
                sequence.computed, sequence.chunk = chunk.stop, None
                self._resume(sequence)
        coda = [Pass(Operation.CODA, completed, Purpose.CHUNK)] if completed else []
        return [Pass(Operation.RECURRENT, spans), *coda]

    def _end_tokens(self) -> list[Pass]:
        sequences, spans = self._take(WorkKey.DECODE_CODA), []
        for sequence in sequences:
            stop, depth = sequence.computed, sequence.depth
            spans.append(
                Span(sequence, stop - 1, stop, depth, None, chunks.skipped_loops(sequence, depth))
            )
        self._next_tokens(sequences)  # before these are known: a stop token ends one at collect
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

    # Choosing a sequence's next work.

    def _resume(self, sequence: Sequence) -> None:
        """For one that was just admitted, or has just completed a chunk."""
        if sequence.exit is not None:
            self._loop_or_leave(sequence)
        elif sequence.computed < sequence.chunked_len:
            self.queues.move(sequence, self._chunk_work)
        elif sequence.request.leg is Leg.EXPORT:
            self.admission.remove(sequence)
            sequence.status = RequestStatus.TRANSFERRING
        elif sequence.request.params.max_tokens == 0:
            self.queues.move(sequence, None)
        elif sequence.computed == len(sequence.tokens):
            self.queues.move(sequence, WorkKey.DECODE_CODA)
        else:
            self._next_tokens([sequence])

    def _loop_or_leave(self, sequence: Sequence) -> None:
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

    def _next_tokens(self, sequences: list[Sequence]) -> None:
        best = self.speculation.best_drafts(len(self.admission.running))
        for sequence in sequences:
            left = sequence.final_len - sequence.computed
            drafts = (
                min(best, left - 1)
                if best and self.speculation.allows(sequence.request.params)
                else 0
            )
            if not left:
                self.queues.move(sequence, None)
            elif drafts and self.memory.grow(sequence, sequence.computed + drafts + 1):
                sequence.drafting = drafts
                self.queues.move(sequence, WorkKey.SPECULATIVE)
            elif self.memory.grow(sequence, sequence.computed + 1):
                self.queues.move(sequence, WorkKey.DECODE_PRELUDE)
            else:
                self.queues.move(sequence, None)
                self.admission.starved[sequence] = None
