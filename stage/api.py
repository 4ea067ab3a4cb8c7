"""The requests, outputs and statistics of an engine. The router shares them, so torch stays out."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, NamedTuple

PAGE_TOKENS = 16
HASH_BYTES = 32
SNAPSHOT_SUFFIX_BYTES = 3
MAX_LOGPROBS = 20  # alternatives for each token
FINGERPRINT = "weights fingerprint"  # its key in an engine's signature
# A grammar's error begins with this. The fault is the request's, so a retry would meet it again.
GRAMMAR_ERROR = "the grammar cannot go on"


class SetupError(Exception):
    """A start-up fault that the user can fix. Its message is one line that gives cause and cure."""


class NeedsRestart(SetupError):
    """A worker cannot take new weights in place, but its successor can load them."""


class ParamError(ValueError):
    """A sampling parameter that the model cannot honour."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"{param} {problem}")
        self.param = param


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The parameters that say how a request's tokens are chosen, and when it stops."""

    max_tokens: int = 16
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # as a share of the highest probability
    seed: int = 0
    presence_penalty: float = 0.0  # these two count outputs only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one counts the prompt too
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # outputs before a stop token may be chosen
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None  # likewise for the prompt's tokens
    stop_token_ids: tuple[int, ...] = ()
    # When a generated token leaves the loop. None takes the server's default.
    min_loops: int | None = None
    max_loops: int | None = None
    exit_threshold: float | None = None
    exit_from: int | None = None  # the first prompt token that runs as if it had been generated


@dataclass(frozen=True, slots=True)
class LoopLimits:
    """The exit parameters that a served model allows, and their defaults."""

    loops: int
    has_gate: bool
    min_loops: int
    max_loops: int
    exit_threshold: float

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """Fill in the defaults, or raise `ParamError`."""
        loops = self.loops
        high = self.max_loops if params.max_loops is None else params.max_loops
        low = min(self.min_loops, high) if params.min_loops is None else params.min_loops
        threshold = self.exit_threshold if params.exit_threshold is None else params.exit_threshold
        if not 1 <= high <= loops:
            raise ParamError("max_loops", f"is {high}; it must be from 1 to the model's {loops}")
        if not 1 <= low <= high:
            raise ParamError("min_loops", f"is {low}; it must be from 1 to max_loops, {high}")
        if not 0 <= threshold <= 1:
            raise ParamError("exit_threshold", f"is {threshold}; it must be from 0 to 1")
        if threshold < 1 and not self.has_gate:
            advice = "; stage.exit_mode=convergence gives it one" if loops > 1 else ""
            problem = f"must be 1, since no exit gate runs for this model{advice}"
            raise ParamError("exit_threshold", problem)
        return replace(params, min_loops=low, max_loops=high, exit_threshold=threshold)


def check_exit_from(params: SamplingParams, prompt_len: int) -> None:
    if params.exit_from is not None and not 0 <= params.exit_from < prompt_len:
        inside = f"the index of a prompt token, from 0 to {prompt_len - 1}"
        raise ParamError("exit_from", f"is {params.exit_from}; it must be {inside}")


@dataclass(frozen=True, slots=True)
class Namespace:
    """Requests share cached pages only within a namespace.

    It holds all but the tokens that changes KV or must keep it apart.
    """

    salt: bytes = b""  # stands for the tenant and the request's `cache_salt`
    epoch: int = 0  # each reset of the prefix cache raises it
    is_short: bool = False  # whether KV is made with LongRoPE's short factors
    weights: int = 0  # their fingerprint, or 0 for whichever an engine has
    adapter: int = 0  # the hash of its files, or 0 for none

    @property
    def root(self) -> bytes:
        """The parent of the first page's hash."""
        fields = self.epoch, self.is_short, self.weights, self.adapter, self.salt
        return hashlib.sha256(b"%d %d %d %d %b" % fields).digest()


class Phase(StrEnum):
    """The part of a request that one engine runs."""

    WHOLE = "whole"
    EXPORT = "export"  # stop after the prompt
    IMPORT = "import"  # start after the prompt


class Holder(NamedTuple):
    """A worker that has the first pages of a request cached, as far as the router knows."""

    worker: str
    pages: int
    snapshot: int = 0  # of those pages, the most after which it has a recurrent state


@dataclass(frozen=True, slots=True)
class Vision:
    """How a served model takes images. Lengths are in pixels."""

    family: Literal["idefics3", "gemma3", "qwen"]
    token: int  # that holds the place of an image's embeddings in a prompt
    token_side: int  # of the square that one such token stands for
    resample: int  # Pillow's number for the filter
    frame_side: int = 0  # if all frames have one size
    longest_edge: int = 0  # to which an image is first scaled, if it is
    splits: bool = False  # whether a large image is cut into tiles
    areas: tuple[int, int] = (0, 0)  # the least and the most, if a frame has its image's shape
    # A frame of n tokens takes as long to encode as n * (a + b * n) rows of the language model.
    costs: tuple[float, float] = (0, 0)


class Frame(NamedTuple):
    """An image or one of its tiles, which the tower turns into a run of the prompt's tokens."""

    hash: bytes  # of its pixels, as they were prepared
    start: int
    height: int  # in tokens
    width: int
    cost: float = 0  # of encoding it, in rows of the language model

    @property
    def length(self) -> int:
        return self.height * self.width

    @property
    def stop(self) -> int:
        return self.start + self.length


def frames_between(media: Sequence[Frame], start: int, stop: int) -> range:
    """Return the indices of the frames that have any of these tokens."""
    first = bisect_right(media, start, key=lambda frame: frame.stop)
    return range(first, bisect_right(media, stop - 1, key=lambda frame: frame.start))


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: tuple[int, ...]
    params: SamplingParams
    priority: int = 0  # lower is sooner
    phase: Phase = Phase.WHOLE
    source: str | None = None  # the worker that an import's prompt comes from
    is_resumed: bool = False  # it has waited once already, so it goes first among its priority
    outputs: tuple[int, ...] = ()  # made by earlier attempts, to be replayed at their `depths`
    depths: tuple[int, ...] = ()
    grammar: str | None = None  # the source of its `Grammar`, which the engine's owner compiles
    namespace: Namespace = Namespace()
    log_id: str = ""  # the X-Request-Id of the HTTP request that it is part of
    page_hashes: bytes = b""  # of the prompt's first pages, joined, which the router has made
    holder: Holder | None = None  # from which the worker that computes the prompt may load
    source_keeps: bool = False  # whether an import's source, and not its importer, should cache it
    generation_prompt_len: int = 0  # the prompt's last tokens, which the next turn may write anew
    ends_with_user: bool = False  # then the user's next turn may rewrite all that follows
    media: tuple[Frame, ...] = ()  # whose pixels a worker asks for only if it must encode them
    attempt: str = ""  # the id by which its router knows it, also where a lease is its `id`
    tenant: str = ""
    weight: float = 1.0  # of its tenant's share
    own_priority: int = 0  # as it was asked for, which orders it only among its tenant's requests

    @property
    def log_extra(self) -> dict[str, object]:
        """The `extra` of a log line about this request."""
        return {"fields": {"request_id": self.log_id}}


# There is a `Token` and an `Output` for every token, and dataclasses are slow to send.
class Token(NamedTuple):
    """A generated or scored token. Log-probs come from the unmodified logits."""

    id: int
    depth: int  # loops run to produce it
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token, log-prob), likeliest first


class LoadedTokens(NamedTuple):
    """The cached tokens of a prompt that were first loaded into the pool, by their source."""

    peer: int = 0
    host: int = 0
    disk: int = 0


@dataclass(frozen=True, slots=True)
class PrefillStats:
    """The record of where a prompt's KV came from, and when it was computed."""

    cached_tokens: int = 0  # not computed, thanks to the prefix cache of the worker that ran it
    transferred_tokens: int = 0
    prompt_logprobs: tuple[Token, ...] = ()  # of every token but the first, if they were asked for
    started_at: float = field(default=0.0, compare=False)  # by that worker's wall clock
    computed_at: float = field(default=0.0, compare=False)
    exit_depths: tuple[int, ...] = ()  # the loops run on each prompt token from `exit_from` on
    loaded_tokens: LoadedTokens = field(default_factory=LoadedTokens)  # among `cached_tokens`
    load_times: tuple[float, float] = field(default=(0.0, 0.0), compare=False)  # start and end


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"  # the client left, or another choice of the request failed
    ERROR = "error"  # another attempt would end the same way
    HANDOFF_FAILED = "handoff_failed"  # another attempt may succeed


class Output(NamedTuple):
    """A request's next token, its end, or both."""

    request_id: str
    token: Token | None = None
    finish_reason: FinishReason | None = None
    error: str = ""
    prefill_stats: PrefillStats | None = None  # comes with the first output that is not a replay


class StepRecord(NamedTuple):
    """A batch that a device has run."""

    work: str
    began: float  # by the wall clock
    seconds: float
    sequences: int
    rows: int  # tokens times the loops run on them
    context: int  # tokens whose KV those loops read


class Costs(NamedTuple):
    """The seconds that a device takes for each part of a batch."""

    coda: float  # sampling the next tokens
    loop: float  # one pass through the looped layers, however few its rows
    row: float  # each row of that pass
    kv_read: float  # each token whose KV the pass reads
    attention: float  # each row with each token that it attends to

    def step(self, loops: int, streams: int, context: int) -> float:
        """Return the seconds to give each stream a token. `context` sums the streams' lengths."""
        attention = context * (self.kv_read + self.attention)
        return self.coda + loops * (self.loop + streams * self.row + attention)

    def prompt(self, loops: int, start: int, stop: int, media: Sequence[Frame] = ()) -> float:
        """Return the seconds that these prompt tokens and their frames add to a device's work."""
        frames = sum(media[at].cost for at in frames_between(media, start, stop)) if media else 0
        token_s = self.row + self.attention * (start + stop + 1) / 2
        return loops * (stop - start) * token_s + frames * self.row


class TierUsage(NamedTuple):
    used_bytes: int
    max_bytes: int


class Demand(NamedTuple):
    """An engine's sequences by what they need now, and its device's time since it started."""

    prompts: int = 0  # that are being computed, or wait only for that
    streams: int = 0
    lacking_pages: int = 0
    lacking_slots: int = 0
    behind_importers: int = 0  # prompts that wait until earlier ones have been read
    busy_s: float = 0.0
    bare_s: float = 0.0  # of those, what batches with room for more would have taken with one row


@dataclass(frozen=True)
class EngineStats:
    """The gauges of an engine, and its counters since it started."""

    requests: int = 0
    pages_used: int = 0
    leases: int = 0
    quarantined_pages: int = 0
    preemptions: dict[str, int] = field(default_factory=dict)  # by mode: copy, replay or revoke
    drafted: int = 0
    accepted: int = 0
    encoded_frames: int = 0
    transfer_bytes: int = 0
    transfer_s: float = 0.0
    costs: Costs | None = None
    timed_steps: int = 0  # the batches behind `costs` that sampled tokens
    timed_chunks: int = 0  # and those that finished a chunk of a prompt
    tiers: dict[str, TierUsage] = field(default_factory=dict)  # the pool, and host or disk if used
    awaited_peers: tuple[str, ...] = ()  # from which waiting requests are still to load
    adapters: dict[int, int] = field(default_factory=dict)  # in its slots, each with its users
    tenant_seconds: dict[str, float] = field(default_factory=dict)  # of its device's time
    demand: Demand = field(default_factory=Demand)


_DEFAULT_ROOT = Namespace().root


def max_cached_pages(prompt_len: int) -> int:
    """Return the most pages that a cache hit may cover. The last token must still be computed."""
    return (prompt_len - 1) // PAGE_TOKENS


def snapshot_name(prefix_hash: bytes, pages_after: int = 0) -> bytes:
    """Return the name of a page of the recurrent state after a prefix, by default of its last.

    That one is evicted first, so to a router it stands for the whole snapshot.
    """
    return prefix_hash + pages_after.to_bytes(SNAPSHOT_SUFFIX_BYTES)


def prefix_hashes(
    tokens: Sequence[int], parent: bytes = _DEFAULT_ROOT, frames: Iterable[Frame] = (), at: int = 0
) -> list[bytes]:
    """Return the hash that names each full page, of tokens that begin at the position `at`.

    It covers the page's tokens, the frames that begin among them, and its parent's hash. The first
    page's parent is the root of a namespace, or else the last link of a chain to extend.
    """
    hashes, text, size = [], array("i", tokens).tobytes(), PAGE_TOKENS * array("i").itemsize
    pages = [text[stop - size : stop] for stop in range(size, len(text) + 1, size)]
    for frame in frames:
        if 0 <= (page := (frame.start - at) // PAGE_TOKENS) < len(pages):
            pages[page] += b"%d %d %d %b" % (frame.start, frame.height, frame.width, frame.hash)
    for content in pages:
        hashes.append(parent := hashlib.sha256(parent + content).digest())
    return hashes
