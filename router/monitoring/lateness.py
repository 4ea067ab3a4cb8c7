"""Measures for how much of its time a router's event loop is behind."""

import asyncio
import time
from collections.abc import Callable

_INTERVAL_S = 0.05
_LATE_S = 0.003  # a timer of an idle loop is late by up to a millisecond


class Lateness:
    def __init__(self) -> None:
        self.behind_s = self.active_s = 0.0

    async def watch(self, has_requests: Callable[[], bool]) -> None:
        """Count each interval that ends late, whether the loop was busy or lacked a core."""
        while True:
            began = time.monotonic()
            await asyncio.sleep(_INTERVAL_S)
            is_late = (seconds := time.monotonic() - began) > _INTERVAL_S + _LATE_S
            self.behind_s += seconds * is_late
            self.active_s += seconds * (is_late or has_requests())
