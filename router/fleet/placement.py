"""Choosing the workers for a request.

A route's price is in seconds: what the request waits, plus what it makes others wait. The cheapest
route wins, and the placements differ only in the routes that they allow.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from statistics import fmean

from router.fleet.load import LoadEstimate, WorkerLoad
from router.fleet.workers import Role, WorkerHandle
from stage.api import PAGE_TOKENS, Costs, Request, max_cached_pages

_TYPICAL_REPLY = 256  # tokens, for a request that may stop by itself
_LEAST_LOADED = 4  # workers of each role that are priced whatever they have cached
_SETTLED_BATCHES = 50  # after which nothing is left of a worker's guess of its costs
_TRANSFER_IN_READS = 4  # moving KV takes about as long as reading it this often
_PROMPTS, _STREAMS = attrgetter("load.prompt_s"), attrgetter("load.context")


@dataclass(frozen=True)
class WorkerPair:
    """A request runs whole when both are the same worker."""

    prefill: WorkerHandle
    decode: WorkerHandle

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode


class PairSelector:
    """The prices for one request, at one moment."""

    def __init__(
        self,
        request: Request,
        prefixes: Sequence[bytes],
        workers: Sequence[WorkerHandle],
        now: float,
    ) -> None:
        info = workers[0].info
        assert info is not None
        self._loops, self._gap_target = info.limits.loops, info.gap_target

        self._prefixes = prefixes if info.caches_prefixes else ()
        self._length, params = len(request.prompt), request.params
        usable = 0 if params.prompt_logprobs is not None else max_cached_pages(self._length)
        self._hittable = self._prefixes[:usable]

        by_role = {role: [worker for worker in workers if worker.role is role] for role in Role}
        self._ranked = {role: _rank(by_role[role], role) for role in Role}
        shortlists = {role: _shortlist(self._ranked[role], role, self._hittable) for role in Role}
        self._prefills, self._decodes = shortlists[Role.PREFILL], shortlists[Role.DECODE]
        self._workers, self._now = list(chain(*shortlists.values())), now
        self.step_costs = _measured(by_role.values(), "timed_steps", info.costs)
        self.prompt_costs = _measured(by_role.values(), "timed_chunks", info.costs)

        self._outputs = params.max_tokens - len(request.outputs)
        if params.stop_token_ids:
            self._outputs = min(self._outputs, _TYPICAL_REPLY)
        self._context = self._length + len(request.outputs) + self._outputs // 2

        self._shortest_queue = min(
            len(each.load.prompts) for each in self._prefills or self._workers
        )
        # Each request in flight stands for a client that spends this share of its time on prompts.
        demand = sum(map(attrgetter("load.prompt_share"), workers))
        self._prefill_load = demand / len(by_role[Role.PREFILL] or workers)

    def select(self, adaptive: bool, *, may_split: bool = True) -> WorkerPair:
        decodes = self._decodes
        pairs = list(islice(self._splits(), len(decodes))) if may_split and self._prefills else []
        anywhere = adaptive or not pairs
        for each in self._workers:
            # A lender serves streams best by idling: one batch on all cores reads the weights once.
            if each.role is Role.BOTH or (anywhere and not (each.lends_cores and decodes)):
                pairs.append(WorkerPair(each, each))
        return min(pairs, key=self._price)

    def estimate(self, pair: WorkerPair) -> LoadEstimate:
        prompt_s = self._prompt_s(pair.prefill.load)
        alone_s = prompt_s + self._outputs * self.step_costs.step(self._loops, 1, self._context)
        return LoadEstimate(
            self._prefixes, prompt_s, prompt_s / alone_s, self._context, self._outputs
        )

    def _splits(self) -> Iterator[WorkerPair]:
        """Each decode worker with its best source. Avoided links lead past the shortlists."""
        sources = sorted(self._prefills, key=lambda worker: self._prompt_price(worker.load))
        others = (each for each in self._ranked[Role.DECODE] if each not in self._decodes)
        for decode in chain(self._decodes, others):
            for source in chain(sources, self._ranked[Role.PREFILL]):
                if decode.avoided_until.get(source.id, 0) <= self._now:
                    yield WorkerPair(source, decode)
                    break

    def _price(self, pair: WorkerPair) -> float:
        price = self._prompt_price(pair.prefill.load) + self._stream_price(pair.decode)
        if pair.is_split:
            load = pair.decode.load
            moved = self._length - load.cached_tokens(self._hittable)
            token_s = _TRANSFER_IN_READS * self._loops * self.step_costs.kv_read
            price += self._step_s(load) + moved * token_s
        return price

    def _prompt_price(self, load: WorkerLoad) -> float:
        own_s = self._prompt_s(load)
        wait_s = load.backlog_s(self._now) + own_s
        # While no worker is free, later prompts wait for whatever this one has to compute.
        price = wait_s + own_s * self._shortest_queue
        if streams := len(load.streaming):
            step_s, steps = self._step_s(load), load.tokens_to_come / streams
            room_s = (self._gap_target - 1) * step_s if self._gap_target else own_s
            price += min(wait_s / room_s, steps) * step_s  # their steps come between its chunks
            if own_s > room_s or not self._gap_target:
                price += streams * min(own_s, steps * room_s)
        return price

    def _stream_price(self, worker: WorkerHandle) -> float:
        load = worker.load
        before_s = self._step_s(load)
        after_s = self.step_costs.step(self._loops, load.streams + 1, load.context + self._context)
        price = self._outputs * (after_s + (after_s - before_s) * load.streams)
        if worker.role is Role.PREFILL and self._gap_target:  # prompts stretch its steps
            price /= max(1 - self._prefill_load, 1 / self._gap_target)
        return price

    def _prompt_s(self, load: WorkerLoad) -> float:
        return self.prompt_costs.prompt(
            self._loops, load.cached_tokens(self._hittable), self._length
        )

    def _step_s(self, load: WorkerLoad) -> float:
        return self.step_costs.step(self._loops, load.streams, load.context)


def _measured(roles: Iterable[list[WorkerHandle]], timed: str, guess: Costs) -> Costs:
    """Average the costs of a few workers, weighted by how many such batches each has timed.

    One worker's figures alone would tilt placement by their noise. For work that a worker has never
    run, as prefill never runs a step, its costs are still its starting guess.
    """
    count = attrgetter(f"stats.{timed}")
    sample = [each for workers in roles for each in islice(filter(count, workers), _LEAST_LOADED)]
    weights = [min(count(each), _SETTLED_BATCHES) for each in sample]
    columns = zip(*(each.stats.costs or guess for each in sample), strict=True)
    return Costs(*(fmean(column, weights) for column in columns)) if sample else guess


def _rank(workers: list[WorkerHandle], role: Role) -> list[WorkerHandle]:
    """By their load of the role's own work, once there are too many to price."""
    if len(workers) <= _LEAST_LOADED:
        return workers
    return sorted(workers, key=_PROMPTS if role is Role.PREFILL else _STREAMS)


def _shortlist(
    ranked: list[WorkerHandle], role: Role, prefixes: Sequence[bytes]
) -> list[WorkerHandle]:
    """The first, the one with least of the other work, and each with more cached than those."""
    if len(ranked) <= _LEAST_LOADED:
        return ranked
    chosen, pages = ranked[:_LEAST_LOADED], 0
    chosen.append(min(ranked, key=_STREAMS if role is Role.PREFILL else _PROMPTS))
    for worker in ranked:
        if pages == len(prefixes):
            break
        if not worker.load.lacks(prefixes[pages]):
            pages = max(pages, worker.load.cached_tokens(prefixes) // PAGE_TOKENS)
            chosen.append(worker)
    return list(dict.fromkeys(chosen))
