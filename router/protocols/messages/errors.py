"""Errors in the shape and the words that Anthropic's clients look for."""

from router.errors import ApiError, ContextLengthError
from router.text.conversation import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = _too_long(error) if isinstance(error, ContextLengthError) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _too_long(error: ContextLengthError) -> str:
    limit, tokens = error.limit, error.tokens
    if tokens is None:
        return f"prompt is too long: at least {limit + 1} tokens > {limit} maximum"
    if tokens >= limit:  # one token has to be left for the reply
        return f"prompt is too long: {tokens} tokens > {limit - (tokens == limit)} maximum"
    return (
        f"input length and `max_tokens` exceed context limit: {tokens} + {error.max_tokens} > "
        f"{limit}, decrease input length or `max_tokens` and try again"
    )
