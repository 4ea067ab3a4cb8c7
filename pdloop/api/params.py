"""The sampling parameters of the Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class DefaultLimit(int):
    """This is the `max_tokens` of a caller who gave none. It would cut off a format or a call."""


_DEFAULT_LIMIT = DefaultLimit(16)


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Each field means what it does in the HTTP API. None takes the default of model or server."""

    model: str | None = None  # the name of an adapter
    n: int = 1
    max_tokens: int | None = _DEFAULT_LIMIT  # None is the rest of the context
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None  # likewise for the prompt's tokens
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_loops: int | None = None
    max_loops: int | None = None
    exit_threshold: float | None = None
    exit_from: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    response_format: type | Mapping[str, Any] | None = None  # also a Pydantic class or a schema
    structured_outputs: Mapping[str, Any] | None = None
