"""A worker's watchdog, which sends heartbeats only while the worker's loops make progress.

The supervisor notices a silent process. The watchdog notices a stuck loop in a live process.
"""

import faulthandler
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pd.worker.messages import HEARTBEAT_INTERVAL_S, SUPERVISOR, start_timeout_s
from pd.worker.spec import SUPERVISOR_LOST_STATUS
from router.supervision import FatalError, Heartbeat
from transport.channel import Channel


@dataclass
class WatchedLoop:
    """A thread's loop is stuck if it uses no CPU, or if a step outlasts what its work explains."""

    name: str
    iterations: Callable[[], int]
    cpu_s: Callable[[], float]
    max_step_s: Callable[[], float]  # the longest time that the current step's work can explain
    awaits_ranks: Callable[[], bool] = bool  # whether it is inside a collective
    _last: tuple[int, float] = (0, 0.0)
    _in_step_s: float = 0.0
    _blocked_s: float = 0.0

    @classmethod
    def of(
        cls,
        thread: threading.Thread,
        iterations: Callable[[], int],
        max_step_s: Callable[[], float],
        awaits_ranks: Callable[[], bool] = bool,
    ) -> Self:
        assert thread.ident is not None
        clock = time.pthread_getcpuclockid(thread.ident)

        def cpu_s() -> float:
            try:
                return time.clock_gettime(clock)
            except OSError:  # the thread has ended
                return 0.0

        return cls(thread.name, iterations, cpu_s, max_step_s, awaits_ranks)

    def check(self, timeout_s: float) -> str | None:
        """Return why the loop is stuck, or None."""
        # Time is counted in calls, so a pause of the whole host counts as one interval.
        (iterations, cpu_s), self._last = self._last, (self.iterations(), self.cpu_s())
        advanced, computed = self._last[0] != iterations, self._last[1] != cpu_s
        # Another rank may be computing, and the supervisor names one that is frozen.
        if self.awaits_ranks():
            computed, timeout_s = True, 2 * timeout_s
        self._in_step_s = 0 if advanced else self._in_step_s + HEARTBEAT_INTERVAL_S
        self._blocked_s = 0 if advanced or computed else self._blocked_s + HEARTBEAT_INTERVAL_S
        if self._blocked_s >= timeout_s:
            return f"its {self.name} loop has been blocked for {self._blocked_s:g} s"
        if self._in_step_s >= timeout_s and self._in_step_s > self.max_step_s():
            return f"its {self.name} loop has been in one step for {self._in_step_s:g} s"
        return None


class Watchdog(threading.Thread):
    def __init__(self, channel: Channel, timeout_s: float, is_cut_off: Callable[[], bool]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._channel, self._timeout_s, self._is_cut_off = channel, timeout_s, is_cut_off
        loading = WatchedLoop.of(threading.current_thread(), lambda: 0, lambda: math.inf)
        self._watched = [(loading, start_timeout_s(timeout_s))]

    def watch(self, loops: list[WatchedLoop]) -> None:
        """Watch the warm worker's loops. Until then, the loading thread only has to use CPU."""
        self._watched = [(loop, self._timeout_s) for loop in loops]

    def run(self) -> None:
        while not (reasons := [r for loop, limit in self._watched if (r := loop.check(limit))]):
            if self._is_cut_off():  # only the launcher can be told, through the exit status
                os._exit(SUPERVISOR_LOST_STATUS)
            self._channel.send(SUPERVISOR, Heartbeat())
            time.sleep(HEARTBEAT_INTERVAL_S)
        faulthandler.dump_traceback()  # shows in the log where the loop is stuck
        self._channel.send(SUPERVISOR, FatalError(reasons[0]))
        threading.Event().wait()  # returning could close the channel before the error is sent
