"""The HTTP server. It runs in the caller's event loop, and the caller decides when it stops."""

import asyncio
import errno
import resource
import socket
from contextlib import AbstractContextManager, nullcontext
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI

from router.settings import RouterSettings
from stage.api import SetupError

_GRACE_S = 2  # the time for the last events to reach slow clients
_KEEP_ALIVE_S = 75  # longer than clients keep idle connections, so they never reuse a closing one


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError means that the name cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            problem = f"port {port} on {host} is already in use; free it or pass another --port"
        else:
            problem = f"cannot listen on {host}, port {port}: {error}; check --host and --port"
        raise SetupError(problem) from None


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class HttpServer:
    """An HTTP server starts serving as soon as it is constructed."""

    def __init__(self, app: FastAPI, settings: RouterSettings) -> None:
        listener = listen(host := settings.host, settings.port)
        # The kernel ends a connection whose client has vanished, or has stopped reading.
        milliseconds = round(settings.send_timeout_s * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self.is_local = ip_address(listener.getsockname()[0]).is_loopback
        # Every waiting request holds a connection, and the usual soft limit is 1,024.
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self.port: int = listener.getsockname()[1]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        config = uvicorn.Config(
            app, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=_KEEP_ALIVE_S
        )
        self._server = _Uvicorn(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_GRACE_S)
        # A request that is still open sees this as an ordinary client disconnect.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving
