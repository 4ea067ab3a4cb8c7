"""Errors as clients see them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

STARTING = "the cluster is still starting"
ABORTED = "the request was aborted, since the cluster was paused"
_MAX_LISTED = 16  # of the models that are served
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def add_place(self, place: str) -> None:
        self.args = (f"{place}: {self}",)

    @property
    def body(self) -> dict[str, Any]:
        default = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, default)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def refusal(message: str) -> ApiError:
    """Build a 400 from a message that begins with a place in the body, such as `tools.0: ...`."""
    return ApiError(400, message, re.split("[.:]", message)[0])


def unknown_model(name: str, served: Sequence[str]) -> ApiError:
    others = ", ".join(map(repr, served[:_MAX_LISTED])) + ", ..." * (len(served) > _MAX_LISTED)
    message = f"the model {name[:200]!r} does not exist; this server has {others}"
    return ApiError(404, message, "model", "model_not_found")


def overloaded(problem: str) -> ApiError:
    message, headers = f"{problem}; try again later", {"Retry-After": "1"}
    return ApiError(429, message, code="rate_limit_exceeded", headers=headers)


class ContextLengthError(ApiError):
    """Libraries know this error by its first words, and then shorten their history."""

    def __init__(self, limit: int, tokens: int | None, max_tokens: int | None, param: str) -> None:
        """`tokens` is None for a prompt that was too long to be counted."""
        self.limit, self.tokens, self.max_tokens = limit, tokens, max_tokens
        rest = "leaves no room" if max_tokens is None else f"max_tokens is {max_tokens}"
        sizes = "has more" if tokens is None else f"has {tokens} tokens and {rest}"
        message = f"This model's maximum context length is {limit} tokens, but the prompt {sizes}"
        super().__init__(400, message, param, "context_length_exceeded")

    def add_place(self, place: str) -> None:
        self.args = (f"{self} ({place})",)
