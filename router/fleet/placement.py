"""Choosing the workers for a request.

The price of a pair of workers is in seconds: how long the request waits, plus how long it makes
others wait. The cheapest pair wins. The placement modes differ only in the pairs that they allow.
"""

import math
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from router.fleet.handle import WorkerHandle
from router.fleet.index import IsEligible, WorkerIndex
from router.fleet.load import LoadEstimate
from router.fleet.prefixes import hit_pages, lacks_in, snapshot_pages
from router.supervision import LoadTotals, Role, WorkerState
from stage.api import PAGE_TOKENS, Request, max_cached_pages

_TYPICAL_REPLY = 256  # the tokens expected of a request that may stop by itself
_TRANSFER_TO_READ_RATIO = 4  # transferring KV takes about as long as reading it this many times
_EVICTED_AND_NEEDED = 0.1  # the share of evicted tokens that are expected to be asked for again


class Holding(NamedTuple):
    """A worker, and the leading pages of a request that its pool has."""

    worker: WorkerHandle
    pages: int
    usable: int  # of those: all, or with a recurrent state those up to its last snapshot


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
        self,
        request: Request,
        prefixes: Sequence[bytes],
        index: WorkerIndex,
        now: float,
        is_eligible: IsEligible = bool,
        shuffles: bool = False,
        moves_from: WorkerHandle | None = None,
    ) -> None:
        """With `shuffles`, ties fall at random, so that several routers do not all choose alike.

        `moves_from` is the worker that has made a stream's outputs so far.
        """
        self._index, self._now, self._is_eligible = index, now, is_eligible
        self._loads: dict[WorkerHandle, LoadTotals] = {}
        info = next(iter(index)).info
        assert info is not None
        self._loops, self._gap_target = info.limits.loops, info.gap_target
        self._needs_snapshot = bool(info.state_pages)

        self._media, self._adapter = request.media, request.namespace.adapter
        self._prefixes = prefixes if info.caches_prefixes else ()
        self._prompt_len, params = len(request.prompt), request.params
        usable = 0 if params.prompt_logprobs is not None else max_cached_pages(self._prompt_len)
        self._usable_prefixes = self._prefixes[:usable]

        shortlists = {
            role: index.shortlist(role, self._usable_prefixes, is_eligible, self._adapter)
            for role in Role
        }
        for shortlist in shortlists.values() if shuffles else ():
            random.shuffle(shortlist)
        self._prefills, self._decodes = shortlists[Role.PREFILL], shortlists[Role.DECODE]
        self._workers = list(chain(*shortlists.values()))
        self.step_costs, self.prompt_costs = index.costs(info.costs)
        self._moved = self._moved_pages(request, moves_from) if info.caches_prefixes else None
        pools = map(self._holding, self._workers)
        self._holder = self._moved or max(pools, key=lambda each: (each.usable, each.pages))

        self._num_outputs = params.max_tokens - len(request.outputs)
        if params.stop_token_ids:
            self._num_outputs = min(self._num_outputs, _TYPICAL_REPLY)
        self._context_len = self._prompt_len + len(request.outputs) + self._num_outputs // 2

        prompt_workers = self._prefills or self._workers
        self._shortest_queue = min(self._load(worker).prompts for worker in prompt_workers)
        # The requests in flight spend this share of a prefill worker's time on their prompts.
        self._prefill_load = index.prompt_share / (index.count(Role.PREFILL) or len(index))

    def select(self, adaptive: bool, *, may_split: bool = True) -> WorkerPair:
        decodes = self._decodes
        if not self._num_outputs:  # it only scores its prompt, so there is no KV to move
            workers = (self._prefills if not adaptive else []) or self._workers
            return WorkerPair(worker := min(workers, key=self._prompt_price), worker)
        if self._moved:  # it has nothing to compute, so it goes straight to where it decodes
            workers = [each for each in self._workers if each.role is not Role.PREFILL]
            return min(
                (WorkerPair(each, each) for each in workers or self._workers), key=self._price
            )
        can_split = may_split and self._prefills
        pairs = list(islice(self._split_pairs(), len(decodes))) if can_split else []
        may_run_whole = adaptive or not pairs
        for worker in self._workers:
            # A worker that lends its cores is left idle, since the decode workers can use them.
            if worker.role is Role.BOTH or (may_run_whole and not (worker.lends_cores and decodes)):
                pairs.append(WorkerPair(worker, worker))
        return min(pairs, key=self._price)

    def estimate(self, pair: WorkerPair) -> LoadEstimate:
        prompt_s = self._prompt_s(pair.prefill)
        step_s = self.step_costs.step(self._loops, 1, self._context_len)
        share = prompt_s / (prompt_s + self._num_outputs * step_s)
        return LoadEstimate(self._prefixes, prompt_s, share, self._context_len, self._num_outputs)

    def holder_for(self, worker: WorkerHandle) -> Holding | None:
        """Return the peer whose pool has the most of the request, if a worker can load from it."""
        peer = self._holder.worker
        avoided_until = max(
            worker.avoided_until.get(peer.id, 0), peer.avoided_until.get(worker.id, 0)
        )
        is_of_use = peer is not worker and self._holder.pages and avoided_until <= self._now
        return self._holder if is_of_use else None

    def keeper(self, pair: WorkerPair) -> WorkerHandle:
        """Choose which of a pair keeps the prompt cached. The other gives its copy up first.

        That is the one that has clearly more of it. Otherwise a page's hash decides, in proportion
        to the pools. The page stays the same until the prompt has doubled, and so does the choice.
        """
        prefill, decode, prefixes = pair.prefill, pair.decode, self._prefixes
        lead = prefill.load.cached_tokens(prefixes) - decode.load.cached_tokens(prefixes)
        if prefixes and abs(lead) <= self._prompt_len // 2:
            deciding = prefixes[2 ** (len(prefixes).bit_length() - 1) - 1]
            lead = prefill.pages - int.from_bytes(deciding) % (prefill.pages + decode.pages)
        return prefill if lead > 0 else decode

    def _holding(self, worker: WorkerHandle) -> Holding:
        pages = hit_pages(self._usable_prefixes, lacks_in(worker.load.cached))
        return Holding(worker, pages, self._usable(pages, worker.load.cached))

    def _usable(self, pages: int, *caches: Container[bytes]) -> int:
        """Return how many of these leading pages make a hit, given the snapshots in some caches."""
        if not self._needs_snapshot:
            return pages
        return max(snapshot_pages(self._usable_prefixes, pages, each) for each in caches)

    def _moved_pages(self, request: Request, last: WorkerHandle | None) -> Holding | None:
        """Return a stream's last worker, if that can still give it the KV of its prompt."""
        if not last or last.state not in (WorkerState.READY, WorkerState.DRAINING):
            return None
        is_all_named = len(self._prefixes) == self._prompt_len // PAGE_TOKENS
        if not (is_all_named and last.load.cached.issuperset(self._prefixes[-1:])):
            return None
        pages = max_cached_pages(self._prompt_len + len(request.outputs))
        return Holding(last, pages, pages)

    def _split_pairs(self) -> Iterator[WorkerPair]:
        """Pair each decode worker with the cheapest prefill worker that it does not avoid."""
        sources = sorted(self._prefills, key=self._prompt_price)
        others = (worker for worker in self._by_load(Role.DECODE) if worker not in self._decodes)
        for decode in chain(self._decodes, others):
            for source in chain(sources, self._by_load(Role.PREFILL)):
                if decode.avoided_until.get(source.id, 0) <= self._now:
                    yield WorkerPair(source, decode)
                    break

    def _by_load(self, role: Role) -> Iterator[WorkerHandle]:
        return filter(self._is_eligible, self._index.by_load(role))

    def _load(self, worker: WorkerHandle) -> LoadTotals:
        if worker not in self._loads:
            self._loads[worker] = worker.load.own(self._now).plus(worker.load.others)
        return self._loads[worker]

    def _price(self, pair: WorkerPair) -> float:
        price = self._prompt_price(pair.prefill) + self._stream_price(pair.decode)
        if pair.is_split:
            moved = self._prompt_len - pair.decode.load.cached_tokens(self._usable_prefixes)
            price += self._transfer_s(moved, pair.decode) + self._eviction_price(pair.decode)
            price += self._wait_for_adapter_s(pair.decode)
        return price

    def _prompt_price(self, worker: WorkerHandle) -> float:
        own_s, load = self._prompt_s(worker), self._load(worker)
        wait_s = load.backlog_s + own_s
        # While no worker is free, later prompts wait for whatever this one has to compute.
        price = wait_s + own_s * self._shortest_queue + self._eviction_price(worker)
        price += self._wait_for_adapter_s(worker)
        if streams := load.streaming:
            step_s, steps = self._step_s(load), load.tokens_to_come / streams
            chunk_s = (self._gap_target - 1) * step_s if self._gap_target else own_s
            price += min(wait_s / chunk_s, steps) * step_s  # decode steps run between its chunks
            if own_s > chunk_s or not self._gap_target:
                price += streams * min(own_s, steps * chunk_s)
        return price

    def _stream_price(self, worker: WorkerHandle) -> float:
        load = self._load(worker)
        before_s, context = self._step_s(load), load.context + self._context_len
        after_s = self.step_costs.step(self._loops, load.streams + 1, context)
        price = self._num_outputs * (after_s + (after_s - before_s) * load.streams)
        if worker.role is Role.PREFILL and self._gap_target:  # prompts stretch its steps
            price /= max(1 - self._prefill_load, 1 / self._gap_target)
        return price + self._wait_for_pages_s(worker)

    def _wait_for_pages_s(self, worker: WorkerHandle) -> float:
        """Estimate how long streams must go on ending before this request has its pages."""
        load, info, used = self._load(worker), worker.info, worker.stats.pages_used
        if not (info and used and load.streaming):
            return 0.0
        own = info.import_pages(self._prompt_len - worker.load.cached_tokens(self._usable_prefixes))
        ahead = (load.streams - load.streaming) * info.import_pages(load.context // load.streams)
        lacking = own + ahead - (info.pages - used)
        to_end = max(0, math.ceil(lacking / used * load.streaming))
        steps_between_ends = load.tokens_to_come / load.streaming**2
        return to_end * steps_between_ends * self._step_s(load)

    def _wait_for_adapter_s(self, worker: WorkerHandle) -> float:
        """Estimate the time to fill a slot, and if all are in use to wait for a stream's end."""
        slots = worker.stats.adapters
        if not (self._adapter and worker.info) or self._adapter in slots:
            return 0.0
        load = self._load(worker)
        is_full = sum(map(bool, slots.values())) >= worker.info.settings["max_loras"]
        steps = 1 + (load.tokens_to_come / max(1, load.streaming) if is_full else 0)
        return steps * self._step_s(load)

    def _eviction_price(self, worker: WorkerHandle) -> float:
        """Estimate what others will compute again, since the request pushes their pages out."""
        assert worker.info is not None
        room = worker.pages // len(worker.info.max_import_pages) - len(worker.load.cached)
        added = len(self._prefixes) * PAGE_TOKENS - worker.load.cached_tokens(self._prefixes)
        evicted = max(0, added - max(0, room) * PAGE_TOKENS)
        return _EVICTED_AND_NEEDED * self.prompt_costs.prompt(self._loops, 0, evicted)

    def _prompt_s(self, worker: WorkerHandle) -> float:
        """Estimate the time to compute what a worker lacks, or to load some of that first."""
        offloaded = PAGE_TOKENS * hit_pages(self._usable_prefixes, lacks_in(worker.offloaded))
        cached = max(worker.load.cached_tokens(self._usable_prefixes), offloaded)
        caches = worker.load.cached, worker.offloaded
        start = PAGE_TOKENS * self._usable(cached // PAGE_TOKENS, *caches)
        seconds = self._compute_s(start)
        if holder := self.holder_for(worker):
            pages = min(holder.pages, len(self._usable_prefixes))
            if (held := PAGE_TOKENS * max(holder.usable, self._usable(pages, *caches))) > start:
                rest_s = self._compute_s(min(held, self._prompt_len))
                return min(seconds, self._transfer_s(max(0, held - cached), holder.worker) + rest_s)
        return seconds

    def _compute_s(self, start: int) -> float:
        return self.prompt_costs.prompt(self._loops, start, self._prompt_len, self._media)

    def _transfer_s(self, tokens: int, peer: WorkerHandle) -> float:
        """Estimate the time to move KV from or to a peer, which first has to end its step."""
        token_s = _TRANSFER_TO_READ_RATIO * self._loops * self.step_costs.kv_read
        return self._step_s(self._load(peer)) + tokens * token_s

    def _step_s(self, load: LoadTotals) -> float:
        return self.step_costs.step(self._loops, load.streams, load.context)
