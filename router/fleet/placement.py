"""Choosing the workers for a request.

The price of a pair of workers is in seconds: how long the request waits, plus how long it makes
others wait. The cheapest pair wins. The placement modes differ only in the pairs that they allow.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from statistics import fmean

from router.fleet.load import LoadEstimate, WorkerLoad
from router.fleet.workers import Role, WorkerHandle
from stage.api import PAGE_TOKENS, Costs, Request, max_cached_pages

_TYPICAL_REPLY = 256  # the tokens expected of a request that may stop by itself
_SHORTLIST_SIZE = 4  # this many least loaded workers of each role are always priced
_SETTLED_BATCHES = 50  # after this many batches, a worker's costs owe nothing to its initial guess
_TRANSFER_TO_READ_RATIO = 4  # transferring KV takes about as long as reading it this many times
_PROMPT_LOAD, _STREAM_LOAD = attrgetter("load.prompt_s"), attrgetter("load.context")


@dataclass(frozen=True)
class WorkerPair:
    """A pair names a request's workers. If they are the same worker, there is no hand-off."""

    prefill: WorkerHandle
    decode: WorkerHandle

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode


class PairSelector:
    """A pair selector prices pairs of workers for one request, at one moment."""

    def __init__(
        self, request: Request, prefixes: Sequence[bytes], workers: list[WorkerHandle], now: float
    ) -> None:
        info = workers[0].info
        assert info is not None
        self._loops, self._gap_target = info.limits.loops, info.gap_target

        self._prefixes = prefixes if info.caches_prefixes else ()
        self._prompt_len, params = len(request.prompt), request.params
        usable = 0 if params.prompt_logprobs is not None else max_cached_pages(self._prompt_len)
        self._usable_prefixes = self._prefixes[:usable]

        by_role = {role: [worker for worker in workers if worker.role is role] for role in Role}
        self._by_load = {role: _sort_by_load(by_role[role], role) for role in Role}
        shortlists = {
            role: _shortlist(self._by_load[role], role, self._usable_prefixes) for role in Role
        }
        self._prefills, self._decodes = shortlists[Role.PREFILL], shortlists[Role.DECODE]
        self._workers, self._now = list(chain(*shortlists.values())), now
        self.step_costs = _mean_costs(by_role.values(), "timed_steps", info.costs)
        self.prompt_costs = _mean_costs(by_role.values(), "timed_chunks", info.costs)

        self._num_outputs = params.max_tokens - len(request.outputs)
        if params.stop_token_ids:
            self._num_outputs = min(self._num_outputs, _TYPICAL_REPLY)
        self._context_len = self._prompt_len + len(request.outputs) + self._num_outputs // 2

        prompt_workers = self._prefills or self._workers
        self._shortest_queue = min(len(worker.load.prompts) for worker in prompt_workers)
        # Sum the shares of their time that the requests in flight spend on their prompts.
        demand = sum(map(attrgetter("load.prompt_share"), workers))
        self._prefill_load = demand / len(by_role[Role.PREFILL] or workers)

    def select(self, adaptive: bool, *, may_split: bool = True) -> WorkerPair:
        decodes = self._decodes
        can_split = may_split and self._prefills
        pairs = list(islice(self._split_pairs(), len(decodes))) if can_split else []
        may_run_whole = adaptive or not pairs
        for worker in self._workers:
            # A worker that lends its cores is left idle, since the decode workers can use them.
            if worker.role is Role.BOTH or (may_run_whole and not (worker.lends_cores and decodes)):
                pairs.append(WorkerPair(worker, worker))
        return min(pairs, key=self._price)

    def estimate(self, pair: WorkerPair) -> LoadEstimate:
        prompt_s = self._prompt_s(pair.prefill.load)
        step_s = self.step_costs.step(self._loops, 1, self._context_len)
        share = prompt_s / (prompt_s + self._num_outputs * step_s)
        return LoadEstimate(self._prefixes, prompt_s, share, self._context_len, self._num_outputs)

    def _split_pairs(self) -> Iterator[WorkerPair]:
        """Pair each decode worker with the cheapest prefill worker that it does not avoid."""
        sources = sorted(self._prefills, key=lambda worker: self._prompt_price(worker.load))
        others = (worker for worker in self._by_load[Role.DECODE] if worker not in self._decodes)
        for decode in chain(self._decodes, others):
            for source in chain(sources, self._by_load[Role.PREFILL]):
                if decode.avoided_until.get(source.id, 0) <= self._now:
                    yield WorkerPair(source, decode)
                    break

    def _price(self, pair: WorkerPair) -> float:
        price = self._prompt_price(pair.prefill.load) + self._stream_price(pair.decode)
        if pair.is_split:
            load = pair.decode.load
            moved = self._prompt_len - load.cached_tokens(self._usable_prefixes)
            token_s = _TRANSFER_TO_READ_RATIO * self._loops * self.step_costs.kv_read
            price += self._step_s(load) + moved * token_s
        return price

    def _prompt_price(self, load: WorkerLoad) -> float:
        own_s = self._prompt_s(load)
        wait_s = load.backlog_s(self._now) + own_s
        # While no worker is free, later prompts wait for whatever this one has to compute.
        price = wait_s + own_s * self._shortest_queue
        if streams := len(load.streaming):
            step_s, steps = self._step_s(load), load.tokens_to_come / streams
            chunk_s = (self._gap_target - 1) * step_s if self._gap_target else own_s
            price += min(wait_s / chunk_s, steps) * step_s  # decode steps run between its chunks
            if own_s > chunk_s or not self._gap_target:
                price += streams * min(own_s, steps * chunk_s)
        return price

    def _stream_price(self, worker: WorkerHandle) -> float:
        load, context = worker.load, worker.load.context + self._context_len
        before_s = self._step_s(load)
        after_s = self.step_costs.step(self._loops, load.streams + 1, context)
        price = self._num_outputs * (after_s + (after_s - before_s) * load.streams)
        if worker.role is Role.PREFILL and self._gap_target:  # prompts stretch its steps
            price /= max(1 - self._prefill_load, 1 / self._gap_target)
        return price

    def _prompt_s(self, load: WorkerLoad) -> float:
        cached = load.cached_tokens(self._usable_prefixes)
        return self.prompt_costs.prompt(self._loops, cached, self._prompt_len)

    def _step_s(self, load: WorkerLoad) -> float:
        return self.step_costs.step(self._loops, load.streams, load.context)


def _mean_costs(roles: Iterable[list[WorkerHandle]], stat: str, guess: Costs) -> Costs:
    """Average the costs of a few workers, weighted by the count of timed batches in `stat`.

    One worker's costs alone would bias placement by their noise. A worker's costs for work that it
    has never run, such as decode steps on a prefill worker, are still its initial guess.
    """
    count = attrgetter(f"stats.{stat}")
    sample = [w for workers in roles for w in islice(filter(count, workers), _SHORTLIST_SIZE)]
    weights = [min(count(worker), _SETTLED_BATCHES) for worker in sample]
    columns = zip(*(worker.stats.costs or guess for worker in sample), strict=True)
    return Costs(*(fmean(column, weights) for column in columns)) if sample else guess


def _sort_by_load(workers: list[WorkerHandle], role: Role) -> list[WorkerHandle]:
    """Sort workers by their load of the role's own work, if there are too many to price all."""
    if len(workers) <= _SHORTLIST_SIZE:
        return workers
    return sorted(workers, key=_PROMPT_LOAD if role is Role.PREFILL else _STREAM_LOAD)


def _shortlist(
    by_load: list[WorkerHandle], role: Role, prefixes: Sequence[bytes]
) -> list[WorkerHandle]:
    """Pick the least loaded, the least loaded in the other phase, and the best cache hits."""
    if len(by_load) <= _SHORTLIST_SIZE:
        return by_load
    chosen, pages = by_load[:_SHORTLIST_SIZE], 0
    chosen.append(min(by_load, key=_STREAM_LOAD if role is Role.PREFILL else _PROMPT_LOAD))
    for worker in by_load:
        if pages == len(prefixes):
            break
        if not worker.load.lacks(prefixes[pages]):
            pages = max(pages, worker.load.cached_tokens(prefixes) // PAGE_TOKENS)
            chosen.append(worker)
    return list(dict.fromkeys(chosen))
