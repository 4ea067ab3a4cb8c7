"""The state machine of an engine's requests. Every event in a request's life is a method here.

    add ─▶ OFFER ──▶ ADMISSION ─▶ READS ─▶ ADMISSION ─▶ running ─▶ finished     (an import)
    add ─▶ LOOKUP ─▶ ADMISSION ─▶ READS ─▶ ADMISSION ─▶ running ─▶ finished     (one that loads)
    add ─────────────────────────────────▶ ADMISSION ─▶ running ─▶ finished     (any other)

A preemption leads back to ADMISSION, and a revoked import to OFFER. While a sequence runs,
`Sequence.next_state` says what it needs. `Admission`, `Preemption` and the policy only choose.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, count

from stage import connector as events
from stage.api import (
    PAGE_TOKENS,
    FinishReason,
    Namespace,
    Output,
    ParamError,
    Phase,
    Request,
    Token,
    check_exit_from,
)
from stage.cache.page_tables import PageTables
from stage.connector import Cause, Connector
from stage.grammar import Grammar
from stage.scheduler.admission import Admission
from stage.scheduler.batch import Batch, CodaPurpose, Pass, PassResult, Span
from stage.scheduler.batching.batcher import Batcher
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.batching.encoder import Encoder
from stage.scheduler.batching.policy import POLICIES
from stage.scheduler.exits import may_exit_early
from stage.scheduler.preemption import Preemption, Victim
from stage.scheduler.profile import EngineProfile
from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.resources.leases import Leases
from stage.scheduler.sequence import Sequence, Wait
from stage.scheduler.shares import Shares
from stage.scheduler.sources.copier import Copier, Disk
from stage.scheduler.sources.sources import Sources
from stage.settings import StageSettings

log = logging.getLogger(__name__)

_VERBS = {Phase.WHOLE: "run whole", Phase.EXPORT: "prefill", Phase.IMPORT: "decode"}
_NOT_FINITE = "the model's logits are not finite"


class Scheduler:
    def __init__(
        self,
        settings: StageSettings,
        profile: EngineProfile,
        copier: Copier,
        connector: Connector,
        disk: Disk | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # This tells whether the engine has the weights and the adapter of a namespace.
        self.can_serve: Callable[[Namespace], bool] = lambda _: True
        self.requests: dict[str, Sequence] = {}  # those not finished
        self.outputs: list[Output] = []  # the engine takes these after each step
        self.started: list[str] = []  # the log ids of resumed requests that have been admitted
        self.preemptions = {"copy": 0, "replay": 0, "revoke": 0}
        self.kv_cache = kv_cache = KVCacheManager(settings, profile, copier)
        self.queues = queues = WorkQueues(POLICIES[settings.policy][1], kv_cache.grow)
        self.leases = Leases(connector, kv_cache)
        self.shares = shares = Shares(clock)
        self.cost_model = CostModel(
            profile.costs, profile.limits.loops, settings.ridge_rows, profile.step_s
        )
        self.sources = Sources(
            settings, profile, kv_cache, self.cost_model, copier, connector, disk, clock
        )
        self.loads = self.sources.loads
        self.admission = Admission(settings, kv_cache, queues, self.leases, self.loads, shares)
        self._preemption = Preemption(kv_cache, queues, self.leases, self.sources.stores, shares)
        self.encoder = encoder = Encoder(profile.tower, queues)
        self._batcher = Batcher(
            settings, queues, kv_cache, self.cost_model, self.loads, encoder, shares
        )
        self.speculator = self._batcher.speculator
        self.settings, self._profile, self._arrivals = settings, profile, count()
        self._clock = clock
        self._by_slot: dict[int, Sequence] = {}  # the last to run in each
        self._scanned_version: int | None = None  # of the KV cache, or None to force a scan
        self._free_at_scan = 0  # pages

    # Arriving and leaving.

    def add(self, request: Request, grammar: Grammar | None = None) -> None:
        """Queue a request. Its grammar must already have accepted the outputs that it replays."""
        if request.id in self.requests:
            raise ValueError(f"request {request.id} is already running")
        prompt_len, short_context = len(request.prompt), self._profile.short_context
        # A peer would see only the prompt, and compute it with LongRoPE's short factors.
        is_outgrown = prompt_len <= short_context < prompt_len + len(request.outputs)
        if is_outgrown or request.params.max_tokens == 0:  # one that only scores needs no KV moved
            request = replace(request, phase=Phase.WHOLE, source=None)
        self._accept(self._new_sequence(request, grammar))

    def abort(self, request_id: str) -> None:
        if sequence := self.requests.get(request_id):
            self._finish(sequence, "the request was aborted")

    def reset_prefix_cache(self, epoch: int) -> None:
        self.kv_cache.reset_prefix_cache(epoch)
        self.sources.reset()

    def drop_cache(self) -> None:
        """Empty the cache and keep its epoch, since new weights have another namespace."""
        self.kv_cache.pool.clear_cache()
        self.sources.reset()

    def handle(self, event: events.ConnectorEvent) -> None:
        if isinstance(event, events.Requested):
            export = self._new_sequence(event.request)
            self.leases.open_export(event.lease, event.peer, export)
            self._accept(export)
        elif isinstance(event, events.Wanted):
            self.leases.lend(event)
        elif event.lease in self.loads:
            self.sources.handle(event)
        else:
            self._on_handoff(event)

    def follow_sources(self) -> None:
        """Move on the sequences whose lookups or loads have ended."""
        if not self.sources.is_busy:
            return
        lacks_pages = bool(self.admission.head and self.kv_cache.slots.num_free)
        for sequence, start in self.sources.poll(lacks_pages):
            if start is None:
                self.kv_cache.free(sequence)
            else:
                self.kv_cache.skip_cached(sequence, start // PAGE_TOKENS)
                self.admission.received.append(sequence)
            self._enqueue(sequence)

    def _on_handoff(self, event: events.ConnectorEvent) -> None:
        lease = self.leases[event.lease]
        sequence = lease.sequence
        if isinstance(event, events.Received | events.Released):
            self.leases.release(event.lease)
        match event:
            case _ if sequence is None:
                pass
            case events.Offered():
                self._enqueue(sequence)
            case events.Received(prefill_stats=stats):
                sequence.skip_imported(stats, self._profile.limits.loops)
                self.kv_cache.on_written(sequence, sequence.prompt_len)
                self.admission.received.append(sequence)
                self._enqueue(sequence)
            case events.Failed(cause=Cause.REVOKED):
                self.leases.cancel(lease, event.reason, Cause.REVOKED)
                self._import(sequence, goes_first=True)
            case events.Failed(cause=Cause.LINK):
                self._fail(sequence, event.reason, FinishReason.HANDOFF_FAILED)
            case events.Failed():
                self._fail(sequence, event.reason)
            case events.Released():
                self._finish(sequence)

    def _new_sequence(self, request: Request, grammar: Grammar | None = None) -> Sequence:
        groups, short_context = self._profile.groups, self._profile.short_context
        tables = PageTables(len(groups.paged), has_state=bool(groups.state))
        arrival, now = next(self._arrivals), self._clock()
        traits = short_context, self._profile.tower.sees_ahead
        return Sequence(request, arrival, tables, grammar, *traits, arrived_at=now)

    def _accept(self, sequence: Sequence) -> None:
        request, max_model_len = sequence.request, self._profile.max_model_len
        self.requests[request.id] = sequence
        self.shares.join(request)
        log.debug("took %s to %s", request.id, _VERBS[request.phase], extra=request.log_extra)
        try:
            if not self.can_serve(request.namespace):
                raise ParamError("model", "is no longer loaded")
            if not request.prompt:
                raise ParamError("prompt", "is empty")
            if not 0 <= request.params.max_tokens <= max_model_len - sequence.prompt_len:
                raise ParamError("max_tokens", f"plus the prompt exceeds {max_model_len}")
            check_exit_from(request.params, sequence.prompt_len)
            sequence.request = replace(request, params=self._profile.limits.resolve(request.params))
        except ParamError as error:
            self._fail(sequence, str(error))
            return
        if request.namespace.epoch > self.kv_cache.epoch:  # it has overtaken the news of a reset
            self.reset_prefix_cache(request.namespace.epoch)
        self.kv_cache.on_arrival(sequence)
        if request.phase is Phase.IMPORT:
            self._import(sequence, goes_first=False)
        elif self.loads.look_up(sequence):
            self.queues.stop(sequence, Wait.LOOKUP)
        else:
            self._enqueue(sequence)

    def _import(self, sequence: Sequence, goes_first: bool) -> None:
        """Ask the source for the prompt. Queued before an offer, it would only block others."""
        self.kv_cache.free(sequence)  # if it has been revoked
        self.queues.stop(sequence, Wait.OFFER)
        self.leases.open_import(sequence, goes_first)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.request.phase is Phase.IMPORT or sequence.depths:
            start = sequence.prompt_len  # it has no prompt to compute
        elif sequence.slot is None:
            start = self.loads.lengthen(sequence, self.kv_cache.plan(sequence)).start
        else:
            start = sequence.num_computed
        self._batcher.set_due(sequence, start)
        self.queues.stop(sequence, Wait.ADMISSION)
        self._scanned_version = None

    def _fail(self, sequence: Sequence, why: str, how: FinishReason = FinishReason.ERROR) -> None:
        if not sequence.is_export:  # an export answers to its importer alone
            self.outputs.append(Output(sequence.request.id, finish_reason=how, error=why))
        self._finish(sequence, why)

    def _finish(self, sequence: Sequence, reason: str = "") -> None:
        request = self.requests.pop(sequence.request.id).request
        log.debug("%s %s", "gave up" if reason else "finished", request.id, extra=request.log_extra)
        if lease := self.leases.of.get(sequence):
            self.leases.cancel(lease, reason, Cause.PROMPT)
        self.queues.stop(sequence, None)
        self.shares.leave(request)
        self.encoder.release(sequence)
        self.loads.cancel(sequence)
        self.sources.stores.on_finish(sequence, snapshots=self.kv_cache.on_finish(sequence))
        self.kv_cache.drop_host_copy(sequence)
        self._scanned_version = None
        if not sequence.num_tickets:
            self.kv_cache.free(sequence)

    # Admission and preemption.

    def admit(self) -> bool:
        """Let in those that fit, and return whether `preempt` has to be called.

        The queue is scanned only after something has changed, which keeps steps fast.
        """
        if self.queues[Wait.PAGE]:
            return True
        has_gained = self.kv_cache.pool.num_free > self._free_at_scan
        return (has_gained or self._scanned_version != self.kv_cache.version) and bool(self._scan())

    def preempt(self) -> None:
        """Make room. No batch may be in flight, since a victim could be in it."""
        while blocked := self.queues[Wait.PAGE]:
            self.queues.advance(sequence := min(blocked, key=lambda each: each.sort_key))
            if sequence not in blocked or self.sources.drop_stores():
                continue
            if not ((states := self.kv_cache.states) and states.give_back(self.queues.running)):
                self._evict(self._preemption.victim_for_growth(sequence))
        while victims := self._scan():
            for victim in victims:
                self._evict(victim)

    def _scan(self) -> list[Victim]:
        """Admit those that fit, and return the victims whose going would admit the next."""
        kv_cache = self.kv_cache
        for sequence, allocation, _ in self.admission.scan():
            if allocation:
                kv_cache.allocate(sequence, allocation)
                if sequence.request.is_resumed:
                    self.started.append(sequence.request.log_id)
            if allocation and allocation.loads:
                self.queues.stop(sequence, Wait.READS)
                self.loads.start(sequence, allocation)
            elif allocation and sequence in self.leases.of and not sequence.is_export:
                self.queues.stop(sequence, Wait.READS)
                self.leases.receive(sequence, allocation)
            else:
                self._by_slot[sequence.view.slot] = sequence
                params, loops = sequence.request.params, self._profile.limits.loops
                self.queues.start(sequence, may_exit_early(self.settings, loops, params))
        self._scanned_version, self._free_at_scan = kv_cache.version, kv_cache.pool.num_free
        if kv_cache.states:
            kv_cache.states.is_tight = bool(self.admission.head and kv_cache.slots.num_free)
        if not ((head := self.admission.head) and head.allocation):
            return []
        return self._preemption.victims_for_admission(head.sequence.request, head.allocation)

    def _evict(self, victim: Victim) -> None:
        _, sequence, lease, _ = victim
        if lease:
            self.preemptions["revoke"] += 1
            self.leases.cancel(lease, "its pages were needed for another request", Cause.REVOKED)
            if sequence and sequence.is_export:
                self._finish(sequence)
            elif sequence:
                self._import(sequence, goes_first=True)
            return
        assert sequence and not sequence.num_tickets
        sequence.suspend()
        self.kv_cache.cache_last_state(sequence)
        if sequence.has_stale_kv:
            sequence.rewind()
        elif self.kv_cache.swap_out(sequence):
            self.preemptions["copy"] += 1
        else:
            sequence.rewind()
            self.preemptions["replay"] += 1
        self.kv_cache.free(sequence)
        self._enqueue(sequence)
        self.encoder.release(sequence)

    # Batches and their results.

    def schedule(self) -> Batch | None:
        passes = list[Pass]()
        while not passes:  # since all its prompts may turn out to wait for the encoder
            if not (works := self._batcher.next_works()):
                return None
            passes = self._batcher.passes(works)
        if self.admission.held_back and passes[-1].purpose is CodaPurpose.CHUNK:
            self._scanned_version = None
        views, updates = {span.sequence for each in passes for span in each.spans}, {}
        for view in views:
            self._by_slot[view.slot].num_tickets += 1
            if (tables := view.page_tables).updates:
                updates[view.slot], tables.updates = tables.updates, []
        return Batch(works, passes, views, updates)

    def charge(self, batch: Batch, seconds: float) -> None:
        """Count a batch's time against its tenants' shares."""
        waiting, queues = self.admission.next_up, self.queues
        next_up = chain(waiting, queues[queues.chunk_work])
        if self.shares.charge(batch, seconds, self.cost_model.costs, next_up) and waiting:
            self._scanned_version = None

    def update(self, batch: Batch, results: list[PassResult]) -> None:
        """Apply a batch's results. Batches must come back in the order in which they were made."""
        for done, result in zip(batch.passes, results, strict=True):
            if result.gates:
                self._on_gates([span for span in done.spans if span.gate], result.gates)
            if done.purpose:
                self._on_coda(done, result)
        self.sources.stores.flush()
        for view in batch.sequences:
            sequence = self._by_slot[view.slot]
            sequence.num_tickets -= 1
            if sequence.state is None and not sequence.num_tickets:
                self.kv_cache.free(sequence)

    def _on_gates(self, spans: list[Span], gates: list[float]) -> None:
        for span, gate in zip(spans, gates, strict=True):
            assert span.gate is not None
            span.gate.observe(span.depth + 1, gate)
        for slot in dict.fromkeys(span.sequence.slot for span in spans):
            if (sequence := self._by_slot[slot]).state is Wait.GATE:
                self.queues.advance(sequence)

    def _on_coda(self, done: Pass, result: PassResult) -> None:
        for span, tokens in zip(done.spans, result.tokens, strict=True):
            sequence = self._by_slot[span.sequence.slot]
            if sequence.state is None:
                continue
            if done.purpose is CodaPurpose.OUTPUT:
                self._on_sampled(sequence, tokens)
            elif done.purpose is CodaPurpose.DRAFT:  # the device too takes 0 for a failed draft
                sequence.drafts += (token.id if token else 0 for token in tokens)
            else:
                self._on_chunk(sequence, span, tokens)
            if sequence.state is Wait.MASK or (len(tokens) > 1 and sequence.state is Wait.VERDICT):
                self.queues.advance(sequence)

    def _on_chunk(self, sequence: Sequence, span: Span, scores: list[Token | None]) -> None:
        if not all(scores):
            self._fail(sequence, _NOT_FINITE)
            return
        sequence.prompt_logprobs[span.start :] = filter(None, scores)
        if span.stop == sequence.prompt_len:
            sequence.computed_at = time.time()
        if sequence.is_export:
            self.leases.offer(sequence, span.stop)
        self.kv_cache.on_written(sequence, span.stop)
        if span.stop == sequence.max_len:
            if not sequence.is_export:
                name, stats = sequence.request.id, sequence.prefill_stats
                self.outputs.append(Output(name, None, FinishReason.LENGTH, prefill_stats=stats))
            self._finish(sequence)

    def _on_sampled(self, sequence: Sequence, tokens: list[Token | None]) -> None:
        # With one token, any drafts are those of its successor, which has started already.
        is_round, request = len(tokens) > 1, sequence.request
        tokens = self.speculator.verify(sequence.drafts if is_round else [], tokens)
        if is_round:
            sequence.end_round(accepted=len(tokens) - 1)
        for token in tokens:
            if token is None:
                self._fail(sequence, (sequence.grammar and sequence.grammar.error) or _NOT_FINITE)
                return
            stats = sequence.prefill_stats if len(sequence.depths) == len(request.depths) else None
            finish = sequence.append(token)
            self.outputs.append(Output(request.id, token, finish, prefill_stats=stats))
            self.kv_cache.on_written(sequence, len(sequence.tokens) - 1)
            if finish:
                self._finish(sequence)
                return
