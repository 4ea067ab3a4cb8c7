"""The step loop. One class serves every role, since each request says where it starts and ends."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Protocol

from stage import connector as events
from stage.api import (
    PAGE_TOKENS,
    EngineStats,
    FinishReason,
    LoopLimits,
    Output,
    ParamError,
    Phase,
    Request,
    StepRecord,
    Token,
    check_exit_from,
)
from stage.connector import Connector
from stage.grammar import Grammar
from stage.scheduler.batch import Batch, CodaPurpose, Operation, Pass, PassResult, Span
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import RequestStatus, Sequence

log = logging.getLogger(__name__)

_MAX_LOOPS_AHEAD = 4  # more would only make a new request wait longer
_VERBS = {Phase.WHOLE: "run whole", Phase.EXPORT: "prefill", Phase.IMPORT: "decode"}
_NOT_FINITE = "the model's logits are not finite"


class Ticket(Protocol):
    """A submitted batch. A device finishes batches in the order of their submission."""

    def done(self) -> bool: ...

    def collect(self) -> list[PassResult]:
        """Wait for the batch, and return the result of each pass."""


class Runner(Protocol):
    def submit(self, batch: Batch) -> Ticket: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        connector: Connector,
        max_model_len: int,
        limits: LoopLimits,
    ) -> None:
        self.scheduler = scheduler
        self.requests: dict[str, Sequence] = {}  # those not finished
        self.leases: dict[str, Sequence] = {}
        self.idle = True  # whether the last step left nothing to do until something arrives
        self.steps = 0
        self._runner = runner
        self._connector = connector
        self._max_model_len = max_model_len
        self._limits = limits
        self._in_flight: deque[tuple[Batch, Ticket, float]] = deque()  # with its submit time
        self._batch: Batch | None = None  # of the latest step
        self._outputs: list[Output] = []
        self._arrivals = count()

    @property
    def expected_step_s(self) -> float:
        """The seconds that this step may take to run batches or swap KV. Any thread may ask."""
        cost_model, queued = self.scheduler.cost_model, tuple(self._in_flight)
        batches = [batch for batch, _, _ in queued]
        if (latest := self._batch) and not (batches and batches[-1] is latest):
            batches.append(latest)  # a CPU is still running it inside `submit`
        held = self.scheduler.kv_cache.pool.num_used * PAGE_TOKENS
        swap_s = held * self._limits.loops * cost_model.costs.kv_read
        return max(sum(map(cost_model.predict, batches)), swap_s)

    def stats(self) -> EngineStats:
        scheduler, (transfer_bytes, transfer_s) = self.scheduler, self._connector.transferred
        return EngineStats(
            requests=len(self.requests),
            pages_used=scheduler.kv_cache.pool.num_used,
            leases=len(self.leases),
            quarantined_pages=self._connector.quarantined_pages,
            preemptions=dict(scheduler.kv_cache.preemptions),
            drafted=scheduler.speculator.drafted,
            accepted=scheduler.speculator.accepted,
            transfer_bytes=transfer_bytes,
            transfer_s=transfer_s,
            costs=scheduler.cost_model.costs,
            timed_steps=scheduler.cost_model.timed[CodaPurpose.OUTPUT],
            timed_chunks=scheduler.cost_model.timed[CodaPurpose.CHUNK],
        )

    def take_cache_events(self) -> dict[bytes, bool]:
        return self.scheduler.kv_cache.pool.take_cache_events()

    def cached_prefixes(self) -> list[bytes]:
        return self.scheduler.kv_cache.pool.cached_prefixes()

    def reset_prefix_cache(self) -> None:
        self.scheduler.kv_cache.clear_cache()

    def recent_steps(self) -> list[StepRecord]:
        return self.scheduler.cost_model.steps

    def add(self, request: Request, grammar: Grammar | None = None) -> None:
        """Queue a request. Its grammar must already have accepted the outputs that it replays."""
        if request.id in self.requests:
            raise ValueError(f"request {request.id} is already running")
        short_context, prompt_len = self.scheduler.short_context, len(request.prompt)
        if prompt_len <= short_context < prompt_len + len(request.outputs):
            # A peer would see only the prompt, and compute it with LongRoPE's short factors.
            request = replace(request, phase=Phase.WHOLE, source=None)
        self._add_sequence(self._new_sequence(request, grammar))

    def abort(self, request_id: str) -> None:
        if sequence := self.requests.get(request_id):
            self._finish(sequence, "the request was aborted")

    def step(self, before_batch: Callable[[], None] | None = None) -> list[Output]:
        for event in self._connector.poll():
            self._on_connector_event(event)
        self._admit()
        if self.scheduler.preemptor.must_preempt():
            self._collect(keep=0)
            self.scheduler.preemptor.preempt()
            self._admit()
        self._batch = batch = self.scheduler.schedule()
        if batch:
            if before_batch:
                before_batch()
            submitted = time.perf_counter()
            self._in_flight.append((batch, self._runner.submit(batch), submitted))
        self.idle = not self._in_flight
        if self.idle and not self.leases:
            self._check_empty()
        # With nothing to submit, the oldest result may free more work while the device has some.
        self._collect(keep=self._run_ahead() if batch else len(self._in_flight) - 1)
        self.steps += 1
        outputs, self._outputs = self._outputs, []
        return outputs

    def _new_sequence(self, request: Request, grammar: Grammar | None = None) -> Sequence:
        return Sequence(request, next(self._arrivals), grammar, self.scheduler.short_context)

    def _add_sequence(self, sequence: Sequence) -> None:
        request = sequence.request
        self.requests[request.id] = sequence
        log.debug("took %s to %s", request.id, _VERBS[request.phase], extra=request.log_extra)
        try:
            if not request.prompt:
                raise ParamError("prompt", "is empty")
            if not 0 <= request.params.max_tokens <= self._max_model_len - sequence.prompt_len:
                raise ParamError("max_tokens", f"plus the prompt exceeds {self._max_model_len}")
            check_exit_from(request.params, sequence.prompt_len)
            sequence.request = replace(request, params=self._limits.resolve(request.params))
        except ParamError as error:
            self._fail(sequence, str(error))
            return
        if request.phase is Phase.IMPORT:
            # It joins the queue at its first offer: until then it would only block others.
            sequence.lease = self._connector.open(sequence.request)
            self.leases[sequence.lease] = sequence
        else:
            self.scheduler.admission.enqueue(sequence)

    def _on_connector_event(self, event: events.ConnectorEvent) -> None:
        if isinstance(event, events.Requested):
            self.leases[event.lease] = sequence = self._new_sequence(event.request)
            sequence.lease = event.lease
            self._add_sequence(sequence)
            return
        sequence = self.leases[event.lease]
        if isinstance(event, events.Received | events.Released):
            del self.leases[event.lease]
            sequence.lease = None
        match event:
            case _ if sequence.status is RequestStatus.FINISHED:
                self.scheduler.kv_cache.free(sequence)
            case events.Offered():
                self.scheduler.admission.enqueue(sequence)
            case events.Received(prefill_stats=prefill_stats):
                self.scheduler.on_received(sequence, prefill_stats)
                self._end_if_prompt_only(sequence)
            case events.Failed(reason=reason, final=final):
                finish = FinishReason.ERROR if final else FinishReason.HANDOFF_FAILED
                self._fail(sequence, reason, finish)
            case events.Released():
                self._finish(sequence)

    def _admit(self) -> None:
        for each in self.scheduler.admission.admit():
            assert each.lease is not None
            self._connector.receive(each.lease, each.prompt_pages, each.num_cached_pages)

    def _run_ahead(self) -> int:
        """Return how many batches may stay in flight: the fewest that keep the device busy.

        That takes a token's loops, so that the next token is queued before this one is read. But
        a stream that awaits its gate must not be left behind, so then one loop has to do.
        """
        loops = (
            1 if self.scheduler.queues.awaiting_gate else min(self._limits.loops, _MAX_LOOPS_AHEAD)
        )
        for behind, (batch, _, _) in enumerate(reversed(self._in_flight), start=1):
            loops -= sum(each.operation is Operation.RECURRENT for each in batch.passes)
            if loops <= 0:
                return behind
        return len(self._in_flight)

    def _collect(self, keep: int) -> None:
        """Apply every batch that is done, and wait for more until only `keep` are in flight."""
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][1].done()):
            batch, ticket, submitted = self._in_flight.popleft()
            results = ticket.collect()
            self.scheduler.cost_model.observe(batch, submitted, time.perf_counter())
            for done, result in zip(batch.passes, results, strict=True):
                self._apply(done, result)
            for sequence in batch.sequences:
                sequence.num_tickets -= 1
                if not sequence.num_tickets and sequence.status is not RequestStatus.ACTIVE:
                    self.scheduler.kv_cache.free(sequence)

    def _apply(self, done: Pass, result: PassResult) -> None:
        transitions, purpose = self.scheduler.transitions, done.purpose
        if result.gates:
            transitions.on_gates([span for span in done.spans if span.gate], result.gates)
        for span, tokens in zip(done.spans, result.tokens, strict=purpose is not None):
            sequence = span.sequence
            if sequence.status is RequestStatus.FINISHED:
                continue
            if purpose is CodaPurpose.OUTPUT:
                self._emit(sequence, transitions.on_sampled(sequence, tokens))
            elif purpose is CodaPurpose.DRAFT:
                transitions.on_drafted(sequence, tokens)
            else:
                self._complete_chunk(span, tokens)

    def _complete_chunk(self, span: Span, scores: list[Token | None]) -> None:
        sequence = span.sequence
        if not all(scores):
            self._fail(sequence, _NOT_FINITE)
            return
        sequence.prompt_logprobs[span.start :] = filter(None, scores)
        if span.stop == sequence.prompt_len:
            sequence.computed_at = time.time()
        self.scheduler.kv_cache.cache_full_pages(sequence, span.stop)
        if sequence.lease is None:
            if span.stop == sequence.prompt_len:
                self._end_if_prompt_only(sequence)
        elif span.stop < sequence.prompt_len:
            self._connector.offer(sequence.lease, sequence.page_table, span.stop)
        else:
            self._connector.commit(sequence.lease, sequence.page_table, sequence.prefill_stats)

    def _end_if_prompt_only(self, sequence: Sequence) -> None:
        request, stats = sequence.request, sequence.prefill_stats
        if request.params.max_tokens == 0:
            self._outputs.append(Output(request.id, None, FinishReason.LENGTH, prefill_stats=stats))
            self._finish(sequence)

    def _emit(self, sequence: Sequence, tokens: list[Token | None]) -> None:
        request, grammar = sequence.request, sequence.grammar
        for token in tokens:
            if token is None:
                self._fail(sequence, (grammar and grammar.error) or _NOT_FINITE)
                return
            is_first = len(sequence.depths) == len(request.depths)
            prefill_stats = sequence.prefill_stats if is_first else None
            sequence.tokens.append(token.id)
            sequence.depths.append(token.depth)
            sequence.has_advanced = True
            if prefill_stats:
                self.scheduler.kv_cache.cache_full_pages(sequence, sequence.prompt_len)
            finish, is_stop_token = None, token.id in request.params.stop_token_ids
            if grammar and not is_stop_token:
                grammar.accept(token.id)
            if is_stop_token or (grammar and grammar.is_complete):
                finish = FinishReason.STOP
            elif len(sequence.depths) == request.params.max_tokens:
                finish = FinishReason.LENGTH
            self._outputs.append(Output(request.id, token, finish, prefill_stats=prefill_stats))
            if finish:
                self._finish(sequence)
                return

    def _fail(self, sequence: Sequence, why: str, how: FinishReason = FinishReason.ERROR) -> None:
        if sequence.request.phase is not Phase.EXPORT:  # an export answers to its importer alone
            self._outputs.append(Output(sequence.request.id, finish_reason=how, error=why))
        self._finish(sequence, why)

    def _finish(self, sequence: Sequence, reason: str = "") -> None:
        request = self.requests.pop(sequence.request.id).request
        log.debug("%s %s", "gave up" if reason else "finished", request.id, extra=request.log_extra)
        if sequence.lease is not None:
            self._connector.cancel(sequence.lease, reason)
        self.scheduler.finish(sequence)

    def _check_empty(self) -> None:
        """Raise if an engine with nothing to run or wait for has leaked anything."""
        kv_cache = self.scheduler.kv_cache
        if self.requests or kv_cache.pool.num_used or kv_cache.slots.num_used or kv_cache.swapped:
            raise RuntimeError(
                f"the engine is stuck with {len(self.requests)} requests, "
                f"{kv_cache.pool.num_used} pages, {kv_cache.slots.num_used} slots "
                f"and {len(kv_cache.swapped)} host copies"
            )
