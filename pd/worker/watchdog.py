"""A worker's heartbeat, which vouches for the progress of its loops and not just for a live thread.

The router notices a process that sends no beats. This thread notices a loop that has stopped in a
process that still runs.
"""

import faulthandler
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pd.worker.spec import ROUTER_LOST_STATUS
from router.messages import HEARTBEAT_INTERVAL_S, ROUTER, FatalError, Heartbeat, start_timeout_s
from transport.channel import Channel


@dataclass
class WatchedLoop:
    """A long turn is honest for as long as it keeps computing and its work can explain it."""

    name: str
    turns: Callable[[], int]
    cpu_s: Callable[[], float]
    longest_s: Callable[[], float]  # that the work of its present turn can explain
    _last: tuple[int, float] = (0, 0.0)
    _in_turn_s: float = 0.0
    _asleep_s: float = 0.0

    @classmethod
    def of(
        cls, thread: threading.Thread, turns: Callable[[], int], longest_s: Callable[[], float]
    ) -> Self:
        assert thread.ident is not None
        clock = time.pthread_getcpuclockid(thread.ident)

        def cpu_s() -> float:
            try:
                return time.clock_gettime(clock)
            except OSError:  # the thread has ended
                return 0.0

        return cls(thread.name, turns, cpu_s, longest_s)

    def check(self, timeout_s: float) -> str | None:
        """Why it is stuck. Time is counted in calls, so a pause of the whole host counts once."""
        (turns, cpu_s), self._last = self._last, (self.turns(), self.cpu_s())
        has_turned, has_computed = self._last[0] != turns, self._last[1] != cpu_s
        self._in_turn_s = 0 if has_turned else self._in_turn_s + HEARTBEAT_INTERVAL_S
        self._asleep_s = 0 if has_turned or has_computed else self._asleep_s + HEARTBEAT_INTERVAL_S
        if self._asleep_s >= timeout_s:
            return f"its {self.name} loop has been blocked for {self._asleep_s:g} s"
        if self._in_turn_s >= timeout_s and self._in_turn_s > self.longest_s():
            return f"its {self.name} loop has been in one step for {self._in_turn_s:g} s"
        return None


class Watchdog(threading.Thread):
    def __init__(self, channel: Channel, timeout_s: float, is_cut_off: Callable[[], bool]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._channel, self._timeout_s, self._is_cut_off = channel, timeout_s, is_cut_off
        loading = WatchedLoop.of(threading.current_thread(), lambda: 0, lambda: math.inf)
        self._watched = [(loading, start_timeout_s(timeout_s))]

    def watch(self, loops: list[WatchedLoop]) -> None:
        """Once the worker is warm. Until then, the thread that made this only has to compute."""
        self._watched = [(loop, self._timeout_s) for loop in loops]

    def run(self) -> None:
        while not (reasons := [r for loop, limit in self._watched if (r := loop.check(limit))]):
            if self._is_cut_off():  # so only its launcher can be told
                os._exit(ROUTER_LOST_STATUS)
            self._channel.send(ROUTER, Heartbeat())
            time.sleep(HEARTBEAT_INTERVAL_S)
        faulthandler.dump_traceback()  # where it is stuck, for the log
        self._channel.send(ROUTER, FatalError(reasons[0]))
        threading.Event().wait()  # to end would close the channel, perhaps before that is sent
