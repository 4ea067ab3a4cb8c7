"""Choosing the workers for a request.

A route's price is in seconds: what the request waits, plus what it makes others wait. The cheapest
route wins, and the placements differ only in the routes that they allow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from statistics import fmean

from router.fleet.load import Booking, Ledger
from router.fleet.workers import Role, Worker
from stage.api import PAGE_TOKENS, Costs, Request, hittable_pages

_TYPICAL_REPLY = 256  # tokens, for a request that may stop by itself
_LEAST_LOADED = 4  # workers of each role that are priced whatever they have cached
_TRANSFER_IN_READS = 4  # moving KV takes about as long as reading it this often
_PROMPTS, _STREAMS = attrgetter("ledger.prompt_s"), attrgetter("ledger.context")


@dataclass(frozen=True)
class Route:
    """A request runs whole when both are the same worker."""

    prefill: Worker
    decode: Worker

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode


class Quote:
    """The prices for one request, at one moment."""

    def __init__(
        self, request: Request, prefixes: Sequence[bytes], workers: Sequence[Worker], now: float
    ) -> None:
        joined = workers[0].joined
        assert joined is not None
        self._loops, self._gap_target = joined.limits.loops, joined.gap_target

        self._prefixes = prefixes if joined.caches_prefixes else ()
        self._length, params = len(request.prompt), request.params
        usable = 0 if params.prompt_logprobs is not None else hittable_pages(self._length)
        self._hittable = self._prefixes[:usable]

        by_role = {role: [worker for worker in workers if worker.role is role] for role in Role}
        self._ranked = {role: _rank(by_role[role], role) for role in Role}
        shortlists = {role: _shortlist(self._ranked[role], role, self._hittable) for role in Role}
        self._prefills, self._decodes = shortlists[Role.PREFILL], shortlists[Role.DECODE]
        self._workers, self._now = list(chain(*shortlists.values())), now
        # One worker's figures alone would tilt placement by their noise.
        self._costs = Costs(*map(fmean, zip(*(each.costs for each in self._workers), strict=True)))

        self._outputs = params.max_tokens - len(request.outputs)
        if params.stop_token_ids:
            self._outputs = min(self._outputs, _TYPICAL_REPLY)
        self._context = self._length + len(request.outputs) + self._outputs // 2

        self._shortest_queue = min(
            len(each.ledger.prompts) for each in self._prefills or self._workers
        )
        # Each request in flight stands for a client that spends this share of its time on prompts.
        demand = sum(map(attrgetter("ledger.prompt_share"), workers))
        self._prefill_load = demand / len(by_role[Role.PREFILL] or workers)

    def cheapest(self, adaptive: bool, *, may_split: bool = True) -> Route:
        decodes = self._decodes
        routes = list(islice(self._splits(), len(decodes))) if may_split and self._prefills else []
        anywhere = adaptive or not routes
        for each in self._workers:
            # A lender serves streams best by idling: one batch on all cores reads the weights once.
            if each.role is Role.BOTH or (anywhere and not (each.lends and decodes)):
                routes.append(Route(each, each))
        return min(routes, key=self._price)

    def booking(self, route: Route) -> Booking:
        prompt_s = self._prompt_s(route.prefill.ledger)
        alone_s = prompt_s + self._outputs * self._costs.step(self._loops, 1, self._context)
        return Booking(self._prefixes, prompt_s, prompt_s / alone_s, self._context, self._outputs)

    def _splits(self) -> Iterator[Route]:
        """Each decode worker with its best source. Avoided links lead past the shortlists."""
        sources = sorted(self._prefills, key=lambda worker: self._prompt_price(worker.ledger))
        others = (each for each in self._ranked[Role.DECODE] if each not in self._decodes)
        for decode in chain(self._decodes, others):
            for source in chain(sources, self._ranked[Role.PREFILL]):
                if decode.avoided.get(source.id, 0) <= self._now:
                    yield Route(source, decode)
                    break

    def _price(self, route: Route) -> float:
        price = self._prompt_price(route.prefill.ledger) + self._stream_price(route.decode)
        if route.is_split:
            ledger = route.decode.ledger
            moved = self._length - ledger.cached_tokens(self._hittable)
            token_s = _TRANSFER_IN_READS * self._loops * self._costs.read
            price += self._step_s(ledger) + moved * token_s
        return price

    def _prompt_price(self, ledger: Ledger) -> float:
        own_s = self._prompt_s(ledger)
        wait_s = ledger.backlog_s(self._now) + own_s
        # While no worker is free, later prompts wait for whatever this one has to compute.
        price = wait_s + own_s * self._shortest_queue
        if streams := len(ledger.begun):
            step_s, steps = self._step_s(ledger), ledger.tokens_to_come / streams
            room_s = (self._gap_target - 1) * step_s if self._gap_target else own_s
            price += min(wait_s / room_s, steps) * step_s  # their steps come between its chunks
            if own_s > room_s or not self._gap_target:
                price += streams * min(own_s, steps * room_s)
        return price

    def _stream_price(self, worker: Worker) -> float:
        ledger = worker.ledger
        before_s = self._step_s(ledger)
        after_s = self._costs.step(self._loops, ledger.streams + 1, ledger.context + self._context)
        price = self._outputs * (after_s + (after_s - before_s) * ledger.streams)
        if worker.role is Role.PREFILL and self._gap_target:  # prompts stretch its steps
            price /= max(1 - self._prefill_load, 1 / self._gap_target)
        return price

    def _prompt_s(self, ledger: Ledger) -> float:
        return self._costs.prompt(self._loops, ledger.cached_tokens(self._hittable), self._length)

    def _step_s(self, ledger: Ledger) -> float:
        return self._costs.step(self._loops, ledger.streams, ledger.context)


def _rank(workers: list[Worker], role: Role) -> list[Worker]:
    """By their load of the role's own work, once there are too many to price."""
    if len(workers) <= _LEAST_LOADED:
        return workers
    return sorted(workers, key=_PROMPTS if role is Role.PREFILL else _STREAMS)


def _shortlist(ranked: list[Worker], role: Role, prefixes: Sequence[bytes]) -> list[Worker]:
    """The first, the one with least of the other work, and each with more cached than those."""
    if len(ranked) <= _LEAST_LOADED:
        return ranked
    chosen, pages = ranked[:_LEAST_LOADED], 0
    chosen.append(min(ranked, key=_STREAMS if role is Role.PREFILL else _PROMPTS))
    for worker in ranked:
        if pages == len(prefixes):
            break
        if not worker.ledger.lacks(prefixes[pages]):
            pages = max(pages, worker.ledger.cached_tokens(prefixes) // PAGE_TOKENS)
            chosen.append(worker)
    return list(dict.fromkeys(chosen))
