"""The running attempts: placing them on workers, and keeping each worker's load up to date."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from router.dispatch.generation import Generation
from router.dispatch.running_limits import RunningLimits
from router.fleet.handle import WorkerHandle
from router.fleet.index import IsEligible
from router.fleet.placement import PairSelector, WorkerPair
from router.fleet.workers import Fleet
from router.messages import Abort, Submit
from router.settings import RouterSettings
from stage.api import PAGE_TOKENS, Holder, Phase, Request


class Attempts:
    def __init__(self, fleet: Fleet, settings: RouterSettings, limits: RunningLimits) -> None:
        self._fleet, self._settings, self._limits = fleet, settings, limits
        self.running: dict[str, tuple[Generation, WorkerPair]] = {}
        self._suspects: dict[Generation, WorkerPair] = {}  # those that are running
        self._unstarted: dict[str, set[WorkerHandle]] = {}  # who may still queue a resumed attempt

    def running_on(self, worker: WorkerHandle) -> list[Generation]:
        return [
            generation
            for generation, pair in self.running.values()
            if worker is pair.decode or generation.estimate in worker.load.prompts
        ]

    def queued_on(self, worker: WorkerHandle) -> set[Generation]:
        """Return the resumed generations that a worker seems to have kept waiting so far.

        It has not said that it started them, and it has work of a higher priority, or work from
        other routers, whose priority is unknown.
        """
        held, others = self.running_on(worker), worker.load.others
        highest = min((each.request.priority for each in held), default=0)
        return {
            each
            for each in held
            if worker in self._unstarted.get(each.attempt, ())
            and (each.request.priority > highest or others.streams or others.prompts)
        }

    def record_started(self, worker: WorkerHandle, log_ids: list[str]) -> None:
        started = set(log_ids)
        for attempt, workers in self._unstarted.items():
            if self.running[attempt][0].request.log_id in started:
                workers.discard(worker)

    def start(self, generations: Iterable[Generation]) -> list[Generation]:
        """Start generations in order, until one has no worker or no place. Return those started.

        Only the decode worker gets the request, so no message about it can arrive before it.
        """
        now, started, fleet = time.monotonic(), [], self._fleet
        submits: defaultdict[WorkerHandle, list[Request]] = defaultdict(list)
        for generation in generations:
            is_eligible, candidates = self._eligibility(generation), fleet.candidates
            if not (any(map(is_eligible, candidates)) and self._limits.take(generation)):
                break
            request, prefixes = generation.next_attempt(fleet.name), generation.prefixes
            last = generation.pair.decode if generation.pair and generation.tokens else None
            selector = PairSelector(
                request, prefixes, candidates, now, is_eligible, fleet.is_shared, moves_from=last
            )
            pair = self._choose_pair(generation, selector, is_eligible)
            if generation.suspicion.is_suspect:
                self._suspects[generation] = pair
            for worker in (pair.prefill, pair.decode):
                fleet.record_use(worker, has_served=False)
                if 2 * worker.load.cached_tokens(prefixes) < len(prefixes) * PAGE_TOKENS:
                    candidates.put_last(worker)
            if holder := selector.holder_for(pair.prefill):
                fleet.add_peer(holder.worker, pair.prefill)
                request = replace(request, holder=Holder(holder.worker.id, *holder[1:]))
            if pair.is_split:
                fleet.add_peer(pair.prefill, pair.decode)
                source, keeps = pair.prefill.id, selector.keeper(pair) is pair.prefill
                request = replace(request, phase=Phase.IMPORT, source=source, source_keeps=keeps)
                if pair.prefill.id in pair.decode.avoided_until:
                    self.avoid_link(pair)  # others keep off a failed link while this one tests it
            generation.attempt, generation.pair = request.id, pair
            generation.attempts += 1
            generation.estimate = estimate = selector.estimate(pair)
            pair.prefill.load.add_prompt(estimate, now)
            pair.decode.load.add_stream(estimate)
            fleet.record_load(pair.prefill, estimate.prefixes)
            fleet.record_load(pair.decode)
            self.running[request.id] = generation, pair
            if request.is_resumed:
                self._unstarted[request.id] = {pair.prefill, pair.decode}
            submits[pair.decode].append(request)
            started.append(generation)
        for worker, requests in submits.items():
            self._fleet.send(worker, Submit(requests))
        return started

    def record_first_token(self, generation: Generation, pair: WorkerPair) -> None:
        """Mark the workers and their link as healthy, since a token has arrived."""
        self._unstarted.pop(generation.attempt, None)
        self._end_prompt(generation, pair)
        self._fleet.record_load(pair.decode)
        for worker in (pair.prefill, pair.decode):
            self._fleet.record_use(worker, has_served=True)
        pair.decode.avoided_until.pop(pair.prefill.id, None)

    def clear_suspect(self, generation: Generation) -> None:
        self._suspects.pop(generation, None)

    def avoid_link(self, pair: WorkerPair) -> None:
        pair.decode.avoided_until[pair.prefill.id] = time.monotonic() + self._settings.avoid_link_s

    def end(self, generation: Generation, *, abort: bool) -> None:
        if running := self.running.pop(generation.attempt, None):
            _, pair = running
            self._limits.release(generation)
            self._unstarted.pop(generation.attempt, None)
            self._end_prompt(generation, pair)
            self.clear_suspect(generation)
            pair.decode.load.end_stream(generation.estimate)
            self._fleet.record_load(pair.decode)
            if abort:
                self._fleet.send(pair.decode, Abort(generation.attempt))

    def _eligibility(self, generation: Generation) -> IsEligible:
        """Return the test of whether a worker may take the generation now.

        A suspect needs workers that are known to be alive and have no other suspect. On its last
        chance, a suspect keeps all other requests off its workers too. It never blocks a request
        of higher priority, since its own low priority may keep it waiting indefinitely.
        """
        is_suspect = generation.suspicion.is_suspect
        if not (self._suspects or is_suspect):
            return bool
        blocked: set[WorkerHandle] = set()
        for suspect, pair in self._suspects.items():
            blocks = is_suspect or suspect.suspicion.crashes + 1 == self._settings.max_crashes
            if blocks and suspect.request.priority <= generation.request.priority:
                blocked |= {pair.prefill, pair.decode}
        return lambda worker: worker not in blocked and not (is_suspect and worker.is_unconfirmed)

    def _choose_pair(
        self, generation: Generation, selector: PairSelector, is_eligible: IsEligible
    ) -> WorkerPair:
        if (leaders := generation.pair) and not generation.attempts:  # set only on a follower
            workers = leaders.prefill, leaders.decode
            if all(worker in self._fleet.candidates and is_eligible(worker) for worker in workers):
                return leaders
        may_split = generation.failed_handoffs < self._settings.max_handoffs
        return selector.select(self._settings.placement == "adaptive", may_split=may_split)

    def _end_prompt(self, generation: Generation, pair: WorkerPair) -> None:
        if (estimate := generation.estimate) in pair.prefill.load.prompts:
            pair.prefill.load.end_prompt(estimate, time.monotonic())
            self._fleet.record_load(pair.prefill, estimate.prefixes)
