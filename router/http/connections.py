"""Clients' connections, with limits on their number, their idle time and their headers."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from itertools import takewhile

import httptools
import msgspec
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from router.counters import Resource, SharedCounters
from router.errors import ApiError
from router.settings import RouterSettings

RecordRefusal = Callable[[int], str]  # takes the status, and returns the id that it was logged with

_FILES_KEPT = 64  # for the router's own use, beside a quarter of all for its links to workers
_MIN_IDLE_S = 0.5  # a connection that is idle for less may be about to send, so it is kept
_MIN_SURPLUS_S = 0.1  # the time that one past the limit is sure to have for sending its request
_CLOSE_S = 0.01  # the time for a last reply to leave, since TLS would wait long for the client
_LIVENESS_PROBE = b"GET /health/live "  # it is answered past the limit, as a busy server is alive


class ConnectionTable:
    def __init__(
        self, settings: RouterSettings, record_refusal: RecordRefusal, counters: SharedCounters
    ) -> None:
        self.settings, self.record_refusal, self._counters = settings, record_refusal, counters
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # since when no request runs, the oldest first
        self.surplus: dict[Connection, float] = {}  # those past the limit, and since when

    @property
    def is_crowded(self) -> bool:
        """Whether a new connection must stay in the port's queue, as it could not be answered."""
        max_files = _max_files()
        if len(self.surplus) < _max_surplus(max_files) or not self._limit_reached(max_files):
            return False
        return next(iter(self.surplus.values())) > time.monotonic() - _MIN_SURPLUS_S

    @property
    def should_defer(self) -> bool:
        """Whether another router has fewer connections, or at the limit may have an idle one."""
        own = self._counters.own(Resource.CONNECTIONS)
        total = self._counters.total(Resource.CONNECTIONS)
        if total >= self.settings.max_connections:
            return own < total and not self._longest_idle()
        return own > self._counters.least(Resource.CONNECTIONS)

    def publish(self) -> None:
        """Let the other routers see how many connections this one has."""
        held = len(self.open) - len(self.surplus)
        self._counters.add(Resource.CONNECTIONS, held - self._counters.own(Resource.CONNECTIONS))

    def make_room(self) -> ApiError | None:
        """At the limit, end the connection that is idle the longest, or else return a refusal."""
        max_files = _max_files()
        while limit := self._limit_reached(max_files):
            message = f"the limit of {limit} connections is reached; try again later"
            refusal = ApiError(503, message, headers={"Retry-After": "1"})
            if not (oldest := self._longest_idle()):
                if len(self.surplus) >= _max_surplus(max_files):
                    next(iter(self.surplus)).evict(refusal)
                return refusal
            oldest.evict(refusal)
        return None

    def _limit_reached(self, max_files: int) -> int | None:
        """Return the limit that is reached, if any: this router's descriptors, or the server's."""
        own_limit, limit = max(1, max_files * 3 // 4 - _FILES_KEPT), self.settings.max_connections
        if self._counters.own(Resource.CONNECTIONS) >= own_limit:
            return min(own_limit, limit)
        return limit if self._counters.total(Resource.CONNECTIONS) >= limit else None

    def _longest_idle(self) -> "Connection | None":
        latest = time.monotonic() - _MIN_IDLE_S
        rested = takewhile(lambda each: self.idle[each] < latest, self.idle)
        return next((each for each in rested if each.is_flushed and each not in self.surplus), None)


def _max_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _max_surplus(max_files: int) -> int:
    return max(1, max_files // 8)


class Connection(HttpToolsProtocol):
    """A connection exists from the moment of `accept`, so its deadline covers TLS's handshake."""

    def __init__(
        self, table: ConnectionTable, client: socket.socket, config: Config, state: ServerState
    ) -> None:
        super().__init__(config, state, app_state={})
        self._table, self._socket, self._settings = table, client, table.settings
        self._refusal, self._is_refused = table.make_room(), False
        self._deadline: asyncio.TimerHandle | None = None
        self._allowance = self._settings.max_header_bytes  # until the parser must deliver something
        table.open.add(self)
        if self._refusal:
            table.surplus[self] = time.monotonic()
        table.publish()
        self._begin_idling(self._settings.header_timeout_s)

    @property
    def is_flushed(self) -> bool:
        return not (self.transport and self.transport.get_write_buffer_size())

    def evict(self, refusal: ApiError) -> None:
        """Make way for another. A client that has had no reply yet gets `refusal` first."""
        if self.cycle or not self.transport or self.transport.is_closing():
            self.drop()
            return
        if not self._is_refused:
            self._refuse(refusal)
        self.forget()
        self.transport.close()
        self.loop.call_later(_CLOSE_S, self.drop)

    def close(self) -> None:
        """End the connection once the rest of its reply has left."""
        if self.transport:
            self.transport.close()
        else:
            self.drop()

    def drop(self) -> None:
        """End the connection at any stage. Its transport then finds the end of the stream."""
        self.forget()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        self._end_idling()
        self._table.open.discard(self)
        self._table.surplus.pop(self, None)
        self._table.publish()

    def connection_lost(self, exc: Exception | None) -> None:
        self.forget()
        super().connection_lost(None)  # after an error, uvicorn would leave its timer running

    def data_received(self, data: bytes) -> None:
        unread = memoryview(data)
        while unread and not self._is_refused:
            if self._refusal and not data.startswith(_LIVENESS_PROBE):
                self._refuse(self._refusal)
            elif not self._allowance:
                limit = self._settings.max_header_bytes
                self._refuse(ApiError(431, f"the headers are over the limit of {limit} bytes"))
            else:
                part, unread = unread[: self._allowance], unread[self._allowance :]
                self._allowance -= len(part)
                self._parse(part)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if (
            self._deadline
            and self._deadline.when() > self.loop.time() + self._settings.header_timeout_s
        ):
            self._begin_idling(self._settings.header_timeout_s)

    def on_headers_complete(self) -> None:
        self._allowance = self._settings.max_header_bytes
        if not self.parser.should_upgrade():
            self._end_idling()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._allowance = self._settings.max_header_bytes
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._allowance = self._settings.max_header_bytes
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and self in self._table.open:
            self._begin_idling(self._settings.keep_alive_s)
        super().on_response_complete()

    def _parse(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade(rest=data[upgrade.args[0] :])
            except httptools.HttpParserError:
                self._refuse(ApiError(400, "the request is not valid HTTP/1.1"))
                return

    def _without_upgrade(self, rest: bytes | memoryview) -> bytes:
        """Return the request to parse again, since its offer has made the parser skip the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(ApiError(405, "this server is not a proxy"))
            return b""
        headers = (b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(headers))
        self.parser = httptools.HttpRequestParser(self)
        return head + rest

    def _refuse(self, error: ApiError) -> None:
        """Answer, and discard the rest. Closing now would reset a client that still sends."""
        self._is_refused = True
        if self.cycle and self.cycle.response_started and not self.cycle.response_complete:
            self.transport.close()  # an answer would land in the middle of that reply
            return
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = msgspec.json.encode(error.body)
        headers = {"content-type": "application/json", "content-length": len(body)}
        headers |= {"connection": "close", "x-request-id": self._table.record_refusal(error.status)}
        lines = (f"{name}: {value}" for name, value in {**headers, **(error.headers or {})}.items())
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"
        self.transport.write("\r\n".join([status, *lines, "", ""]).encode() + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self._begin_idling(self._settings.header_timeout_s)

    def _begin_idling(self, seconds: float) -> None:
        self._end_idling()
        self._table.idle[self] = time.monotonic()
        self._deadline = self.loop.call_later(seconds, self._expire)

    def _end_idling(self) -> None:
        self._table.idle.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _expire(self) -> None:
        if self.is_flushed:
            self.drop()
        else:
            self.transport.close()  # which lets a slow client have the rest of its reply
