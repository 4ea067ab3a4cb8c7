"""What the router has asked of a worker and still waits for. Unlike a report, it never lags."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stage.api import PAGE_TOKENS


@dataclass(eq=False)
class Booking:
    """One attempt, as placement predicted it."""

    prefixes: Sequence[bytes]
    prompt_s: float
    prompt_share: float  # of the time that the request would take alone
    context: int  # tokens, halfway through its outputs
    outputs: int  # still expected


@dataclass
class Ledger:
    cached: set[bytes] = field(default_factory=set)  # by the worker's word
    streams: int = 0  # booked here, whether or not they have begun
    context: int = 0  # of all those
    prompt_share: float = 0.0  # likewise
    tokens_to_come: int = 0  # in the streams that have begun
    begun: set[Booking] = field(default_factory=set)
    prompts: dict[Booking, None] = field(default_factory=dict)  # to be computed here, oldest first
    prompt_s: float = 0.0  # of all those
    _oldest_since: float = 0.0
    _promised: Counter[bytes] = field(default_factory=Counter)  # what `prompts` will have cached

    def learn(self, news: Mapping[bytes, bool]) -> None:
        self.cached.difference_update(news)
        self.cached.update(prefix for prefix, is_cached in news.items() if is_cached)

    def lacks(self, prefix: bytes) -> bool:
        return prefix not in self.cached and prefix not in self._promised

    def cached_tokens(self, prefixes: Sequence[bytes]) -> int:
        """A guess. A prefix outlives its continuations in a cache, so bisection finds the end."""
        if not prefixes or self.lacks(prefixes[0]):
            return 0
        return PAGE_TOKENS * bisect_left(prefixes, True, key=self.lacks)

    def backlog_s(self, now: float) -> float:
        if not self.prompts:
            return 0.0
        return self.prompt_s - min(now - self._oldest_since, next(iter(self.prompts)).prompt_s)

    def add_prompt(self, booking: Booking, now: float) -> None:
        if not self.prompts:
            self._oldest_since = now
        self.prompts[booking] = None
        self.prompt_s += booking.prompt_s
        self._promised.update(booking.prefixes)

    def end_prompt(self, booking: Booking, now: float) -> None:
        if booking not in self.prompts:
            return
        if booking is next(iter(self.prompts)):
            self._oldest_since = now
        del self.prompts[booking]
        self.prompt_s = self.prompt_s - booking.prompt_s if self.prompts else 0.0
        for prefix in booking.prefixes:
            if left := self._promised.pop(prefix) - 1:
                self._promised[prefix] = left

    def add_stream(self, booking: Booking) -> None:
        self.streams += 1
        self.context += booking.context
        self.prompt_share += booking.prompt_share

    def count_token(self, booking: Booking) -> None:
        if booking not in self.begun:
            self.begun.add(booking)
            self.tokens_to_come += booking.outputs
        if booking.outputs > 1:  # a stream that outlasts the guess is always about to end
            booking.outputs -= 1
            self.tokens_to_come -= 1

    def end_stream(self, booking: Booking) -> None:
        self.streams -= 1
        self.context -= booking.context
        self.prompt_share -= booking.prompt_share
        if booking in self.begun:
            self.begun.remove(booking)
            self.tokens_to_come -= booking.outputs
