"""Recent history, for the status page and for traces. It keeps no text and no tokens."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any

import msgspec

from router.dispatch.generation import Generation, Interruption
from router.seconds import Second, Seconds, Summary, sum_seconds, window

MAX_RECORDS = 256
PAGE_RECORDS = 16  # the page shows this many finished requests, and as many unfinished ones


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
    loaded_tokens: dict[str, int]
    outputs: int
    resumes: int
    interruptions: Sequence[Interruption]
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
            loaded_tokens=generation.prefill_stats.loaded_tokens._asdict(),
            outputs=generation.num_outputs,
            resumes=generation.resumes,
            interruptions=generation.interruptions,
            finish_reason=generation.finish_reason,
        )


_Listed = dict[str | None, list[RequestRecord]]
_Dump = tuple[_Listed, _Listed]


class History:
    def __init__(self) -> None:
        self.seconds: Seconds = {}
        self._finished: deque[RequestRecord] = deque(maxlen=MAX_RECORDS)
        # A busy tenant must not push another's requests off that one's page.
        self._finished_by_tenant = defaultdict[str, deque[RequestRecord]](
            lambda: deque(maxlen=PAGE_RECORDS)
        )

    def on_first_token(self, generation: Generation) -> None:
        timeline = generation.timeline
        self._add(Second(first_token=Summary.of([timeline.first_token - timeline.arrived])))

    def on_tokens(self, depths: Sequence[int], gaps_s: Sequence[float]) -> None:
        self._add(Second(len(depths), gap=Summary.of(gaps_s)))

    def on_finish(self, generation: Generation) -> None:
        self._finished.append(record := RequestRecord.of(generation))
        self._finished_by_tenant[record.tenant].append(record)

    def on_request_end(self, generations: Sequence[Generation]) -> None:
        """Do nothing, since each choice has its own record."""

    def dump(self, unfinished: Collection[Generation], limit: int) -> bytes:
        """Encode the last `limit` finished requests and the first unfinished ones.

        Those requests are listed under None, and each tenant's own are listed under its name.
        """
        finished: _Listed = {name: list(own) for name, own in self._finished_by_tenant.items()}
        running: _Listed = {}
        for generation in unfinished:
            if len(own := running.setdefault(generation.tenant, [])) < PAGE_RECORDS:
                own.append(RequestRecord.of(generation))
        finished[None] = list(islice(reversed(self._finished), limit))
        running[None] = list(map(RequestRecord.of, islice(unfinished, limit)))
        return msgspec.msgpack.encode((finished, running))

    def _add(self, more: Second) -> None:
        if (now := int(time.monotonic())) in self.seconds:
            self.seconds[now] = self.seconds[now].plus(more)
        else:
            self.seconds = sum_seconds(self.seconds, {now: more})


def series(seconds: Seconds) -> list[dict[str, Any]]:
    """Return the statistics of each complete second, oldest first."""
    return [
        {"tokens": each.tokens, "first_token_s": each.first_token.stats, "gap_s": each.gap.stats}
        for each in (seconds.get(at, Second()) for at in window())
    ]


def merge(
    dumps: Iterable[bytes], limit: int = MAX_RECORDS, tenant: str | None = None
) -> list[RequestRecord]:
    """Return all routers' requests, oldest first. With a `tenant`, only its own are returned."""
    finished, running = list[RequestRecord](), list[RequestRecord]()
    for dump in dumps:
        ended, unended = msgspec.msgpack.decode(dump, type=_Dump)
        finished += ended.get(tenant, ())
        running += unended.get(tenant, ())
    records = nlargest(
        limit, finished, key=lambda each: each.arrived + sum(each.intervals.values())
    )
    records += nsmallest(limit, running, key=lambda each: each.arrived)
    return sorted(records, key=lambda each: each.arrived)
