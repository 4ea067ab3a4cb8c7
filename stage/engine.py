"""The step loop. One class serves every role, since each request says where it starts and ends."""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from stage.api import PAGE_TOKENS, EngineStats, Output
from stage.connector import Connector
from stage.scheduler.batch import Batch, CodaPurpose, Operation, PassResult
from stage.scheduler.demand import DemandMeter
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import Wait

_MAX_LOOPS_AHEAD = 4  # more would only make a new request wait longer


class Ticket(Protocol):
    """A submitted batch. A device finishes batches in the order of their submission."""

    def done(self) -> bool: ...

    def collect(self) -> list[PassResult]:
        """Wait for the batch, and return the result of each pass."""


class Runner(Protocol):
    def submit(self, batch: Batch) -> Ticket: ...


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, connector: Connector) -> None:
        self.scheduler = scheduler
        self.add, self.abort, self.requests = scheduler.add, scheduler.abort, scheduler.requests
        self.idle = True  # whether the last step left nothing to do until something arrives
        self.steps = 0
        self._runner, self._demand = runner, DemandMeter(scheduler)
        self._connector = connector
        self._in_flight: deque[tuple[Batch, Ticket, float]] = deque()  # with its submit time
        self._batch: Batch | None = None  # of the latest step

    @property
    def expected_step_s(self) -> float:
        """The seconds that this step may take to run batches or swap KV. Any thread may ask."""
        cost_model, queued = self.scheduler.cost_model, tuple(self._in_flight)
        batches = [batch for batch, _, _ in queued]
        if (latest := self._batch) and not (batches and batches[-1] is latest):
            batches.append(latest)  # a CPU is still running it inside `submit`
        kv_cache = self.scheduler.kv_cache
        held = kv_cache.pool.num_used * PAGE_TOKENS / len(kv_cache.groups.paged)
        swap_s = held * cost_model.loops * cost_model.costs.kv_read
        return max(sum(map(cost_model.predict, batches)), swap_s)

    def stats(self) -> EngineStats:
        scheduler, (transfer_bytes, transfer_s) = self.scheduler, self._connector.transferred
        return EngineStats(
            requests=len(self.requests),
            pages_used=scheduler.kv_cache.pool.num_used,
            leases=len(scheduler.leases) + len(scheduler.loads),
            quarantined_pages=self._connector.quarantined_pages,
            preemptions=dict(scheduler.preemptions),
            drafted=scheduler.speculator.drafted,
            accepted=scheduler.speculator.accepted,
            encoded_frames=scheduler.encoder.num_encoded,
            transfer_bytes=transfer_bytes,
            transfer_s=transfer_s,
            costs=scheduler.cost_model.costs,
            timed_steps=scheduler.cost_model.timed[CodaPurpose.OUTPUT],
            timed_chunks=scheduler.cost_model.timed[CodaPurpose.CHUNK],
            tiers=scheduler.sources.usage,
            awaited_peers=scheduler.sources.awaited_peers(self.requests.values()),
            adapters=scheduler.kv_cache.adapters.resident,
            tenant_seconds=dict(scheduler.shares.seconds),
            demand=self._demand.read(),
        )

    def step(self, before_batch: Callable[[], None] | None = None) -> list[Output]:
        scheduler = self.scheduler
        for event in self._connector.poll():
            scheduler.handle(event)
        scheduler.follow_sources()
        if scheduler.admit():
            self._collect(keep=0)
            scheduler.preempt()
        self._batch = batch = scheduler.schedule()
        if batch:
            if before_batch:
                before_batch()
            submitted = time.perf_counter()
            self._in_flight.append((batch, self._runner.submit(batch), submitted))
        self.idle = not self._in_flight and not scheduler.queues[Wait.PAGE]
        if self.idle and not (
            scheduler.leases or scheduler.sources.is_busy or scheduler.encoder.owner
        ):
            self._check_empty()
        # With nothing to submit, the oldest result may free more work while the device has some.
        self._collect(keep=self._run_ahead() if batch else len(self._in_flight) - 1)
        self.steps += 1
        outputs, scheduler.outputs = scheduler.outputs, []
        return outputs

    def _run_ahead(self) -> int:
        """Return how many batches may stay in flight: the fewest that keep the device busy.

        That takes a token's loops, so that the next token is queued before this one is read. But
        a stream that awaits its gate must not be left behind, so then one loop has to do.
        """
        loops = min(self.scheduler.cost_model.loops, _MAX_LOOPS_AHEAD)
        loops = 1 if self.scheduler.queues[Wait.GATE] else loops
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
            seconds = self.scheduler.cost_model.observe(batch, submitted, time.perf_counter())
            self.scheduler.charge(batch, seconds)
            self._demand.observe(batch, seconds)
            self.scheduler.update(batch, results)

    def _check_empty(self) -> None:
        """Raise if an engine with nothing to run or wait for has leaked anything."""
        kv_cache = self.scheduler.kv_cache
        if self.requests or kv_cache.pool.num_used or kv_cache.slots.num_used or kv_cache.swapped:
            waits = {each.blocked_on for each in self.requests.values()}
            raise RuntimeError(
                f"the engine is stuck with {len(self.requests)} requests blocked on {waits}, "
                f"{kv_cache.pool.num_used} pages, {kv_cache.slots.num_used} slots "
                f"and {len(kv_cache.swapped)} host copies"
            )
