"""The dispatcher, which starts requests, delivers their outputs and resumes them after faults."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from router.counters import SharedCounters
from router.dispatch.admission_limiter import AdmissionLimiter, LogprobReservation
from router.dispatch.attempts import Attempts
from router.dispatch.generation import Generation, bind
from router.dispatch.output_queue import OutputQueue
from router.dispatch.pause import Pause
from router.dispatch.pending_queue import PendingQueue
from router.dispatch.running_limits import RunningLimits
from router.errors import ABORTED, STARTING, ApiError
from router.fleet.handle import WorkerHandle
from router.fleet.placement import WorkerPair
from router.fleet.workers import Fleet
from router.messages import Pixels, WantPixels
from router.settings import RouterSettings
from router.supervision import Serving
from stage.api import GRAMMAR_ERROR, FinishReason, Output

log = logging.getLogger(__name__)

_STOPPING = "the cluster is stopping"
_NEW_WEIGHTS = "the weights that began this reply are gone, since the model's files have changed"
_POLL_INTERVAL_S = 0.02
_GATHER_S = 0.05  # tokens are shown to the observers together, which is much cheaper
_RECOUNT_S = 1  # what replies hold is counted this often, so that a token costs nothing


class RequestObserver(Protocol):
    def on_first_token(self, generation: Generation) -> None: ...

    def on_tokens(self, depths: Sequence[int], gaps_s: Sequence[float]) -> None:
        """Observe the latest tokens. A sequence's first has no gap."""

    def on_finish(self, generation: Generation) -> None: ...

    def on_request_end(self, generations: Sequence[Generation]) -> None: ...


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings, counters: SharedCounters) -> None:
        self.limiter = AdmissionLimiter(settings, counters)
        self.unfinished: dict[Generation, OutputQueue] = {}  # accepted and not ended, oldest first
        self.resumes = self.failed_handoffs = 0
        self.is_draining = False
        self.observers: list[RequestObserver] = []
        self._fleet, self._settings = fleet, settings
        limits, wait_s = RunningLimits(settings, counters), settings.worker_wait_s
        self._attempts, self._pause = Attempts(fleet, settings, limits), Pause()
        self._pending = PendingQueue(fleet, self._attempts, limits, wait_s, self._time_out)
        # The requests whose replies are not yet sent in full, by their first choice.
        self._admitted: dict[Generation, tuple[OutputQueue, LogprobReservation]] = {}
        self._recount_timer: asyncio.TimerHandle | None = None
        self._sending: set[asyncio.Task[None]] = set()
        self._depths: list[int] = []
        self._gaps_s: list[float] = []
        self._idle = asyncio.Event()
        self._idle.set()
        fleet.on_outputs = self._handle_outputs
        fleet.on_started = self._attempts.record_started
        fleet.on_wanted = self._on_wanted
        fleet.on_serving = self._follow
        fleet.on_change = self._use_workers
        fleet.on_leaving = self._migrate_from
        fleet.on_failure = self._resume_after_crash

    @property
    def has_workers(self) -> bool:
        return bool(self._fleet.candidates)

    @property
    def expects_workers(self) -> bool:
        """Whether a worker is alive, or is making progress with its start."""
        return self.has_workers or self._pending.awaits_start

    def check_accepting(self) -> None:
        if self.is_draining:
            raise ApiError(503, _STOPPING)
        if not self._fleet.is_in_service:
            raise ApiError(503, STARTING)

    def admit(self, generations: Sequence[Generation], *, is_streamed: bool) -> OutputQueue:
        """Accept a request, once. It is counted and drained until `end` or `withdraw`."""
        if generations[0] not in self._admitted:
            self.check_accepting()
            self._bind_new(generations)
            assert self._fleet.worker_info is not None
            context = self._fleet.worker_info.max_model_len
            self.limiter.admit(reservation := LogprobReservation(generations, is_streamed, context))
            outputs = OutputQueue(generations, self._enqueue)
            self._admitted[generations[0]] = outputs, reservation
            self.unfinished |= dict.fromkeys(generations, outputs)
            self._idle.clear()
            self._recount_later()
        return self._admitted[generations[0]][0]

    @contextmanager
    def run(
        self, generations: Sequence[Generation], *, is_streamed: bool = True
    ) -> Iterator[OutputQueue]:
        """Start a request's choices, and abort those that have not ended when the block does."""
        outputs = self.admit(generations, is_streamed=is_streamed)
        try:
            self._enqueue(choice for choice in generations if not choice.is_follower)
            yield outputs
        finally:
            self.end(generations)

    def end(self, generations: Sequence[Generation]) -> None:
        """End an admitted request, and abort those of its choices that have not finished."""
        for generation in generations:
            self._finish(generation, FinishReason.ABORT)
        for observer in self.observers:
            observer.on_request_end(generations)
        self._pending.start_ready()
        self.withdraw(generations)

    def withdraw(self, generations: Sequence[Generation]) -> None:
        """Forget a request of which nothing runs, if it is still admitted."""
        if admitted := self._admitted.pop(generations[0], None):
            self.limiter.release(admitted[1])
            for generation in generations:
                self.limiter.discard(generation)
                self._pause.discard(generation)
                self.unfinished.pop(generation, None)
            if not self._admitted:
                self._idle.set()

    async def wait_until_idle(self) -> None:
        """Return once all accepted requests have been answered."""
        await self._idle.wait()

    async def wait_until_paused(self) -> None:
        while self._pause.finishing:
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def wait_until_unused(self, adapter: int) -> None:
        for user in [each for each in self.unfinished if each.request.namespace.adapter == adapter]:
            while user in self.unfinished:
                await asyncio.sleep(_POLL_INTERVAL_S)

    def report_tokens(self) -> None:
        """Show the observers the tokens that they have not seen yet."""
        depths, gaps_s, self._depths, self._gaps_s = self._depths, self._gaps_s, [], []
        for observer in self.observers if depths else ():
            observer.on_tokens(depths, gaps_s)

    def stop(self) -> None:
        self.is_draining = True
        for generation in list(self.unfinished):
            self._fail(generation, ApiError(503, _STOPPING))

    def _enqueue(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            if not (generation.finish_reason or self._pause.holds(generation)):
                self._pending.add(generation)
        self._pending.start_ready()

    def _recount_later(self) -> None:
        if self._admitted and not self._recount_timer:
            self._recount_timer = asyncio.get_running_loop().call_later(_RECOUNT_S, self._recount)

    def _recount(self) -> None:
        """Count what unstreamed replies hold, and end those that hold too much, largest first."""
        reservations = (reservation for _, reservation in self._admitted.values())
        for reservation in sorted(reservations, key=lambda each: -each.logprobs):
            running = next((g for g in reservation.generations if not g.finish_reason), None)
            if running and (error := self.limiter.recount(reservation)):
                self._fail(running, error)
                self.limiter.release(reservation)
        self._recount_timer = None
        self._recount_later()

    def _on_wanted(self, worker: WorkerHandle, wanted: WantPixels) -> None:
        if attempt := self._attempts.running.get(wanted.attempt):  # or else it is being aborted
            task = asyncio.create_task(self._send_pixels(worker, attempt[0], wanted.index))
            self._sending.add(task)
            task.add_done_callback(self._sending.remove)

    async def _send_pixels(self, worker: WorkerHandle, generation: Generation, index: int) -> None:
        try:
            rgb = await generation.pixels[index]()
        except (ValueError, MemoryError):
            self._fail(generation, ApiError(500, "an image could not be decoded a second time"))
        else:
            self._fleet.send(worker, Pixels(generation.request.media[index].hash, rgb))

    # Outputs.

    def _handle_outputs(self, outputs: list[Output]) -> None:
        now, running, had_tokens = time.monotonic(), self._attempts.running, bool(self._depths)
        for output in outputs:
            if attempt := running.get(output.request_id):  # or else it has already ended
                generation, pair = attempt
                pair.decode.load.count_token(generation.estimate)
                if output.prefill_stats or output.finish_reason or generation.suspicion.is_suspect:
                    self._handle_event(generation, pair, output, now)
                else:
                    self._advance(generation, output, now)
        if self._depths and not had_tokens:
            asyncio.get_running_loop().call_later(_GATHER_S, self.report_tokens)

    def _handle_event(
        self, generation: Generation, pair: WorkerPair, output: Output, now: float
    ) -> None:
        """Handle an output that may let others start: a first one, a last one, or a suspect's."""
        if output.finish_reason:
            self._attempts.end(generation, abort=False)
        if output.finish_reason is FinishReason.HANDOFF_FAILED:
            self._resume_after_handoff(generation, pair, output.error)
        elif output.finish_reason is FinishReason.ERROR:
            self._fail_for_worker(generation, pair, output.error)
        else:
            if output.prefill_stats:
                self._attempts.record_first_token(generation, pair)
            if (suspicion := generation.suspicion).is_suspect:
                suspicion.record_token()
                if not suspicion.is_suspect:
                    self._attempts.clear_suspect(generation)
            self._advance(generation, output, now)
        self._pending.start_ready()

    def _advance(self, generation: Generation, output: Output, now: float) -> None:
        outputs, last_token_at = self.unfinished[generation], generation.timeline.last_token
        outputs.put(delta := generation.add_output(output, now))
        if output.token:
            self._depths.append(output.token.depth)
        if last_token_at:
            self._gaps_s.append(now - last_token_at)
        else:
            self.limiter.discard(generation)
            self._enqueue(generation.followers)
            for observer in self.observers:
                observer.on_first_token(generation)
        if delta.finish_reason:
            self._finish(generation, delta.finish_reason)
        elif len(outputs.unread) >= self._settings.max_unread_tokens and not self._pause.mode:
            self._attempts.end(generation, abort=True)
            outputs.paused.append(generation)

    # Changes of what is served.

    def _bind_new(self, generations: Sequence[Generation]) -> None:
        """What is served may have changed since a request was parsed. From now on it is held."""
        serving, name = self._fleet.serving, generations[0].adapter_name
        if name and name not in serving.adapters:
            raise ApiError(404, f"the adapter {name!r} was unloaded", "model", "model_not_found")
        adapter = serving.adapters.get(name, 0)
        bind(generations, serving.weight_version, weights=serving.weights, adapter=adapter)

    def _follow(self, before: Serving) -> None:
        now, queues = self._fleet.serving, [outputs for outputs, _ in self._admitted.values()]
        if (now.weights, now.weight_version) != (before.weights, before.weight_version):
            for choices in (outputs.generations for outputs in queues):
                unfinished = [each for each in choices if not each.finish_reason]
                has_output = any(each.timeline.first_token for each in choices)
                if has_output and unfinished and unfinished[0] not in self._pause.kept:
                    self._fail(unfinished[0], ApiError(503, _NEW_WEIGHTS))
                bind(choices, now.weight_version, weights=now.weights)
        if now.pause and now.pause is not before.pause:
            aborted, held = self._pause.begin(now.pause, (each.generations for each in queues))
            for generation in held:
                if generation in self._pending or generation.attempt in self._attempts.running:
                    self._attempts.end(generation, abort=True)
                    self._pending.discard(generation)
                    self._pause.holds(generation)
            for generation in aborted:
                self._abort(generation)
            for outputs in queues:  # a slow reader must not hold up the pause
                outputs.wake_paused()
        elif before.pause and not now.pause:
            for generation in self._pause.end():
                self._pending.add(generation)

    def _abort(self, generation: Generation) -> None:
        """End a reply with what it has so far."""
        if generation.awaits_scores:
            self._fail(generation, ApiError(503, ABORTED))
        elif outputs := self.unfinished.get(generation):
            last = Output(generation.attempt, finish_reason=FinishReason.ABORT)
            outputs.put(generation.add_output(last, time.monotonic()))
            self._finish(generation, FinishReason.ABORT)

    # Faults.

    def _use_workers(self) -> None:
        """Take requests off silent workers, if others are ready, and start what is waiting.

        A suspect stays until its worker is given up, so that a false alarm can never fail it.
        """
        for worker in self._fleet.silent if self._fleet.ready else ():
            for generation in self._attempts.running_on(worker):
                if not generation.suspicion.is_suspect:
                    self._attempts.end(generation, abort=True)
                    generation.suspicion.record_crash()
                    self._resume(generation, f"{worker.id} fell silent")
        self._pending.start_ready()

    def _migrate_from(self, worker: WorkerHandle) -> None:
        """Move all attempts off a worker. This is not a fault, so no resume is counted."""
        for generation in self._attempts.running_on(worker):
            self._attempts.end(generation, abort=True)
            generation.record_interruption(f"{worker.id} was scaled away")
            self._pending.add(generation)

    def _resume_after_handoff(self, generation: Generation, pair: WorkerPair, reason: str) -> None:
        problem = f"the hand-off of {generation.attempt} to {pair.decode.id} failed: {reason}"
        log.warning("%s", problem, extra=generation.request.log_extra)
        self._attempts.avoid_link(pair)
        self.failed_handoffs += 1
        generation.failed_handoffs += 1
        self._resume(generation, "the hand-off failed")

    def _resume_after_crash(self, worker: WorkerHandle, reason: str) -> None:
        if affected := self._attempts.running_on(worker):
            log.warning("sequences to resume without %s: %d", worker.id, len(affected))
        queued = self._attempts.queued_on(worker)
        for generation in affected:
            self._attempts.end(generation, abort=True)
            (suspicion := generation.suspicion).record_crash(was_queued=generation in queued)
            if suspicion.crashes >= self._settings.max_crashes:
                problem = f"{suspicion.crashes} workers in a row failed while they had it"
            elif suspicion.suspect_crashes >= self._settings.max_suspect_crashes:
                problem = f"{suspicion.suspect_crashes} workers failed soon after they resumed it"
            else:
                self._resume(generation, f"{worker.id} was lost")
                continue
            message = (
                f"the request was given up, since {problem}; the last was {worker.id}: {reason}"
            )
            log.error("%s: %s", generation.request.id, message, extra=generation.request.log_extra)
            self._fail(generation, ApiError(500, message))
        self._pending.start_ready()

    def _resume(self, generation: Generation, cause: str) -> None:
        if not generation.finish_reason:
            generation.record_interruption(cause)
            generation.resumes += 1
            self.resumes += 1
            self._pending.add(generation)

    def _time_out(self, generation: Generation) -> None:
        seconds = self._settings.worker_wait_s
        self._fail(generation, ApiError(503, f"no worker is alive, after a wait of {seconds:g} s"))

    # Finishing.

    def _fail_for_worker(self, generation: Generation, pair: WorkerPair, reason: str) -> None:
        """A grammar's fault is its client's. Any other may be a worker's, so it is logged."""
        if not (is_clients := reason.startswith(GRAMMAR_ERROR)):
            workers = " or ".join(dict.fromkeys([pair.prefill.id, pair.decode.id]))
            problem = f"{generation.attempt} failed on {workers}: {reason}"
            log.warning("%s", problem, extra=generation.request.log_extra)
        self._fail(generation, ApiError(400 if is_clients else 500, reason))

    def _fail(self, generation: Generation, error: ApiError) -> None:
        """Fail a generation, and abort the other choices of its request."""
        if outputs := self.unfinished.get(generation):
            outputs.put(error)
            self._finish(generation, FinishReason.ERROR)
            for other in outputs.generations:
                self._finish(other, FinishReason.ABORT)

    def _finish(self, generation: Generation, finish_reason: FinishReason) -> None:
        if generation.finish_reason:
            return
        generation.finish_reason = finish_reason
        self._attempts.end(generation, abort=True)
        self._pending.discard(generation)
        self._pause.discard(generation)
        self.limiter.discard(generation)
        del self.unfinished[generation]
        for observer in self.observers:
            observer.on_finish(generation)
