"""A request inside an engine: what it knows, how far it has come, and what it needs next."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Self

from stage.api import (
    PAGE_TOKENS,
    FinishReason,
    Frame,
    LoadedTokens,
    Namespace,
    Phase,
    PrefillStats,
    Request,
    Token,
    frames_between,
)
from stage.cache.page_tables import PageTables
from stage.grammar import Grammar
from stage.scheduler.exits import ExitRule


class WorkKey(IntEnum):  # integers hash faster, and queues are looked up for every row
    """The work that a running sequence is ready for."""

    PROMPT_ATOMIC = auto()  # a chunk of known tokens, through the prelude and every loop
    PROMPT_PRELUDE = auto()
    PROMPT_RECURRENT = auto()
    DECODE_PRELUDE = auto()
    DECODE_RECURRENT = auto()
    DECODE_CODA = auto()


class Wait(IntEnum):
    """The event that a sequence is blocked on. The first four come before it runs."""

    OFFER = max(WorkKey) + 1  # an import's source has no pages ready yet
    LOOKUP = auto()  # a disk has yet to say which of its pages it has
    ADMISSION = auto()  # it is in the waiting queue, for pages or for a slot
    READS = auto()  # it has its pages, and an import or loads are filling them
    PAGE = auto()  # it cannot grow by its next token
    ENCODER = auto()  # its next frame's pixels have not arrived, or another frame is in the tower
    GATE = auto()  # a gate has yet to say whether it loops again
    MASK = auto()  # its grammar has yet to see a token or a draft that is still on the device
    VERDICT = auto()  # where it goes on depends on how many of its drafts are accepted
    LAST_RESULT = auto()  # all its work has been submitted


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


@dataclass(slots=True)
class HeldStates:
    """The recurrent states of a sequence, each known by the number of tokens that it sums up."""

    blocks: dict[int, int] = field(default_factory=dict)  # that have them, or will have
    spare: list[int] = field(default_factory=list)  # blocks that have pages, but no state
    wanted: dict[int, bool] = field(default_factory=dict)  # snapshots, and whether each is a fork
    cached: set[int] = field(default_factory=set)  # snapshots, which nothing may write to


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class SequenceView:
    """All that the runner may read of a sequence, for as long as that stays in one slot.

    The tokens, the drafts and the tables change between batches, so they must be read at submit.
    """

    request: Request
    slot: int
    prompt_len: int
    tokens: "array[int]"
    drafts: list[int]
    page_tables: PageTables
    grammar: Grammar | None = None
    is_short: bool = False  # whether its KV is made with LongRoPE's short factors
    rope_shift: int = 0  # of the tokens after its last frame, if positions have three axes
    adapter_slot: int | None = None

    @property
    def needs_prompt_logprobs(self) -> bool:
        is_wanted = self.request.params.prompt_logprobs is not None
        return is_wanted and len(self.tokens) == self.prompt_len


def rope_shift(frames: Iterable[Frame]) -> int:
    """Return what these frames add to later positions. Each takes those of its longer side."""
    return sum(max(frame.height, frame.width) - frame.length for frame in frames)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Sequences compare by identity, so a late result cannot reach a new one with the same id.

    Only its own methods move `num_computed`, and only `WorkQueues` changes its `state`.
    """

    request: Request
    arrival: int
    page_tables: PageTables = field(default_factory=PageTables)
    grammar: Grammar | None = None
    short_context: int = 0  # the most tokens that LongRoPE's short factors serve, or 0
    sees_ahead: bool = False  # whether a frame's tokens attend to all of the frame
    state: WorkKey | Wait | None = None  # None once it has finished

    # What is known, counted when results are collected.
    prompt_len: int = field(init=False)
    exit_from: int = field(init=False)  # the first token that may leave the loop early
    max_len: int = field(init=False)  # of the prompt and all the outputs that this engine may make
    max_kv_len: int = field(init=False)  # the most tokens that will ever have KV
    tokens: "array[int]" = field(init=False)  # the prompt, then the outputs
    depths: list[int] = field(init=False)  # of each output
    prompt_logprobs: list[Token] = field(default_factory=list)  # of the prompt's tokens
    drafts: list[int] = field(default_factory=list)  # as far as they are known
    cached_tokens: int | None = None
    transferred_tokens: int = 0
    loaded: dict[int, str] = field(default_factory=dict)  # the source of each entry that was loaded
    loaded_tokens: LoadedTokens = field(default_factory=LoadedTokens)
    load_times: tuple[float, float] = (0.0, 0.0)
    started_at: float = 0.0
    computed_at: float = 0.0

    # Progress, counted when work is submitted.
    num_tokens: int = field(init=False)  # `tokens`, and those that are sampled but not collected
    num_computed: int = 0  # tokens that have left the loop
    depth: int = 0  # loops run on the newest token or chunk
    chunk: Chunk | None = None
    exit_rule: ExitRule | None = None  # of the generated token that is in the loop
    num_drafts: int = 0  # that go through the model with that token
    exit_depths: list[int] = field(default_factory=list)  # of the prompt, from `exit_from` on
    num_tickets: int = 0  # the batches in flight that it is part of

    # What it holds.
    slot: int | None = None
    view: SequenceView = field(init=False)  # while it has a slot
    states: HeldStates = field(default_factory=HeldStates)
    page_hashes: list[bytes] = field(default_factory=list)  # of the pages that it may share
    _full_depth_len: int = field(init=False)
    reuse_interval: int | None = None  # since its conversation's last turn, by `ReuseHistory`
    spent_sources: set[str] = field(default_factory=set)  # from which it will not load again
    is_short: bool = field(init=False)  # whether its KV is made with LongRoPE's short factors
    num_cached_pages: int = 0  # leading entries that came from the prefix cache or were given to it
    oldest_needed: int = 0  # it holds no page that only tokens before this one use

    # What keeps it from waiting for ever.
    goes_first: bool = field(init=False)  # among those of its priority
    arrived_at: float = 0.0
    due_at: float = 0.0  # its arrival, plus a multiple of the time that its prompt still needs
    times_bypassed: int = 0  # how often others were admitted ahead of it
    was_preempted: bool = False
    has_advanced: bool = False  # whether it has made a token since it last took a slot

    def __post_init__(self) -> None:
        request = self.request
        self.tokens = array("i", [*request.prompt, *request.outputs])
        self.depths, self.num_tokens = list(request.depths), len(self.tokens)
        self.is_short, self.goes_first = len(self.tokens) <= self.short_context, request.is_resumed
        self.prompt_len, exit_from = len(request.prompt), request.params.exit_from
        self.exit_from = self._full_depth_len = self.prompt_len if exit_from is None else exit_from
        self.max_len = self.prompt_len + (0 if self.is_export else request.params.max_tokens)
        self.max_kv_len = max(self.prompt_len, self.max_len - 1)  # the last output is not fed back

    @property
    def sort_key(self) -> tuple[int, int, bool, float, int]:
        """Its place among its tenant's sequences."""
        priorities = self.request.priority, self.request.own_priority
        return *priorities, not self.goes_first, self.due_at, self.arrival

    @property
    def blocked_on(self) -> Wait | None:
        return self.state if isinstance(self.state, Wait) else None

    @property
    def adapter(self) -> int:
        return self.request.namespace.adapter

    @property
    def is_export(self) -> bool:
        return self.request.phase is Phase.EXPORT

    @property
    def is_spare(self) -> bool:
        """Whether the other side of its hand-off is the one that should keep its pages cached."""
        if self.is_export:
            return not self.request.source_keeps
        return self.request.phase is Phase.IMPORT and self.request.source_keeps

    @property
    def has_stale_kv(self) -> bool:
        """Whether it has outgrown the short factors, so that all its KV must be computed again."""
        return self.is_short and len(self.tokens) > self.short_context

    @property
    def namespace(self) -> Namespace:
        return replace(self.request.namespace, is_short=self.is_short)

    @property
    def prefill_len(self) -> int:
        """The tokens whose depths are known: the prompt, and every output but the last."""
        return max(self.prompt_len, len(self.tokens) - 1)

    @property
    def history_len(self) -> int:
        """The prompt's tokens that the next turn is expected to repeat, and a hit may cover."""
        return self.prompt_len - max(1, self.request.generation_prompt_len)

    @property
    def frame(self) -> Frame | None:
        """The frame that its next token belongs to, if any."""
        media, start = self.request.media, self.num_computed
        return next((media[at] for at in frames_between(media, start, start + 1)), None)

    @property
    def least_stop(self) -> int:
        """The first position at which its next chunk may end."""
        frame = self.frame if self.sees_ahead else None
        return frame.stop if frame else self.num_computed + 1

    @property
    def prefill_stats(self) -> PrefillStats:
        return PrefillStats(
            cached_tokens=self.cached_tokens or 0,
            transferred_tokens=self.transferred_tokens,
            prompt_logprobs=tuple(self.prompt_logprobs),
            started_at=self.started_at,
            computed_at=self.computed_at,
            exit_depths=tuple(self.exit_depths),
            loaded_tokens=self.loaded_tokens,
            load_times=self.load_times,
        )

    def full_depth_len(self, loops: int) -> int:
        """Return how many of the leading tokens are known to go through every loop."""
        # The loops run on one output are recorded as the depth of the next.
        while 0 < (at := self._full_depth_len - self.prompt_len + 1) < len(self.depths):
            if self.depths[at] < loops:
                break
            self._full_depth_len += 1
        return self._full_depth_len

    def next_state(self) -> WorkKey | Wait:
        """Return what a running sequence needs next. This follows from its progress alone."""
        if rule := self.exit_rule:
            if self.depth < rule.earliest:
                return WorkKey.DECODE_RECURRENT
            if self.depth < rule.latest:
                return Wait.GATE
            self.num_computed, self.exit_rule = self.num_computed + 1, None
        elif chunk := self.chunk:
            is_undecided = any(rule.is_undecided(self.depth) for *_, rule in chunk.runs)
            return Wait.GATE if is_undecided else WorkKey.PROMPT_RECURRENT
        if self.num_computed == self.num_tokens < self.max_len:
            if self.grammar and (
                len(self.tokens) < self.num_tokens or len(self.drafts) < self.num_drafts
            ):
                return Wait.MASK
            return WorkKey.DECODE_CODA
        if self.num_drafts:
            return Wait.VERDICT
        if self.num_computed == self.max_kv_len:
            return Wait.LAST_RESULT
        if self.num_computed < self.prompt_len or self.num_computed + 1 < self.num_tokens:
            return WorkKey.PROMPT_PRELUDE
        return WorkKey.DECODE_PRELUDE

    def take_slot(self, slot: int, adapter_slot: int | None = None) -> None:
        self.slot, self.has_advanced = slot, False
        self.view = SequenceView(
            request=self.request,
            slot=slot,
            prompt_len=self.prompt_len,
            tokens=self.tokens,
            drafts=self.drafts,
            page_tables=self.page_tables,
            grammar=self.grammar,
            is_short=self.is_short,
            rope_shift=rope_shift(self.request.media),
            adapter_slot=adapter_slot,
        )

    def skip_cached(self, tokens: int) -> None:
        """Go on after a cache hit. Finding its own pages after a preemption saves nothing."""
        saved = max(0, tokens - self.num_computed)
        if self.cached_tokens is None or self.blocked_on not in (Wait.ADMISSION, Wait.READS):
            self.cached_tokens = min(tokens, (self.cached_tokens or 0) + saved)
            entries = range(self.num_computed // PAGE_TOKENS, tokens // PAGE_TOKENS)
            loaded = Counter(map(self.loaded.get, entries) if self.loaded else ())
            sources = self.loaded_tokens._asdict().items()
            self.loaded_tokens = LoadedTokens(*(n + PAGE_TOKENS * loaded[of] for of, n in sources))
        self.num_computed += saved

    def skip_imported(self, stats: PrefillStats, loops: int) -> None:
        """Go on as if the prompt had just been computed here."""
        self.cached_tokens, self.prompt_logprobs = stats.cached_tokens, list(stats.prompt_logprobs)
        self.started_at, self.computed_at = stats.started_at, stats.computed_at
        self.loaded_tokens, self.load_times = stats.loaded_tokens, stats.load_times
        self.num_computed, self.exit_depths = self.prompt_len, list(stats.exit_depths)
        self.depth = stats.exit_depths[-1] if stats.exit_depths else loops

    def start_chunk(
        self, max_tokens: int, offset: int, loops: int, rule_for: Callable[[int], ExitRule]
    ) -> Chunk:
        """Cut the next chunk. `rule_for` gives the rule for the output of an index."""
        start, self.depth = self.num_computed, 0
        # A chunk leaves only its last recurrent state, so it ends where a snapshot is wanted.
        # It also ends before a frame, since that has yet to be encoded.
        ends = *self.states.wanted, *(frame.start for frame in self.request.media)
        max_tokens = min([max_tokens, *(at - start for at in ends if at > start)])
        max_tokens = max(max_tokens, self.least_stop - start)
        if start < self.exit_from:
            stop = min(self.exit_from, start + max_tokens)
            self.chunk = Chunk(start, stop, offset, ((start, stop, ExitRule(loops, loops)),))
        elif start < self.prompt_len:
            positions = range(start, min(self.prompt_len, start + max_tokens))
            rules = (rule_for(at - self.exit_from) for at in positions)
            self.chunk = Chunk.of(start, offset, rules)
        else:
            stop = min(self.prefill_len, start + max_tokens)
            # The loops run on one output are recorded as the depth of the next.
            depths = self.depths[start - self.prompt_len + 1 : stop - self.prompt_len + 1]
            self.chunk = Chunk.of(start, offset, (ExitRule(depth, depth) for depth in depths))
        return self.chunk

    def complete_chunk(self) -> None:
        chunk, self.chunk = self.chunk, None
        assert chunk is not None
        self.num_computed, self.depth = chunk.stop, chunk.runs[-1][2].latest
        if self.exit_from <= chunk.start < self.prompt_len:
            self.exit_depths[chunk.start - self.exit_from :] = chunk.depths

    def end_round(self, accepted: int) -> None:
        """Count the drafts that were accepted. The KV of the others is later overwritten."""
        self.num_computed += accepted
        self.num_tokens += accepted
        self.num_drafts = 0
        self.drafts.clear()

    def append(self, token: Token) -> FinishReason | None:
        """Add an output, and return the reason to finish if it is the last."""
        self.tokens.append(token.id)
        self.depths.append(token.depth)
        self.has_advanced = True
        if token.id in self.request.params.stop_token_ids:
            return FinishReason.STOP
        if self.grammar:
            self.grammar.accept(token.id)
            if self.grammar.is_complete:
                return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) == self.max_len else None

    def suspend(self) -> None:
        """Give up the drafts and a half-done chunk, whose states a preemption does not keep."""
        self.was_preempted = True
        self.end_round(accepted=0)
        if self.chunk:
            self.chunk, self.depth = None, 0

    def rewind(self) -> None:
        """Forget all progress, so that every known token is computed again."""
        self.num_computed, self.depth, self.exit_rule = 0, 0, None
        if self.has_stale_kv:
            self.is_short, self.page_hashes = False, []

    def skipped_loops(self, depth: int) -> range:
        """Return the loops after `depth` that a later token of this request may still run."""
        return range(depth, self.request.params.max_loops or 0)
