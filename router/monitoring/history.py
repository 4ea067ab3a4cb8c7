"""The last few minutes, for the status page and for traces. It keeps no text and no tokens."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from router.dispatch.generation import Generation
from stage.api import Token

_SECONDS = 120
_REQUESTS = 256


@dataclass(slots=True)
class _Mean:
    count: int = 0
    total: float = 0.0
    most: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.most = max(self.most, value)

    @property
    def figures(self) -> dict[str, float] | None:
        return {"mean": self.total / self.count, "max": self.most} if self.count else None


class _Second:
    def __init__(self) -> None:
        self.tokens = 0
        self.first_token, self.gap = _Mean(), _Mean()


@dataclass(frozen=True)
class RequestRecord:
    id: str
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
        """Until its first token, the router cannot tell a prompt that runs from one that waits."""
        timeline, pair = generation.timeline, generation.pair
        waited = {"queue": time.monotonic() - timeline.arrived}
        return cls(
            id=generation.request.id,
            arrived=timeline.arrived,
            intervals=timeline.intervals if timeline.first_token else waited,
            prefill=pair.prefill.id if pair else None,
            decode=pair.decode.id if pair else None,
            prompt_tokens=len(generation.request.prompt),
            cached_tokens=generation.prefill_stats.cached_tokens,
            outputs=generation.num_outputs,
            resumes=generation.resumes,
            finish_reason=generation.finish_reason,
        )


class History:
    def __init__(self) -> None:
        self._seconds: dict[int, _Second] = {}
        self._ended: deque[RequestRecord] = deque(maxlen=_REQUESTS)

    def on_first_token(self, generation: Generation) -> None:
        timeline = generation.timeline
        self._now().first_token.add(timeline.first_token - timeline.arrived)

    def on_token(self, token: Token, gap_s: float | None) -> None:
        second = self._now()
        second.tokens += 1
        if gap_s is not None:
            second.gap.add(gap_s)

    def on_finish(self, generation: Generation) -> None:
        self._ended.append(RequestRecord.of(generation))

    def records(
        self, still_open: Iterable[Generation], most: int = _REQUESTS
    ) -> list[RequestRecord]:
        """Up to `most` that have ended and as many of the oldest open ones, in order of arrival."""
        found = [
            *islice(reversed(self._ended), most),
            *map(RequestRecord.of, islice(still_open, most)),
        ]
        return sorted(found, key=lambda record: record.arrived)

    def series(self) -> list[dict[str, Any]]:
        """Each whole second, the latest last."""
        now, quiet = int(time.monotonic()), _Second()
        seconds = (self._seconds.get(at, quiet) for at in range(now - _SECONDS, now))
        return [
            {"tokens": s.tokens, "first_token_s": s.first_token.figures, "gap_s": s.gap.figures}
            for s in seconds
        ]

    def _now(self) -> _Second:
        if (now := int(time.monotonic())) not in self._seconds:
            kept = {at: each for at, each in self._seconds.items() if at >= now - _SECONDS}
            self._seconds = kept | {now: _Second()}
        return self._seconds[now]
