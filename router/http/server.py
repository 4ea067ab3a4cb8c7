"""The HTTP server. It runs in the caller's event loop, and the caller decides when it stops."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from router.http.connections import Connection, ConnectionTable, RecordRefusal
from router.http.listener import Listener
from router.settings import RouterSettings
from router.usage import Usage

_GRACE_S = 2  # the time for the last events to reach slow clients
_ACCEPTS_AT_ONCE = 16  # a dropped connection keeps its descriptor until the loop has turned
_ACCEPT_PAUSE_S = 0.1
_DEFER_S = 0.005  # the head start of a router that is better placed for a connection


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class HttpServer:
    """An HTTP server starts serving as soon as it is constructed.

    It accepts connections itself, since uvicorn learns of one too late to keep to a limit.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: Listener,
        settings: RouterSettings,
        record: RecordRefusal,
        usage: Usage,
    ) -> None:
        self._listener, self._table = listener, ConnectionTable(settings, record, usage)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=round(settings.keep_alive_s)
            + 1,  # after a connection's own deadline
        )
        self._server, self._loop = _Uvicorn(config), asyncio.get_running_loop()
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        self._opening: set[asyncio.Task[None]] = set()
        self._loop.call_soon(self._resume_accepting)

    async def stop(self) -> None:
        self._server.should_exit = True
        self._loop.remove_reader(self._listener.socket.fileno())
        await asyncio.wait([self._serving], timeout=_GRACE_S)
        # A request that is still open sees this as an ordinary client disconnect.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving

    def _resume_accepting(self) -> None:
        if not self._server.should_exit:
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
            config, state = self._server.config, self._server.server_state
            connection = Connection(
                self._table, client, config=config, server_state=state, app_state={}
            )
            self._opening.add(task := asyncio.create_task(self._open(connection, client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        try:
            tls = self._listener.tls
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=tls)
        except OSError:  # the client has left, or has failed the handshake
            connection.forget()
            client.close()
