"""The tokens and latencies of each recent second, which the status page plots."""

import time
from collections.abc import Sequence
from typing import NamedTuple

_WINDOW_S = 120


class Summary(NamedTuple):
    samples: int = 0
    total: float = 0.0
    maximum: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Summary":
        return cls(len(values), sum(values), max(values, default=0.0))

    def plus(self, other: "Summary") -> "Summary":
        maximum = max(self.maximum, other.maximum)
        return Summary(self.samples + other.samples, self.total + other.total, maximum)

    @property
    def stats(self) -> dict[str, float] | None:
        return {"mean": self.total / self.samples, "max": self.maximum} if self.samples else None


class Second(NamedTuple):
    tokens: int = 0
    first_token: Summary = Summary()
    gap: Summary = Summary()

    def plus(self, other: "Second") -> "Second":
        first_token = self.first_token.plus(other.first_token)
        return Second(self.tokens + other.tokens, first_token, self.gap.plus(other.gap))


Seconds = dict[int, Second]  # by the monotonic clock, which is the same in every process of a host


def window() -> range:
    """Return the complete seconds that are kept, oldest first."""
    now = int(time.monotonic())
    return range(now - _WINDOW_S, now)


def sum_seconds(*parts: Seconds) -> Seconds:
    """Add up the seconds of several routers, and leave out those that are too old to be kept."""
    oldest, summed = window().start, Seconds()
    for part in parts:
        for at, second in part.items():
            if at >= oldest:
                summed[at] = summed[at].plus(second) if at in summed else second
    return summed
