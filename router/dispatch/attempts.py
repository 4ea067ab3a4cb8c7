"""The attempts that are on workers now: placing them, and keeping the workers' ledgers true."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from router.dispatch.generation import Generation
from router.fleet.placement import Quote, Route
from router.fleet.workers import Fleet, Worker
from router.messages import Abort, Submit
from router.settings import RouterSettings
from stage.api import Leg, Request


class Attempts:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet, self._settings = fleet, settings
        self._running: dict[str, tuple[Generation, Route]] = {}
        self._trials: dict[Generation, Route] = {}  # of suspects, until their next token

    def get(self, name: str) -> tuple[Generation, Route] | None:
        return self._running.get(name)

    def needing(self, worker: Worker) -> list[Generation]:
        return [
            generation
            for generation, route in self._running.values()
            if worker is route.decode or generation.booking in worker.ledger.prompts
        ]

    def start(self, generations: Iterable[Generation]) -> list[Generation]:
        """Start them in order, up to the first that no worker may take yet. Return those.

        The decode worker alone is told, so nothing about a request can overtake it.
        """
        now, started = time.monotonic(), []
        submits: defaultdict[Worker, list[Request]] = defaultdict(list)
        for generation in generations:
            if not (workers := self._workers_for(generation)):
                break
            request = generation.next_attempt()
            quote = Quote(request, generation.prefixes, workers, now)
            route = self._route(generation, quote, workers)
            if generation.crashes:
                self._trials[generation] = route
            route.prefill.has_had_requests = route.decode.has_had_requests = True
            if route.is_split:
                self._fleet.introduce(route.prefill, route.decode)
                request = replace(request, leg=Leg.IMPORT, source=route.prefill.id)
                if route.prefill.id in route.decode.avoided:  # this one tests the link for all
                    self.avoid(route)
            generation.attempt, generation.route = request.id, route
            generation.attempts += 1
            generation.booking = booking = quote.booking(route)
            route.prefill.ledger.add_prompt(booking, now)
            route.decode.ledger.add_stream(booking)
            self._running[request.id] = generation, route
            submits[route.decode].append(request)
            started.append(generation)
        for worker, requests in submits.items():
            self._fleet.send(worker, Submit(requests))
        return started

    def prove(self, generation: Generation, route: Route) -> None:
        """A token speaks for its request, its workers and their link."""
        self._end_prompt(generation, route)
        route.prefill.has_served = route.decode.has_served = True
        route.decode.avoided.pop(route.prefill.id, None)

    def avoid(self, route: Route) -> None:
        route.decode.avoided[route.prefill.id] = time.monotonic() + self._settings.avoid_link_s

    def end(self, generation: Generation, *, abort: bool) -> None:
        if running := self._running.pop(generation.attempt, None):
            _, route = running
            self._end_prompt(generation, route)
            route.decode.ledger.end_stream(generation.booking)
            if abort:
                self._fleet.send(route.decode, Abort(generation.attempt))

    def _workers_for(self, generation: Generation) -> list[Worker]:
        """A suspect gets workers that are known to be well, and that have no other suspect.

        On its last chance it keeps new requests away too. It never bars one of higher priority,
        since its own may keep it waiting for any time.
        """
        if not (self._trials or generation.crashes):
            return self._fleet.ready
        barred: set[Worker] = set()
        for suspect, route in self._trials.items():
            bars = generation.crashes or suspect.crashes + 1 == self._settings.max_crashes
            if bars and suspect.request.priority <= generation.request.priority:
                barred |= {route.prefill, route.decode}
        free = (worker for worker in self._fleet.ready if worker not in barred)
        return [worker for worker in free if not (generation.crashes and worker.is_in_doubt)]

    def _route(self, generation: Generation, quote: Quote, workers: list[Worker]) -> Route:
        led = None if generation.attempts else generation.route  # a follower has its leader's
        if led and led.prefill in workers and led.decode in workers:
            return led
        may_split = generation.failed_handoffs < self._settings.max_handoffs
        return quote.cheapest(self._settings.placement == "adaptive", may_split=may_split)

    def _end_prompt(self, generation: Generation, route: Route) -> None:
        route.prefill.ledger.end_prompt(generation.booking, time.monotonic())
        self._trials.pop(generation, None)
