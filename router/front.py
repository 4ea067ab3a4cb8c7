"""The port, which answers from the first moment of a start."""

import asyncio
import logging
from contextlib import ExitStack

from starlette.types import ASGIApp

from router.app import create_loading_app
from router.http.listener import Listener
from router.http.server import HttpServer, serve_in_thread
from router.monitoring.request_log import RequestLog
from router.settings import RouterSettings

log = logging.getLogger(__name__)


class Front:
    """The front holds the port, and answers probes from a thread until the router takes over."""

    def __init__(self, settings: RouterSettings) -> None:
        self.listener, self.request_log = Listener(settings), RequestLog()
        if not (self.listener.is_local or settings.api_key):
            log.warning(
                "listening on %s with no API key, so anyone who can reach it can use it; "
                "set --api-key or PDLOOP_API_KEY",
                settings.host,
            )
        self._options = self.listener, settings, self.request_log.record_refusal
        self._loading = ExitStack()
        app = create_loading_app(settings, self.request_log)
        self._loading.enter_context(serve_in_thread(app, *self._options))

    async def take_over(self, app: ASGIApp) -> HttpServer:
        await asyncio.to_thread(self._loading.close)
        return HttpServer(app, *self._options)

    def close(self) -> None:
        self._loading.close()
        self.listener.close()
