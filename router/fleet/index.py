"""Workers in order of their load, and by cached prefix, so that a placement looks at only a few."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from router.fleet.handle import WorkerHandle
from router.supervision import Role
from stage.api import PAGE_TOKENS, Costs

IsEligible = Callable[[WorkerHandle], bool]

_SHORTLIST_SIZE = 4  # this many least loaded workers of each role are always priced
_MAX_HOLDERS = 16  # of a prefix, that are compared
_SETTLED_BATCHES = 50  # after this many batches, a worker's costs owe nothing to its initial guess
_REPORTS_PER_MEAN = 1 / 8  # for each worker


class _Place(NamedTuple):
    """A worker's entry in a ranking. `order` is unique, so workers are never compared."""

    load: float
    order: int
    worker: WorkerHandle


class _Places(NamedTuple):
    by_prompts: _Place
    by_streams: _Place
    prompt_share: float


class WorkerIndex:
    def __init__(self, workers: Iterable[WorkerHandle] = ()) -> None:
        self.prompt_share = 0.0  # summed over all workers
        self._entries: dict[WorkerHandle, _Places] = {}
        self._by_prompts: dict[Role, list[_Place]] = {role: [] for role in Role}
        self._by_streams: dict[Role, list[_Place]] = {role: [] for role in Role}
        self._stale: set[WorkerHandle] = set()
        self._orders = count()
        # Only a fleet that is too large to price as a whole needs this, so it is built on demand.
        self._holders: dict[bytes, set[WorkerHandle]] | None = None
        self._costs: tuple[Costs, Costs] | None = None
        self._new_reports = 0
        for worker in workers:
            self.add(worker)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[WorkerHandle]:
        return iter(self._entries)

    def __contains__(self, worker: WorkerHandle) -> bool:
        return worker in self._entries

    def count(self, role: Role) -> int:
        return len(self._by_streams[role])

    def add(self, worker: WorkerHandle) -> None:
        self._rank(worker, next(self._orders))
        self.update(worker, worker.load.prefixes)
        self._costs = None

    def remove(self, worker: WorkerHandle) -> None:
        self._unrank(worker)
        del self._entries[worker]
        self._stale.discard(worker)
        self._index_prefixes(worker, worker.load.prefixes, lacks=lambda _: True)
        self._costs = None

    def update(self, worker: WorkerHandle, prefixes: Iterable[bytes] = ()) -> None:
        """Note that a worker's load has changed, and perhaps whether it has these prefixes."""
        self._stale.add(worker)
        self._index_prefixes(worker, prefixes, worker.load.lacks)

    def put_last(self, worker: WorkerHandle) -> None:
        """Have a worker lose the next ties, so that new prefixes go to equal workers in turn."""
        self._unrank(worker)
        self._rank(worker, next(self._orders))

    def count_reports(self, reports: int) -> None:
        self._new_reports += reports
        if self._new_reports >= len(self) * _REPORTS_PER_MEAN:
            self._costs, self._new_reports = None, 0

    def costs(self, guess: Costs) -> tuple[Costs, Costs]:
        """Return the mean costs of steps, and those of prompts."""
        if not self._costs:
            steps, chunks = (self._mean_costs(f"timed_{n}", guess) for n in ("steps", "chunks"))
            self._costs = steps, chunks
        return self._costs

    def by_load(self, role: Role) -> Iterator[WorkerHandle]:
        """Yield a role's workers, from the one with the least of the role's own work."""
        while self._stale:
            worker = self._stale.pop()
            self._rank(worker, self._unrank(worker))
        ranking = self._by_prompts if role is Role.PREFILL else self._by_streams
        return (place.worker for place in ranking[role])

    def shortlist(
        self, role: Role, prefixes: Sequence[bytes], is_eligible: IsEligible, adapter: int = 0
    ) -> list[WorkerHandle]:
        """Pick the least loaded, the least loaded in the other phase, and the best cache hits.

        With an adapter, pick also the least loaded that has it in a slot.
        """
        chosen = list(islice(filter(is_eligible, self.by_load(role)), _SHORTLIST_SIZE))
        if self.count(role) <= _SHORTLIST_SIZE:
            return sorted(chosen, key=lambda worker: self._entries[worker].by_streams.order)
        other = self._by_streams if role is Role.PREFILL else self._by_prompts
        chosen += islice(filter(is_eligible, (place.worker for place in other[role])), 1)
        holders = (each for each in self.by_load(role) if adapter in each.stats.adapters)
        chosen += islice(filter(is_eligible, holders), 1 if adapter else 0)
        pages = 0
        while pages < len(prefixes) and (
            holder := self._holder(role, prefixes[pages], is_eligible)
        ):
            chosen.append(holder)
            pages = max(pages + 1, holder.load.cached_tokens(prefixes) // PAGE_TOKENS)
        return list(dict.fromkeys(chosen))

    def _holder(self, role: Role, prefix: bytes, is_eligible: IsEligible) -> WorkerHandle | None:
        """Return a lightly loaded worker that has the prefix: the lightest, unless many have it."""
        if self._holders is None:
            self._holders = {}
            for worker in self:
                self._index_prefixes(worker, worker.load.prefixes, worker.load.lacks)
        if not (holders := self._holders.get(prefix)):
            return None
        usable = (worker for worker in holders if worker.role is role and is_eligible(worker))
        for worker in islice(self.by_load(role), _MAX_HOLDERS):
            if worker in holders and is_eligible(worker):
                return worker
        place = attrgetter("by_prompts" if role is Role.PREFILL else "by_streams")
        some = islice(usable, _MAX_HOLDERS)
        return min(some, key=lambda worker: place(self._entries[worker]), default=None)

    def _index_prefixes(
        self, worker: WorkerHandle, prefixes: Iterable[bytes], lacks: Callable[[bytes], bool]
    ) -> None:
        if (index := self._holders) is None:
            return
        for prefix in prefixes:
            if not lacks(prefix):
                index.setdefault(prefix, set()).add(worker)
            elif holders := index.get(prefix):
                holders.discard(worker)
                if not holders:
                    del index[prefix]

    def _rank(self, worker: WorkerHandle, order: int) -> None:
        load, others = worker.load, worker.load.others
        self._entries[worker] = entry = _Places(
            _Place(load.prompt_s + others.backlog_s, order, worker),
            _Place(load.context + others.context, order, worker),
            load.prompt_share + others.prompt_share,
        )
        insort(self._by_prompts[worker.role], entry.by_prompts)
        insort(self._by_streams[worker.role], entry.by_streams)
        self.prompt_share += entry.prompt_share

    def _unrank(self, worker: WorkerHandle) -> int:
        entry = self._entries[worker]
        for ranking, place in zip((self._by_prompts, self._by_streams), entry[:2], strict=True):
            del ranking[worker.role][bisect_left(ranking[worker.role], place)]
        self.prompt_share -= entry.prompt_share
        return entry.by_streams.order

    def _mean_costs(self, stat: str, guess: Costs) -> Costs:
        """Average the costs of a few workers, weighted by the count of timed batches in `stat`.

        One worker's costs alone would bias placement by their noise. A worker's costs for work that
        it has never run, such as decode steps on a prefill worker, are still its initial guess.
        """
        timed = attrgetter(f"stats.{stat}")
        known = list(filter(timed, self))
        by_role = ((worker for worker in known if worker.role is role) for role in Role)
        sample = list(chain.from_iterable(islice(each, _SHORTLIST_SIZE) for each in by_role))
        weights = [min(timed(worker), _SETTLED_BATCHES) for worker in sample]
        columns = zip(*(worker.stats.costs or guess for worker in sample), strict=True)
        return Costs(*(fmean(column, weights) for column in columns)) if sample else guess
