"""Recent history, for the status page and for traces. It keeps no text and no tokens."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any

import msgspec

from router.dispatch.generation import Generation

_WINDOW_S = 120
MAX_RECORDS = 256
PAGE_RECORDS = 16  # the page shows this many finished requests, and as many unfinished ones


@dataclass(slots=True)
class _Summary:
    count: int = 0
    total: float = 0.0
    maximum: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "_Summary":
        return cls(len(values), sum(values), max(values, default=0.0))

    def merge(self, other: "_Summary") -> None:
        self.count += other.count
        self.total += other.total
        self.maximum = max(self.maximum, other.maximum)

    @property
    def stats(self) -> dict[str, float] | None:
        return {"mean": self.total / self.count, "max": self.maximum} if self.count else None


@dataclass(slots=True)
class _Bucket:
    tokens: int = 0
    first_token: _Summary = field(default_factory=_Summary)
    gap: _Summary = field(default_factory=_Summary)


@dataclass(frozen=True)
class RequestRecord:
    id: str
    tenant: str
    arrived: float  # by the monotonic clock
    intervals: dict[str, float]
    prefill: str | None
    decode: str | None
    prompt_tokens: int
    cached_tokens: int
    outputs: int
    resumes: int
    finish_reason: str | None

    @classmethod
    def of(cls, generation: Generation) -> "RequestRecord":
        """Record a generation. Until its first token, all its time counts as queueing."""
        timeline, pair = generation.timeline, generation.pair
        queued = {"queue": time.monotonic() - timeline.arrived}
        return cls(
            id=generation.request.id,
            tenant=generation.tenant,
            arrived=timeline.arrived,
            intervals=timeline.intervals if timeline.first_token else queued,
            prefill=pair.prefill.id if pair else None,
            decode=pair.decode.id if pair else None,
            prompt_tokens=len(generation.request.prompt),
            cached_tokens=generation.prefill_stats.cached_tokens,
            outputs=generation.num_outputs,
            resumes=generation.resumes,
            finish_reason=generation.finish_reason,
        )


_Listed = dict[str | None, list[RequestRecord]]
_Dump = tuple[dict[int, _Bucket], _Listed, _Listed]


class History:
    def __init__(self) -> None:
        self._buckets: dict[int, _Bucket] = {}
        self._finished: deque[RequestRecord] = deque(maxlen=MAX_RECORDS)
        # A busy tenant must not push another's requests off that one's page.
        self._finished_by_tenant = defaultdict[str, deque[RequestRecord]](
            lambda: deque(maxlen=PAGE_RECORDS)
        )

    def on_first_token(self, generation: Generation) -> None:
        timeline = generation.timeline
        self._current_bucket().first_token.merge(
            _Summary.of([timeline.first_token - timeline.arrived])
        )

    def on_tokens(self, depths: Sequence[int], gaps_s: Sequence[float]) -> None:
        bucket = self._current_bucket()
        bucket.tokens += len(depths)
        bucket.gap.merge(_Summary.of(gaps_s))

    def on_finish(self, generation: Generation) -> None:
        self._finished.append(record := RequestRecord.of(generation))
        self._finished_by_tenant[record.tenant].append(record)

    def on_request_end(self, generations: Sequence[Generation]) -> None:
        """Do nothing, since each choice has its own record."""

    def dump(self, unfinished: Collection[Generation], limit: int) -> bytes:
        """Encode the seconds, the last `limit` finished requests and the first unfinished ones.

        Those requests are listed under None, and each tenant's own are listed under its name.
        """
        finished: _Listed = {name: list(own) for name, own in self._finished_by_tenant.items()}
        running: _Listed = {}
        for generation in unfinished:
            if len(own := running.setdefault(generation.tenant, [])) < PAGE_RECORDS:
                own.append(RequestRecord.of(generation))
        finished[None] = list(islice(reversed(self._finished), limit))
        running[None] = list(map(RequestRecord.of, islice(unfinished, limit)))
        return msgspec.msgpack.encode((self._buckets, finished, running))

    def _current_bucket(self) -> _Bucket:
        if (now := int(time.monotonic())) not in self._buckets:
            kept = {at: bucket for at, bucket in self._buckets.items() if at >= now - _WINDOW_S}
            self._buckets = kept | {now: _Bucket()}
        return self._buckets[now]


def merge(
    dumps: Iterable[bytes], limit: int = MAX_RECORDS, tenant: str | None = None
) -> tuple[list[dict[str, Any]], list[RequestRecord]]:
    """Return all routers' statistics of each complete second, and their requests, oldest first.

    With a `tenant`, only its requests are returned.
    """
    now = int(time.monotonic())  # which is the same clock in every process of a host
    seconds = {at: _Bucket() for at in range(now - _WINDOW_S, now)}
    finished, running = list[RequestRecord](), list[RequestRecord]()
    for dump in dumps:
        buckets, ended, unended = msgspec.msgpack.decode(dump, type=_Dump)
        finished += ended.get(tenant, ())
        running += unended.get(tenant, ())
        for at in buckets.keys() & seconds.keys():
            seconds[at].tokens += buckets[at].tokens
            seconds[at].first_token.merge(buckets[at].first_token)
            seconds[at].gap.merge(buckets[at].gap)
    series = [
        {"tokens": s.tokens, "first_token_s": s.first_token.stats, "gap_s": s.gap.stats}
        for s in seconds.values()
    ]
    records = nlargest(
        limit, finished, key=lambda each: each.arrived + sum(each.intervals.values())
    )
    records += nsmallest(limit, running, key=lambda each: each.arrived)
    return series, sorted(records, key=lambda each: each.arrived)
