"""A worker's channel to all routers."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from router import messages
from stage.api import Output
from transport.channel import Channel
from transport.keys import CurveKeys

_ADDRESS_CHECK_S = 0.5


class RouterLinks:
    def __init__(self, name: str, address: str, keys: CurveKeys | None) -> None:
        self.channel = Channel(name, messages.CODEC, keys)
        self.address = self.channel.bind(address)
        self._subscribed: list[str] = []
        self._ended: set[str] = set()
        self._epoch = 0  # as the routers have been told it
        self._next_address_check = 0.0

    def receive(self) -> Iterator[tuple[str, object]]:
        """Yield each (router, message), but not the last words of a router that has ended."""
        if (now := time.monotonic()) > self._next_address_check:
            self._next_address_check = now + _ADDRESS_CHECK_S
            with suppress(OSError):  # a router reports it if it cannot connect
                self.channel.restore_address()
        for router, message in self.channel.receive():
            if router not in self._ended:
                yield router, message

    def subscribe(self, router: str, cached: Iterable[bytes], offloaded: Iterable[bytes]) -> None:
        self._subscribed.append(router)
        in_pool, in_host = dict.fromkeys(cached, True), dict.fromkeys(offloaded, True)
        self.channel.send(router, messages.StepReport([], in_pool, self._epoch, in_host))

    def forget(self, router: str) -> None:
        self._ended.add(router)
        self._subscribed = [other for other in self._subscribed if other != router]

    def report(self, step: messages.StepReport) -> None:
        """Send each router one message, with its own outputs and all the news of the cache."""
        has_news = step.cache_events or step.host_events or step.epoch != self._epoch
        if not (step.outputs or has_news):
            return
        self._epoch = step.epoch
        shares: dict[str, list[Output]] = {router: [] for router in self._subscribed}
        for output in step.outputs:
            if (share := shares.get(messages.router_of(output.request_id))) is not None:
                share.append(output)
        for router, share in shares.items():
            if share or has_news:
                self.channel.send(router, replace(step, outputs=share))
