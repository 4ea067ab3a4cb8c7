"""A sweep's result. These classes are its file's format, so add only fields with defaults."""

from typing import NamedTuple

from msgspec import Struct

FORMAT, VERSION = "pdloop-sweep", 1
_MIN_SAVING = 0.01  # of the loops


class Setting(NamedTuple):
    """The exit fields of a request."""

    max_loops: int
    exit_threshold: float = 1.0


class SweepRow(Struct, frozen=True, kw_only=True):
    max_loops: int
    exit_threshold: float
    perplexity: float
    loss: float  # the share by which the perplexity is above that of the full depth
    agreement: float  # the share of tokens at which the likeliest is that of the full depth
    mean_depth: float
    tokens_per_s: float  # the median of `rounds`
    rounds: list[float]

    @property
    def spread(self) -> float:
        return (max(self.rounds) - min(self.rounds)) / self.tokens_per_s

    @property
    def label(self) -> str:
        if self.exit_threshold < 1:
            return f"exit_threshold {self.exit_threshold:g}"
        return f"max_loops {self.max_loops}"


class SweepResult(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    started: str  # ISO 8601
    url: str
    model: str
    exit_mode: str
    text: str  # the file's name
    scored_tokens: int
    windows: int
    streams: int
    output_len: int
    max_loss: float
    rows: list[SweepRow]  # the first is the full depth

    @property
    def best(self) -> SweepRow:
        """The fastest setting within `max_loss`, among those that save loops or run them all."""
        full, *rest = self.rows
        shallow = (row for row in rest if row.mean_depth <= full.mean_depth * (1 - _MIN_SAVING))
        allowed = [full, *(row for row in shallow if row.loss <= self.max_loss)]
        return max(allowed, key=lambda row: row.tokens_per_s)
