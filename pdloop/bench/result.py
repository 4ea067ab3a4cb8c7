"""A run's result, and its file.

These classes are the file's format. Saved results must open in every later release: add only
fields with defaults, and for any other change raise VERSION and convert older files in `load`.
"""

from pathlib import Path

import msgspec
from msgspec import Struct

from pdloop import checks
from stage.api import SetupError

FORMAT, VERSION = "pdloop-bench", 1


class WorkloadSource(Struct, frozen=True, kw_only=True):
    """A workload's source is a fixed shape, a trace or a folder of conversations."""

    requests: int
    seed: int
    vocab_size: int | None = None
    input_len: int | None = None
    output_len: int | None = None
    trace: str | None = None
    skip: int = 0
    max_len: int | None = None
    shrink: float = 1
    left_out: int = 0  # for being over `max_len` or `max_pause_s`, or under `turns`
    conversations: tuple[str, ...] = ()  # the names of their files
    turns: int | None = None
    max_pause_s: float | None = None


class Settings(Struct, frozen=True, kw_only=True):
    """Exactly one of `clients`, `rate` and `speed` is set."""

    url: str
    model: str
    workload: WorkloadSource
    clients: int | None = None
    rate: float | None = None
    speed: float | None = None
    max_ttft_ms: float | None = None
    max_gap_ms: float | None = None
    timeout_s: float


class Failure(Struct, frozen=True):
    cause: str  # the same for all failures of one kind
    detail: str = ""


class TurnRecord(Struct, frozen=True, kw_only=True):
    conversation: int  # an index of `WorkloadSource.conversations`
    number: int
    ideal_tokens: int  # of the prompt, which a cache with no limit and no pages would compute
    has_token_ids: bool  # if not, random tokens stood in for the reply in later prompts


class Record(Struct, frozen=True, kw_only=True):
    """A record describes one finished or failed request. Times count from the run's start."""

    index: int
    input_len: int
    output_len: int  # as asked
    start_s: float  # with timed arrivals, when it was due
    end_s: float
    ttft_ms: float | None
    gaps_ms: list[float]
    output_tokens: int
    has_usage: bool  # if not, `output_tokens` counts chunks
    cached_tokens: int | None = None
    failure: Failure | None = None
    turn: TurnRecord | None = None  # of a turn that was sent


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class TurnsSummary(Struct, frozen=True, kw_only=True):
    first_ttft_ms: Percentiles | None
    later_ttft_ms: Percentiles | None
    ideal_tokens: int
    computed_tokens: int | None  # unknown unless every turn came with a count of cached tokens
    without_cached_tokens: int
    without_token_ids: int

    @property
    def over_ideal(self) -> float | None:
        return None if self.computed_tokens is None else self.computed_tokens / self.ideal_tokens


class RunSummary(Struct, frozen=True, kw_only=True):
    """Rates, latencies and token counts are those of the completed requests."""

    completed: int
    failed: int
    unfinished: int  # cut off or never sent, because of Ctrl-C
    short: int  # completed with fewer tokens than asked
    failures: dict[str, int]
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None
    ttft_ms: Percentiles | None
    gap_ms: Percentiles | None
    good: int | None  # within the limits, if any were given
    goodput_per_s: float | None
    turns: TurnsSummary | None = None  # if any turn of a conversation completed


class Result(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    label: str
    started: str  # ISO 8601
    settings: Settings
    summary: RunSummary
    requests: list[Record]

    def save(self, path: Path) -> None:
        checks.save(self, path)


class _Header(Struct):
    format: str
    version: int


def load(path: Path) -> Result:
    data = checks.read(path)
    try:
        header = msgspec.json.decode(data, type=_Header)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"{path} is not a result of pdloop bench: {error}") from None
    if header.format != FORMAT:
        raise SetupError(f"{path} is not a result of pdloop bench: its format is {header.format!r}")
    if header.version > VERSION:
        raise SetupError(
            f"{path} has format version {header.version}, and this release reads up to {VERSION};"
            " upgrade pdloop"
        )
    try:
        return msgspec.json.decode(data, type=Result)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"{path} is damaged: {error}") from None
