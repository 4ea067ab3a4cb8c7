"""The results of the Python API, shaped like vLLM's."""

from dataclasses import dataclass, field
from typing import Any

import msgspec


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the alternatives
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call comes in parts of one index. Only the first has its id and name."""

    index: int
    arguments: str  # as JSON
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    exit_depths: list[int]  # the loops run for each token
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself and its alternatives
    finish_reason: str | None  # "stop", "length", "tool_calls" or "abort"; None within a stream
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The cached tokens that came from a "peer", the "host" or the "disk"; None within a stream.
    loaded_tokens: dict[str, int] | None = field(default=None, compare=False)
    # The version of the weights that made its last token; None within a stream.
    weight_version: str | None = field(default=None, compare=False)
    # If a pause has let it span versions: each `version`, and the index of its `first_token`.
    weight_versions: list[dict[str, Any]] | None = field(default=None, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum(candidates[token].logprob for token, candidates in pairs)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the next message of its chat."""
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # These have an entry for each prompt token, if it was scored. That of the first is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    prompt_exit_depths: list[int | None] | None = None
    num_cached_tokens: int | None = field(default=None, compare=False)  # None in a stream


def read_result(prompt: str | None, tokens: list[int], reply: Any) -> RequestOutput:
    choices = [choice | choice.get("pdloop", {}) for choice in reply["choices"]]
    fields = {"prompt": prompt, "prompt_token_ids": tokens, "outputs": choices}
    if usage := reply.get("usage"):
        fields["num_cached_tokens"] = usage["prompt_tokens_details"]["cached_tokens"]
    return msgspec.convert(choices[0] | fields, RequestOutput, str_keys=True)


class BatchError(RuntimeError):
    """Some requests of a batch failed. The error carries the results of all the others."""

    def __init__(self, results: list[RequestOutput | None], errors: dict[int, Exception]) -> None:
        super().__init__(results, errors)  # so that it can be pickled
        self.results = results  # in the order of the prompts, with None for each that failed
        self.errors = errors  # by the index of the prompt

    def __str__(self) -> str:
        first, counts = min(self.errors), f"{len(self.errors)} of {len(self.results)}"
        return f"prompt {first}: {self.errors[first]} ({counts} failed; see this error's results)"

    def __repr__(self) -> str:
        return f"BatchError({str(self)!r})"
