"""What the router has asked of a worker and still waits for. Unlike a report, it never lags."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stage.api import PAGE_TOKENS


@dataclass(eq=False)
class LoadEstimate:
    """One attempt, as placement predicted it."""

    prefixes: Sequence[bytes]
    prompt_s: float
    prompt_share: float  # of the time that the request would take alone
    context: int  # tokens, halfway through its outputs
    outputs: int  # still expected


@dataclass
class WorkerLoad:
    cached: set[bytes] = field(default_factory=set)  # by the worker's word
    streams: int = 0  # booked here, whether or not they have begun
    context: int = 0  # of all those
    prompt_share: float = 0.0  # likewise
    tokens_to_come: int = 0  # in the streams that have begun
    streaming: set[LoadEstimate] = field(default_factory=set)
    prompts: dict[LoadEstimate, None] = field(
        default_factory=dict
    )  # to be computed here, oldest first
    prompt_s: float = 0.0  # of all those
    _oldest_since: float = 0.0
    _promised: Counter[bytes] = field(default_factory=Counter)  # what `prompts` will have cached

    def apply_cache_events(self, news: Mapping[bytes, bool]) -> None:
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

    def add_prompt(self, estimate: LoadEstimate, now: float) -> None:
        if not self.prompts:
            self._oldest_since = now
        self.prompts[estimate] = None
        self.prompt_s += estimate.prompt_s
        self._promised.update(estimate.prefixes)

    def end_prompt(self, estimate: LoadEstimate, now: float) -> None:
        if estimate not in self.prompts:
            return
        if estimate is next(iter(self.prompts)):
            self._oldest_since = now
        del self.prompts[estimate]
        self.prompt_s = self.prompt_s - estimate.prompt_s if self.prompts else 0.0
        for prefix in estimate.prefixes:
            if left := self._promised.pop(prefix) - 1:
                self._promised[prefix] = left

    def add_stream(self, estimate: LoadEstimate) -> None:
        self.streams += 1
        self.context += estimate.context
        self.prompt_share += estimate.prompt_share

    def count_token(self, estimate: LoadEstimate) -> None:
        if estimate not in self.streaming:
            self.streaming.add(estimate)
            self.tokens_to_come += estimate.outputs
        if estimate.outputs > 1:  # a stream that outlasts the guess is always about to end
            estimate.outputs -= 1
            self.tokens_to_come -= 1

    def end_stream(self, estimate: LoadEstimate) -> None:
        self.streams -= 1
        self.context -= estimate.context
        self.prompt_share -= estimate.prompt_share
        if estimate in self.streaming:
            self.streaming.remove(estimate)
            self.tokens_to_come -= estimate.outputs
