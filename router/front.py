"""A router's side of the port."""

from starlette.types import ASGIApp, Receive, Scope, Send

from router.app import create_loading_app
from router.http.listener import Listener
from router.http.server import HttpServer
from router.monitoring.request_log import RequestLog
from router.settings import RouterSettings
from router.usage import Usage


class Front:
    """The front can answer probes before the router has loaded the model."""

    def __init__(self, settings: RouterSettings, listener: Listener, usage: Usage) -> None:
        self.request_log = RequestLog()
        self._options = listener, settings, self.request_log.record_refusal, usage
        self._app = create_loading_app(settings, self.request_log)
        self._server: HttpServer | None = None

    def start(self, app: ASGIApp | None = None) -> None:
        """Accept connections. From now on, `app` gets all requests, if it is given."""
        self._app = app or self._app
        self._server = self._server or HttpServer(self._call, *self._options)

    async def stop(self) -> None:
        if self._server:
            await self._server.stop()

    async def _call(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
