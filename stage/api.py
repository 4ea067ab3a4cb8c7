"""What goes into an engine and what comes out. Free of torch, so that the router can share it."""

from dataclasses import dataclass
from enum import StrEnum


class SetupError(Exception):
    """A start-up fault that the user can mend. The message is one line: the cause and the cure."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to choose tokens, and when to stop."""

    max_tokens: int = 16
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None  # how many alternatives to report beside each token
    stop_token_ids: tuple[int, ...] = ()


class Leg(StrEnum):
    """The part of a request that one engine runs."""

    WHOLE = "whole"
    EXPORT = "export"  # stop after the prompt
    IMPORT = "import"  # start after the prompt


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: tuple[int, ...]
    params: SamplingParams
    priority: int = 0  # lower is sooner
    leg: Leg = Leg.WHOLE
    source: str | None = None  # the worker that an import's prompt comes from


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token. Log-probs come from the logits before temperature, top-k and top-p."""

    id: int
    depth: int  # loops run to produce it
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # (token, log-prob), likeliest first


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"  # another attempt would end the same way
    HANDOFF_FAILED = "handoff_failed"  # another attempt may succeed


@dataclass(frozen=True, slots=True)
class Output:
    """A request's next token, its end, or both."""

    request_id: str
    token: Token | None = None
    finish: Finish | None = None
    error: str = ""
