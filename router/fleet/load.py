"""The work that has been sent to each worker. A router counts its own share as it sends it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from router.fleet.prefixes import hit_pages, lacks_in
from router.supervision import LoadTotals
from stage.api import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class LoadEstimate:
    """A load estimate is what placement predicts that one attempt will cost."""

    prefixes: Sequence[bytes]  # while the prompt waits, only those past its worker's cached ones
    prompt_s: float
    prompt_share: float  # `prompt_s` as a share of the time that the request would take alone
    context: int  # the context length halfway through the outputs
    outputs: int  # the number of output tokens that are still expected


@dataclass(slots=True)
class WorkerLoad:
    cached: set[bytes] = field(default_factory=set)  # prefix hashes, as the worker reports them
    others: LoadTotals = field(
        default_factory=LoadTotals
    )  # of the other routers; the rest is this one's
    streams: int = 0  # requests that decode here, whether or not they have begun
    context: int = 0  # summed over those requests
    prompt_share: float = 0.0  # summed over those requests
    tokens_to_come: int = 0  # summed over `streaming`
    streaming: set[LoadEstimate] = field(default_factory=set)  # the streams that have begun
    prompts: dict[LoadEstimate, None] = field(default_factory=dict)  # unfinished, oldest first
    prompt_s: float = 0.0  # summed over `prompts`
    _oldest_since: float = 0.0  # when the first of `prompts` became the first
    _soon_cached: Counter[bytes] = field(default_factory=Counter)  # the prefix hashes of `prompts`
    # The cached prefixes with which prompts begin. They are not counted, as they are very many.
    _heads: dict[LoadEstimate, Sequence[bytes]] = field(default_factory=dict)

    @property
    def prefixes(self) -> Iterator[bytes]:
        return chain(self.cached, self._soon_cached)

    def own(self, now: float) -> LoadTotals:
        return LoadTotals(
            streams=self.streams,
            context=self.context,
            prompt_share=self.prompt_share,
            streaming=len(self.streaming),
            tokens_to_come=self.tokens_to_come,
            prompts=len(self.prompts),
            backlog_s=self.backlog_s(now),
        )

    def apply_cache_events(self, events: Mapping[bytes, bool]) -> None:
        self.cached.difference_update(events)
        self.cached.update(prefix for prefix, is_cached in events.items() if is_cached)
        # A chain is evicted from its end. The prompts that began with it will cache it again.
        for estimate in [each for each, head in self._heads.items() if head[-1] not in self.cached]:
            self._soon_cached.update(head := self._heads.pop(estimate))
            estimate.prefixes = [*head, *estimate.prefixes]

    def lacks(self, prefix: bytes) -> bool:
        return prefix not in self.cached and prefix not in self._soon_cached

    def cached_tokens(self, prefixes: Sequence[bytes]) -> int:
        return PAGE_TOKENS * hit_pages(prefixes, self.lacks)

    def backlog_s(self, now: float) -> float:
        if not self.prompts:
            return 0.0
        return self.prompt_s - min(now - self._oldest_since, next(iter(self.prompts)).prompt_s)

    def add_prompt(self, estimate: LoadEstimate, now: float) -> None:
        if not self.prompts:
            self._oldest_since = now
        self.prompts[estimate] = None
        self.prompt_s += estimate.prompt_s
        prefixes = estimate.prefixes
        if pages := hit_pages(prefixes, lacks_in(self.cached)):
            self._heads[estimate], estimate.prefixes = prefixes[:pages], prefixes[pages:]
        self._soon_cached.update(estimate.prefixes)

    def end_prompt(self, estimate: LoadEstimate, now: float) -> None:
        if estimate is next(iter(self.prompts)):
            self._oldest_since = now
        del self.prompts[estimate]
        self._heads.pop(estimate, None)
        self.prompt_s = self.prompt_s - estimate.prompt_s if self.prompts else 0.0
        for prefix in estimate.prefixes:
            if left := self._soon_cached.pop(prefix) - 1:
                self._soon_cached[prefix] = left

    def add_stream(self, estimate: LoadEstimate) -> None:
        self.streams += 1
        self.context += estimate.context
        self.prompt_share += estimate.prompt_share

    def count_token(self, estimate: LoadEstimate) -> None:
        if estimate not in self.streaming:
            self.streaming.add(estimate)
            self.tokens_to_come += estimate.outputs
        if estimate.outputs > 1:  # past its estimate, a stream is expected to make one more token
            estimate.outputs -= 1
            self.tokens_to_come -= 1

    def end_stream(self, estimate: LoadEstimate) -> None:
        self.streams -= 1
        self.context -= estimate.context
        self.prompt_share -= estimate.prompt_share
        if estimate in self.streaming:
            self.streaming.remove(estimate)
            self.tokens_to_come -= estimate.outputs
