"""Moves workers between prefill and decode, when the measured load says that this would pay.

Each role is taken for a queue, whose delay grows as `u / (1 - u)` with its use `u`. The ratio is
chosen with which the same number of sequences would be served fastest.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from pd.control.balance.pressure import Period, Pressure, RoleLoad
from pd.control.members import Members
from pd.control.scaling import Scaler
from router.supervision import Role, Scale, WorkerState

log = logging.getLogger(__name__)

_WINDOW_S = 2.0
_WINDOWS = 4  # in a row that must all call for a move
_WINDOWS_TO_UNDO = 10  # for a move against the last one, while that is recent
_RECENT_S = 60
_MIN_GAIN = 1.07
_MARGIN = 1.3  # on the use of a role that gives up workers, since a few seconds measure it roughly
_MAX_USE = 0.97  # a role that is always busy counts as this much in use
_HALVINGS = 20


def best_prefill_count(period: Period) -> int:
    """Return the number of prefill workers to have, which is the present one unless a move pays."""
    prefill, decode = period.loads[Role.PREFILL], period.loads[Role.DECODE]
    held = prefill.behind_importers  # these wait for the decode workers
    prefill = prefill._replace(sequences=prefill.sequences - held)
    decode = decode._replace(sequences=decode.sequences + held)
    present, workers = round(prefill.workers), round(prefill.workers + decode.workers)
    if not (0 < present < workers and prefill.sequences + decode.sequences):
        return present
    gains = {n: _speed_up((prefill, n), (decode, workers - n)) for n in range(1, workers)}
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] >= _MIN_GAIN else present


def _speed_up(*roles: tuple[RoleLoad, int]) -> float:
    """Return by how much the rate would grow with these numbers of workers, by bisection."""
    present = sum(load.sequences for load, _ in roles)
    low, high = 0.0, float(sum(workers for _, workers in roles))
    for _ in range(_HALVINGS):
        rate = (low + high) / 2
        fits = sum(_sequences(load, workers, rate) for load, workers in roles) <= present
        low, high = (rate, high) if fits else (low, rate)
    return low


def _sequences(load: RoleLoad, workers: int, rate: float) -> float:
    """Predict a role's sequences with so many workers, at this multiple of the present rate."""
    use = min(max(load.used / load.workers, 1 - _MAX_USE), _MAX_USE)
    margin = _MARGIN if workers < round(load.workers) else 1
    if (then := margin * rate * use * load.workers / workers) >= 1:
        return float("inf")
    growth = (then / (1 - then)) / (use / (1 - use))
    return rate * (load.unhindered + max(0, load.sequences - load.unhindered) * growth)


class AutoRoles:
    def __init__(
        self,
        members: Members,
        pressure: Pressure,
        scaler: Scaler,
        make: Callable[[Scale], Awaitable[object]],
    ) -> None:
        self._members, self._pressure, self._scaler, self._make = members, pressure, scaler, make
        self._last_step, self._moved_at = 0, 0.0

    async def run(self) -> None:
        streak, shape = 0, self._shape()  # the windows in a row, negative if for fewer prefills
        while True:
            await asyncio.sleep(_WINDOW_S)
            shape, before = self._shape(), shape
            step = self._step(_WINDOW_S) if shape and shape == before else 0
            streak = (streak if streak * step > 0 else 0) + (step > 0) - (step < 0)
            undoes = step * self._last_step < 0 and time.monotonic() < self._moved_at + _RECENT_S
            if abs(streak) >= (_WINDOWS_TO_UNDO if undoes else _WINDOWS):
                await self._move(self._step(_WINDOWS * _WINDOW_S))
                streak = 0

    def _shape(self) -> dict[str, Role] | None:
        """Return the workers' roles, or None while any is missing or the cluster is changing."""
        workers = self._members.workers.values()
        if self._scaler.is_busy or any(each.state is not WorkerState.READY for each in workers):
            return None
        return {each.id: each.role for each in workers}

    def _step(self, seconds: float) -> int:
        wanted = best_prefill_count(self._pressure.period(seconds))
        return wanted - self._scaler.counts[Role.PREFILL]

    async def _move(self, step: int) -> None:
        if step:
            counts = self._scaler.counts
            prefill, decode = counts[Role.PREFILL] + step, counts[Role.DECODE] - step
            log.warning("the load calls for %d prefill and %d decode workers", prefill, decode)
            await self._make(Scale({Role.PREFILL: prefill, Role.DECODE: decode}))
            self._last_step, self._moved_at = step, time.monotonic()
