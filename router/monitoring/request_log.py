"""An id, a count and a line in the log for each HTTP request. No line holds a request's text."""

import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from email.utils import formatdate
from typing import Any

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.protocols.input_processor import ParsedRequest
from stage.api import FinishReason

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(rb"[ -~]{1,200}")
_CLIENT_LEFT = 499  # nginx's status for a request that was never answered
_OTHER_ROUTE = "other"  # so that clients cannot add labels to a metric
_POLLED = frozenset({"/health", "/health/live", "/metrics", "/internal/status"})


class RequestLog:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, int]] = Counter()  # by route and status
        # This gets the headers of each request for text, once that has ended.
        self.trace: Callable[[Headers, ParsedRequest], None] | None = None

    def wrap(self, app: ASGIApp, routes: Sequence[Route]) -> ASGIApp:
        """Return `app` with logging, and with a date and `request.state.request_id` in replies."""
        paths = {route.path_format for route in routes}

        def find_route(path: str) -> str:
            matching = (route.path_format for route in routes if route.path_regex.match(path))
            return path if path in paths else next(matching, _OTHER_ROUTE)

        async def logged(scope: Scope, receive: Receive, send: Send) -> None:
            began, state, status = time.monotonic(), scope["state"], _CLIENT_LEFT
            state["send_body"] = send  # no middleware changes a body, so a token need not pass any
            state["request_id"] = request_id = _take_or_make_id(scope["headers"])

            def send_with_id(message: Message) -> Any:
                nonlocal status
                if message["type"] == "http.response.start":
                    status, date = message["status"], formatdate(usegmt=True)
                    added = (b"date", date.encode()), (b"x-request-id", request_id.encode())
                    message["headers"] = [*message.get("headers", ()), *added]
                return send(message)

            try:
                await app(scope, receive, send_with_id)
            finally:
                del state["send_body"]  # which refers back to the scope
                route, parsed = find_route(scope["path"]), state.pop("parsed", None)
                client = scope["client"] and scope["client"][0]
                tenant = {"tenant": state["tenant"]} if state.get("tenant") else {}
                fields = {"method": scope["method"], "client": client} | tenant | _describe(parsed)
                self._record(request_id, route, status, duration_s=_since(began), **fields)
                if parsed and self.trace:
                    self.trace(Headers(scope=scope), parsed)

        return logged

    def record_refusal(self, status: int) -> str:
        """Record a request that was refused before its headers were read, and return its id."""
        self._record(request_id := _take_or_make_id(()), _OTHER_ROUTE, status)
        return request_id

    def _record(self, request_id: str, route: str, status: int, **more: object) -> None:
        self.counts[route, status] += 1
        fields = {"request_id": request_id, "route": route, "status": status} | more
        log.log(
            logging.DEBUG if route in _POLLED else logging.INFO, "request", extra={"fields": fields}
        )


def _take_or_make_id(headers: Iterable[tuple[bytes, bytes]]) -> str:
    given = next((value for name, value in headers if name == b"x-request-id"), b"")
    return given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(16)


def _since(began: float, until: float | None = None) -> float:
    return round((until or time.monotonic()) - began, 4)


def _describe(parsed: ParsedRequest | None) -> dict[str, object]:
    """Sum up a request's choices. The times are those of the first."""
    if not parsed:
        return {}
    choices, timeline = parsed.generations, parsed.generations[0].timeline
    leaders = parsed.leaders
    pairs = [choice.pair for choice in choices if choice.pair]
    loaded = Counter[str]()
    for leader in leaders:
        loaded.update(leader.prefill_stats.loaded_tokens._asdict())
    fields: dict[str, object] = {
        "reply_id": parsed.id,
        "prompt_tokens": parsed.prompt_tokens,
        "cached_tokens": sum(leader.prefill_stats.cached_tokens for leader in leaders),
        **{f"loaded_tokens_{source}": tokens for source, tokens in loaded.items() if tokens},
        "completion_tokens": parsed.completion_tokens,
        "finish_reason": _join(choice.finish_reason or FinishReason.ABORT for choice in choices),
        "prefill": _join(pair.prefill.id for pair in pairs),
        "decode": _join(pair.decode.id for pair in pairs),
        "resumes": sum(choice.resumes for choice in choices),
    }
    if timeline.first_token:
        fields["queue_s"] = _since(timeline.arrived, timeline.started)
        fields["first_token_s"] = _since(timeline.arrived, timeline.first_token)
    return fields


def _join(names: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(names))
