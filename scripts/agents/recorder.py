"""An agent's only way out of its namespace: a proxy that changes nothing and records everything."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support.serving.hosts import Host

_ADDRESS = "127.0.0.1", 8000  # as in the recipes
_TOO_LONG = b"context_length_exceeded|prompt is too long|exceed context limit"
_MOST_REQUESTS = 60  # a model that gets no clue repeats its call for ever
_OF_ONE_HOP = {"connection", "keep-alive", "transfer-encoding"}


@dataclass
class Exchange:
    method: str
    path: str
    request: str
    status: int = 0
    reply: bytes = b""

    @property
    def is_too_long(self) -> bool:
        return re.search(_TOO_LONG, self.reply) is not None

    @property
    def cached_tokens(self) -> int:
        return self._count("cached_tokens", "cache_read_input_tokens")

    @property
    def prompt_tokens(self) -> int:
        return self._count("prompt_tokens", "input_tokens") + self._count("cache_read_input_tokens")

    def _count(self, *names: str) -> int:
        """Read the reply's usage, in any of the three APIs."""
        counts = re.findall(rf'"(?:{"|".join(names)})":(\d+)'.encode(), self.reply)
        return int(counts[-1]) if counts else 0


@contextmanager
def record(host: Host, url: str) -> Iterator[list[Exchange]]:
    """Listen on the host's loopback, and pass each request to the server at `url`."""
    exchanges: list[Exchange] = []
    server = httpx.URL(url)

    class Handler(BaseHTTPRequestHandler):
        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            exchanges.append(exchange := Exchange(self.command, self.path, body.decode()))
            if len(exchanges) > _MOST_REQUESTS:
                exchange.status, exchange.reply = 400, b"the agent is going round in circles"
                self.send_error(exchange.status, exchange.reply.decode())
                return
            target = server.copy_with(raw_path=self.path.encode())
            fields = {"headers": self.headers.items(), "content": body}
            with client.stream(self.command, target, **fields) as response:
                exchange.status = response.status_code
                with suppress(ConnectionError):  # an agent may leave before the reply ends
                    self.send_response_only(response.status_code)
                    for name, value in response.headers.items():
                        if name not in _OF_ONE_HOP:
                            self.send_header(name, value)
                    self.end_headers()
                    for chunk in response.iter_raw():
                        exchange.reply += chunk
                        self.wfile.write(chunk)

        do_GET = do_HEAD = do_POST = do_DELETE = forward

    with host.entered():
        proxy = ThreadingHTTPServer(_ADDRESS, Handler)
    with httpx.Client(timeout=None, trust_env=False) as client, proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield exchanges
        finally:
            proxy.shutdown()
