"""A request inside an engine: where it is in its life, and what it needs next."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Self

from stage.api import Phase, PrefillStats, Request, Token
from stage.cache.layout import pages_for
from stage.grammar import Grammar
from stage.scheduler.exits import ExitRule


class RequestStatus(Enum):
    WAITING = auto()  # for an offer, for pages or for a slot
    RECEIVING = auto()  # an import has its pages, and reads are filling them
    ACTIVE = auto()  # it has a slot and runs
    TRANSFERRING = auto()  # an export is computed, and its pages wait to be read
    FINISHED = auto()


class WorkKey(IntEnum):  # integers hash faster, and queues are looked up for every row
    PROMPT_ATOMIC = auto()  # a chunk of known tokens, through the prelude and every loop
    PROMPT_PRELUDE = auto()
    PROMPT_RECURRENT = auto()
    DECODE_PRELUDE = auto()
    DECODE_RECURRENT = auto()
    DECODE_CODA = auto()


@dataclass(frozen=True, slots=True)
class Chunk:
    """Known tokens that go through the model together: part of the prompt, or outputs to replay."""

    start: int
    stop: int
    offset: int  # where their states begin in the runner's buffer for chunks
    runs: tuple[tuple[int, int, ExitRule], ...]  # (start, stop, rule) of those that exit together

    @classmethod
    def of(cls, start: int, offset: int, rules: Iterable[ExitRule]) -> Self:
        """Make a chunk from each token's rule. A token that has a gate is a run of its own."""
        runs, stop = list[tuple[int, int, ExitRule]](), start
        for rule in rules:
            is_joined = runs and rule.earliest == rule.latest and rule == runs[-1][2]
            runs.append((runs.pop()[0] if is_joined else stop, stop := stop + 1, rule))
        return cls(start, stop, offset, tuple(runs))

    @property
    def depths(self) -> list[int]:
        return [rule.latest for start, stop, rule in self.runs for _ in range(start, stop)]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Sequences compare by identity, so a late result cannot reach a new one with the same id."""

    request: Request
    arrival: int
    grammar: Grammar | None = None
    short_context: int = 0  # the most tokens that LongRoPE's short factors serve, or 0
    status: RequestStatus = RequestStatus.WAITING
    work: WorkKey | None = None

    # What is known, counted when results are collected.
    prompt_len: int = field(init=False)
    exit_from: int = field(init=False)  # the first token that may leave the loop early
    max_kv_len: int = field(init=False)  # the most tokens that will ever have KV
    tokens: "array[int]" = field(init=False)  # the prompt, then the outputs
    depths: list[int] = field(init=False)  # of each output
    prompt_logprobs: list[Token] = field(default_factory=list)  # of the prompt's tokens
    drafts: list[int] = field(default_factory=list)  # as far as they are known
    cached_tokens: int | None = None
    transferred_tokens: int = 0
    started_at: float = 0.0
    computed_at: float = 0.0

    # Progress, counted when work is submitted.
    num_computed: int = 0  # tokens that have left the loop
    depth: int = 0  # loops run on the newest token or chunk
    chunk: Chunk | None = None
    exit_rule: ExitRule | None = None  # of the generated token that is in the loop
    num_drafts: int = 0  # that go through the model with that token
    exit_depths: list[int] = field(default_factory=list)  # of the prompt, from `exit_from` on

    # What it holds.
    page_table: list[int] = field(default_factory=list)
    slot: int | None = None
    page_hashes: list[bytes] = field(default_factory=list)  # of the pages that it may share
    is_short: bool = field(init=False)  # whether its KV is made with LongRoPE's short factors
    num_cached_pages: int = 0  # leading pages that came from the prefix cache or were given to it

    # Who else may be touching its pages.
    num_tickets: int = 0
    lease: str | None = None

    # What keeps it from waiting for ever.
    times_bypassed: int = 0  # how often others were admitted ahead of it
    has_advanced: bool = False  # whether it has made a token since it last took a slot

    def __post_init__(self) -> None:
        request = self.request
        self.tokens = array("i", [*request.prompt, *request.outputs])
        self.depths = list(request.depths)
        self.is_short = len(self.tokens) <= self.short_context
        self.prompt_len = self.max_kv_len = len(request.prompt)
        exit_from = request.params.exit_from
        self.exit_from = self.prompt_len if exit_from is None else exit_from
        if request.phase is not Phase.EXPORT:  # the last output is never fed back
            self.max_kv_len += max(0, request.params.max_tokens - 1)

    @property
    def sort_key(self) -> tuple[int, bool, int]:
        return self.request.priority, not self.request.is_resumed, self.arrival

    @property
    def awaits_import(self) -> bool:
        return self.lease is not None and self.request.phase is Phase.IMPORT

    @property
    def has_stale_kv(self) -> bool:
        """Whether it has outgrown the short factors, so that all its KV must be computed again."""
        return self.is_short and len(self.tokens) > self.short_context

    @property
    def cache_salt(self) -> bytes:
        """KV that was made with one set of LongRoPE's factors is of no use with the other."""
        return self.request.cache_salt + (b"short factors" if self.is_short else b"")

    @property
    def prompt_pages(self) -> list[int]:
        return self.page_table[: pages_for(self.prompt_len)]

    @property
    def prefill_len(self) -> int:
        """The tokens whose depths are known: the prompt, and every output but the last."""
        return max(self.prompt_len, len(self.tokens) - 1)

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.depths

    @property
    def prefill_stats(self) -> PrefillStats:
        counts = self.cached_tokens or 0, self.transferred_tokens
        times = self.started_at, self.computed_at
        return PrefillStats(*counts, tuple(self.prompt_logprobs), *times, tuple(self.exit_depths))

    def next_chunk(
        self, max_tokens: int, offset: int, loops: int, rule_for: Callable[[int], ExitRule]
    ) -> Chunk:
        """Cut the next chunk. `rule_for` gives the rule for the output of an index."""
        start = self.num_computed
        if start < self.exit_from:
            stop = min(self.exit_from, start + max_tokens)
            return Chunk(start, stop, offset, ((start, stop, ExitRule(loops, loops)),))
        if start < self.prompt_len:
            positions = range(start, min(self.prompt_len, start + max_tokens))
            return Chunk.of(start, offset, (rule_for(at - self.exit_from) for at in positions))
        stop = min(self.prefill_len, start + max_tokens)
        # The loops run on one output are recorded as the depth of the next.
        depths = self.depths[start - self.prompt_len + 1 : stop - self.prompt_len + 1]
        return Chunk.of(start, offset, (ExitRule(depth, depth) for depth in depths))

    def complete_chunk(self) -> None:
        chunk, self.chunk = self.chunk, None
        assert chunk is not None
        self.num_computed, self.depth = chunk.stop, chunk.runs[-1][2].latest
        if self.exit_from <= chunk.start < self.prompt_len:
            self.exit_depths[chunk.start - self.exit_from :] = chunk.depths

    def rewind(self) -> None:
        """Forget all progress, so that every known token is computed again."""
        self.num_computed, self.depth, self.exit_rule = 0, 0, None

    def drop_drafts(self) -> None:
        self.drafts, self.num_drafts = [], 0

    def skipped_loops(self, depth: int) -> range:
        """Return the loops after `depth` that a later token of this request may still run."""
        return range(depth, self.request.params.max_loops or 0)
