"""Shares one device's time between tenants, in proportion to their weights.

Each tenant has a clock, which advances by the seconds of its batches over its weight. Within a
priority, the tenant with the lowest clock goes first. No clock stays far behind that of the tenant
which is next in line, so one that was idle has saved up nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stage.api import Costs, Request
from stage.scheduler.batch import Batch, Operation
from stage.scheduler.sequence import Sequence

# These count in the device seconds of the tenant that leads.
_AHEAD_S = 0.1  # by which it must lead another, to be above its share
_MAX_LAG_S = 0.5  # by which it stays ahead of one that wants no more than it gets
_MAX_DEBT_S = 30  # and of one that is waiting, since that may be for a higher priority
MAX_TURN_S = 0.15  # of a batch of chunks, so that even a last one of twice that is within the lag

_RECENT_S = 30  # for so long after a tenant's last request, its next one is expected


@dataclass(slots=True)
class _Account:
    clock: float
    weight: float = 1.0
    priority: int = 0  # of its latest request
    requests: int = 0
    left_at: float = 0.0

    def earlier(self, seconds: float) -> float:
        """Return where its clock stood, so many of its device seconds ago."""
        return self.clock - seconds / self.weight


class Shares:
    def __init__(self, now: Callable[[], float]) -> None:
        self.seconds: dict[str, float] = {}  # that each tenant has used
        self._accounts: dict[str, _Account] = {}  # of those that are here, or were lately
        self._now = now
        self._floor = self._ordered_at = 0.0
        self._lowest: dict[int, float] = {}  # by priority: of the clocks of that and higher ones

    @property
    def is_contended(self) -> bool:
        return len(self._accounts) > 1

    def join(self, request: Request) -> None:
        account = self._accounts.setdefault(request.tenant, _Account(self._floor))
        account.weight, account.priority = request.weight, request.priority
        account.requests += 1
        self._lowest.clear()

    def leave(self, request: Request) -> None:
        account = self._accounts[request.tenant]
        account.requests -= 1
        account.left_at = self._now()

    def key(self, sequence: Sequence) -> tuple[object, ...]:
        """Return a sequence's place among all tenants' sequences, as their clocks stand now."""
        return *self._tenant_key(sequence), sequence.sort_key

    def in_order(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Order by tenant. The sequences of each stay as they are, within their priorities."""
        if not self.is_contended:
            return list(sequences)
        return sorted(sequences, key=self._tenant_key)

    def clock(self, request: Request) -> float:
        return self._accounts[request.tenant].clock

    def is_above_share(self, request: Request) -> bool:
        """Return whether its tenant is ahead of any recent one that has no lower priority."""
        if (priority := request.priority) not in self._lowest:
            clocks = (each.clock for each in self._accounts.values() if each.priority <= priority)
            self._lowest[priority] = min(clocks, default=self.clock(request))
        return self._is_ahead(request, self._lowest[priority])

    def victims_for(self, request: Request, running: Iterable[Sequence]) -> list[Sequence]:
        """Return the running sequences of a request's priority that may have to make room for it.

        Their tenant is ahead, and for its weight runs more than twice as many as the request's.
        One that was preempted must make a token before it is again, so no two take turns in vain.
        """
        if not self.is_contended:
            return []
        peers = [each for each in running if each.request.priority == request.priority]
        counts = Counter(each.request.tenant for each in peers)
        held, clock = counts[request.tenant] / request.weight, self.clock(request)
        return [
            each
            for each in peers
            if self._is_ahead(other := each.request, clock)
            and counts[other.tenant] / other.weight > 2 * held
            and (each.has_advanced or not (each.was_preempted or other.is_resumed))
        ]

    def charge(
        self, batch: Batch, seconds: float, costs: Costs, next_up: Iterable[Sequence]
    ) -> bool:
        """Divide a batch's time by what its rows cost. Return whether to order the queue anew.

        `next_up` are the sequences that would have been in it, if there had been room.
        """
        parts, first = dict[str, float](), batch.passes[0]
        attends = first.operation is not Operation.CODA
        for span in first.spans if self.is_contended else first.spans[:1]:
            rows, tenant = span.stop - span.start, span.sequence.request.tenant
            attention = span.stop * (costs.kv_read + rows * costs.attention) if attends else 0
            parts[tenant] = parts.get(tenant, 0) + rows * costs.row + attention
        whole = sum(parts.values())
        for tenant, part in parts.items():
            self.seconds[tenant] = self.seconds.get(tenant, 0) + (own := seconds * part / whole)
            if account := self._accounts.get(tenant):
                account.clock += own / account.weight
        self._catch_up(next_up)
        is_due = self.is_contended and self._now() >= self._ordered_at + _AHEAD_S
        self._ordered_at = self._now() if is_due else self._ordered_at
        return is_due

    def _tenant_key(self, sequence: Sequence) -> tuple[int, float, str]:
        request = sequence.request
        return request.priority, self.clock(request), request.tenant

    def _is_ahead(self, request: Request, clock: float) -> bool:
        return self._accounts[request.tenant].earlier(_AHEAD_S) > clock

    def _catch_up(self, next_up: Iterable[Sequence]) -> None:
        """Lift the clocks that lag too far, and forget the tenants that have been away for long."""
        accounts, recent = self._accounts, self._now() - _RECENT_S
        waiting = [each for each in next_up if each.state] if self.is_contended else []
        lags = [accounts[each.request.tenant].earlier(_MAX_LAG_S) for each in waiting]
        highest = max((each.earlier(_MAX_LAG_S) for each in accounts.values()), default=0.0)
        debts = (each.earlier(_MAX_DEBT_S) for each in accounts.values())
        self._floor = max(self._floor, min(lags, default=highest), *debts)
        for tenant, account in list(accounts.items()):
            account.clock = max(account.clock, self._floor)
            if not account.requests and account.left_at < recent:
                del accounts[tenant]
        self._lowest.clear()
