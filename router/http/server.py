"""The HTTP server. It runs in the caller's event loop, and the caller decides when it stops."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from router.counters import SharedCounters
from router.http.connections import Connection, ConnectionTable, RecordRefusal
from router.http.listener import Listener
from router.settings import RouterSettings

_GRACE_S = 2  # the time for the last events to reach slow clients
_ACCEPTS_AT_ONCE = 16  # a dropped connection keeps its descriptor until the loop has turned
_ACCEPT_PAUSE_S = 0.1
_DEFER_S = 0.005  # the head start of a router that is better placed for a connection
_POLL_INTERVAL_S = 0.02
_NEVER_S = 10**8  # for uvicorn's timer, since each `Connection` has a deadline of its own


class HttpServer:
    """The server takes only the HTTP protocol from uvicorn.

    It accepts connections itself, since uvicorn learns of one too late to keep to a limit.
    """

    def __init__(
        self,
        listener: Listener,
        settings: RouterSettings,
        record: RecordRefusal,
        counters: SharedCounters,
    ) -> None:
        self._listener, self._table = listener, ConnectionTable(settings, record, counters)
        self._config = uvicorn.Config(
            self._call_app,
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_NEVER_S,
        )
        self._config.load()  # now, since its imports would fail once descriptors have run out
        self._state, self._loop = ServerState(), asyncio.get_running_loop()
        self._counters, self._is_accepting = counters, False
        self._opening: set[asyncio.Task[None]] = set()

    def serve(self, app: ASGIApp) -> None:
        """Accept connections, and from now on give all requests to `app`."""
        self._app = app
        if not self._is_accepting:
            self._is_accepting = True
            self._counters.occupy()
            self._loop.call_soon(self._resume_accepting)

    async def stop(self) -> None:
        self._is_accepting = False
        self._loop.remove_reader(self._listener.socket.fileno())
        deadline = self._loop.time() + _GRACE_S
        while self._table.open or self._state.tasks:
            for connection in list(self._table.idle):
                connection.close()
            if self._loop.time() > deadline:
                for connection in list(self._table.open):
                    connection.transport.abort()  # its request sees an ordinary client disconnect
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def _resume_accepting(self) -> None:
        if self._is_accepting:
            self._loop.add_reader(self._listener.socket.fileno(), self._accept)
            self._accept(is_overdue=True)

    def _pause_accepting(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.socket.fileno())
        self._loop.call_later(seconds, self._resume_accepting)

    def _accept(self, is_overdue: bool = False) -> None:
        """Take waiting connections. All routers wake for each, and the emptiest goes first."""
        for _ in range(_ACCEPTS_AT_ONCE):
            if self._table.is_crowded or (self._table.should_defer and not is_overdue):
                self._pause_accepting(_DEFER_S)
                return
            try:
                client, _ = self._listener.socket.accept()
            except BlockingIOError:
                return
            except OSError:  # the host is short of descriptors or memory, so clients have to wait
                self._pause_accepting(_ACCEPT_PAUSE_S)
                return
            connection = Connection(self._table, client, self._config, self._state)
            self._opening.add(task := asyncio.create_task(self._open(connection, client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        try:
            tls = self._listener.tls
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=tls)
        except OSError:  # the client has left, or has failed the handshake
            connection.forget()
            client.close()
