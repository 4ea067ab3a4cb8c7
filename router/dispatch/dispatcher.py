"""Seeing requests through: routing their outputs back, and resuming them whatever fails."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from router.dispatch.admission_limiter import Backlog
from router.dispatch.attempts import Attempts
from router.dispatch.generation import Ending, Generation
from router.dispatch.output_queue import Inbox
from router.dispatch.pending_queue import Lobby
from router.errors import ApiError
from router.fleet.placement import Route
from router.fleet.workers import Fleet, Worker
from router.settings import RouterSettings
from stage.api import Finish, Output, Token

log = logging.getLogger(__name__)

_STOPPING = "the cluster is stopping"


class Watcher(Protocol):
    def begun(self, generation: Generation) -> None:
        """Its prompt is done."""

    def token(self, token: Token, gap_s: float | None) -> None:
        """A first token has no gap."""

    def ended(self, generation: Generation) -> None: ...


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.backlog = Backlog(settings)
        self.open: dict[Generation, Inbox] = {}  # accepted and not ended, oldest first
        self.resumes = self.failed_handoffs = 0
        self.is_draining = False
        self.watchers: list[Watcher] = []
        self._fleet, self._settings = fleet, settings
        self._attempts = Attempts(fleet, settings)
        self._lobby = Lobby(fleet, self._attempts, settings.worker_wait_s, self._give_up_waiting)
        self._replies = 0  # that are not yet sent in full
        self._quiet = asyncio.Event()
        self._quiet.set()
        fleet.on_output.append(self._deliver)
        fleet.on_ready.append(self._lobby.advance)
        fleet.on_loss.append(self._resume_those_of)

    @property
    def has_workers(self) -> bool:
        return self._fleet.has_ready

    def check_accepting(self) -> None:
        if self.is_draining:
            raise ApiError(503, _STOPPING)
        if not self._fleet.started.done():
            raise ApiError(503, "the cluster is still starting")

    @contextmanager
    def run(self, generations: Sequence[Generation]) -> Iterator[Inbox]:
        """Start a request's choices, and abort those that have not ended when the block does."""
        self.check_accepting()
        self.backlog.add(generations)
        inbox = Inbox(generations, self._begin)
        self.open |= dict.fromkeys(generations, inbox)
        self._replies += 1
        self._quiet.clear()
        try:
            self._begin(each for each in generations if not each.is_follower)
            yield inbox
        finally:
            for generation in generations:
                self._close(generation, Ending.ABORT)
            self._lobby.advance()
            self._replies -= 1
            if not self._replies:
                self._quiet.set()

    async def drain(self) -> None:
        """Refuse new requests, and return once the others are answered."""
        self.is_draining = True
        await self._quiet.wait()

    def vacate(self, workers: Iterable[Worker]) -> None:
        """Place anew all that these have. That is no fault, so no resume is counted."""
        moved = {each: None for worker in workers for each in self._attempts.needing(worker)}
        for generation in moved:
            self._attempts.end(generation, abort=True)
        self._begin(moved)

    def stop(self) -> None:
        self.is_draining = True
        for generation in list(self.open):
            self._fail(generation, ApiError(503, _STOPPING))

    def _begin(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            if not generation.ending:
                self._lobby.add(generation)
        self._lobby.advance()

    # Outputs.

    def _deliver(self, output: Output) -> None:
        if not (attempt := self._attempts.get(output.request_id)):
            return  # it is over
        generation, route = attempt
        route.decode.ledger.count_token(generation.booking)
        if output.finish:
            self._attempts.end(generation, abort=False)
        if output.finish is Finish.HANDOFF_FAILED:
            self._resume_after_handoff(generation, route, output.error)
        elif output.finish is Finish.ERROR:
            self._fail(generation, ApiError(500, output.error))
        else:
            self._advance(generation, route, output)
        if output.prompt or output.finish:
            self._lobby.advance()

    def _advance(self, generation: Generation, route: Route, output: Output) -> None:
        now, inbox, last = time.monotonic(), self.open[generation], generation.timeline.last_token
        inbox.put(piece := generation.take(output, now))
        if output.prompt:
            self._attempts.prove(generation, route)
        if not last:
            self.backlog.discard(generation)
            self._begin(generation.followers)
        for watcher in self.watchers:
            if not last:
                watcher.begun(generation)
            if output.token:
                watcher.token(output.token, now - last if last else None)
        if piece.finish:
            self._close(generation, piece.finish)
        elif inbox.unread >= self._settings.max_unread_tokens:
            self._attempts.end(generation, abort=True)
            inbox.paused.append(generation)

    # Faults.

    def _resume_after_handoff(self, generation: Generation, route: Route, reason: str) -> None:
        log.warning(
            "the hand-off of %s to %s failed: %s", generation.attempt, route.decode.id, reason
        )
        self._attempts.avoid(route)
        self.failed_handoffs += 1
        generation.failed_handoffs += 1
        self._resume(generation)

    def _resume_those_of(self, worker: Worker, reason: str) -> None:
        if affected := self._attempts.needing(worker):
            log.warning("sequences to resume without %s: %d", worker.id, len(affected))
        for generation in affected:
            self._attempts.end(generation, abort=True)
            generation.crashes += 1
            if generation.crashes < self._settings.max_crashes:
                self._resume(generation)
            else:
                message = (
                    f"the request was given up, since {generation.crashes} workers in a row failed "
                    f"while they had it; the last was {worker.id}: {reason}"
                )
                log.error("%s: %s", generation.request.id, message)
                self._fail(generation, ApiError(500, message))
        self._lobby.advance()

    def _resume(self, generation: Generation) -> None:
        if not generation.ending:
            generation.resumes += 1
            self.resumes += 1
            self._lobby.add(generation)

    def _give_up_waiting(self, generation: Generation) -> None:
        seconds = self._settings.worker_wait_s
        self._fail(generation, ApiError(503, f"no worker is alive, after a wait of {seconds:g} s"))

    # Endings.

    def _fail(self, generation: Generation, error: ApiError) -> None:
        """With it go the other choices of its request."""
        if inbox := self.open.get(generation):
            inbox.put(error)
            self._close(generation, Ending.ERROR)
            for other in inbox.generations:
                self._close(other, Ending.ABORT)

    def _close(self, generation: Generation, ending: Ending) -> None:
        if generation.ending:
            return
        generation.ending = ending
        self._attempts.end(generation, abort=True)
        self._lobby.discard(generation)
        self.backlog.discard(generation)
        del self.open[generation]
        for watcher in self.watchers:
            watcher.ended(generation)
