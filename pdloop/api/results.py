"""The results of the Python API, shaped like vLLM's."""

from dataclasses import dataclass, field
from typing import Any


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
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None within a stream
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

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
