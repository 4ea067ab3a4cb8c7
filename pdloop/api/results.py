"""The results of the Python API, shaped like vLLM's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the alternatives
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    exit_depths: list[int]  # the loops run for each token
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself and its alternatives
    finish_reason: str | None  # "stop" or "length"; None in the middle of a stream

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum(candidates[token].logprob for token, candidates in pairs)


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
