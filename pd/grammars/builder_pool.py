"""The processes that build grammars for the router, so that a hostile one harms only itself."""

import asyncio
import heapq
import logging
import os
import signal
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

import msgspec

from pd.host.resources import cpu_seconds
from router.errors import ApiError, refusal
from router.text.grammars.spec import GrammarSpec

log = logging.getLogger(__name__)

_PROCESSES = 2  # so that one slow grammar does not hold up the next
_MAX_ANSWER_BYTES = 2**28
_BYTES_PER_S = 1000  # a spec queues as if it had arrived a second later for each of these
_TICK_S = 0.25
_FROZEN_TICKS = 20  # a builder is frozen once it has used no CPU for this many in a row
_GRACE_S = 0.25  # a cancelled build may go on this long, which costs less than a new process


class _LostError(Exception):
    """A builder has frozen or ended, and its grammar is not known to be the cause."""


class BuilderPool:
    """A process starts when it is first needed, and again when it is lost.

    All end with the router.
    """

    def __init__(self, command: Sequence[str], timeout_s: float, niceness: int) -> None:
        self._command, self._timeout_s, self._niceness = command, timeout_s, niceness
        self._idle: list[Process] = []
        self._permits = _PROCESSES
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._arrivals = count()

    async def build(self, spec: bytes) -> bytes:
        """Return a builder's answer. If that builder is lost, a new one tries once more."""
        async with self._permit(rank=time.monotonic() + len(spec) / _BYTES_PER_S):
            self._idle = [process for process in self._idle if process.returncode is None]
            try:
                return await self._ask(
                    self._idle.pop() if self._idle else await self._start(), spec
                )
            except _LostError as error:
                log.warning("%s, so it is replaced", error)
            while self._idle:  # they may have met the same fate
                _kill(self._idle.pop())
            try:
                return await self._ask(await self._start(), spec)
            except _LostError as error:
                raise ApiError(500, str(error)) from None

    @asynccontextmanager
    async def _permit(self, rank: float) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), granted))
        self._grant_permits()
        try:
            await granted
            yield
        finally:
            self._permits += not granted.cancelled()
            self._grant_permits()

    def _grant_permits(self) -> None:
        while self._permits and self._waiting:
            if not (granted := heapq.heappop(self._waiting)[-1]).cancelled():
                self._permits -= 1
                granted.set_result(None)

    async def _start(self) -> Process:
        process = await asyncio.create_subprocess_exec(
            *self._command, stdin=PIPE, stdout=PIPE, limit=_MAX_ANSWER_BYTES
        )
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + self._niceness)
        return process

    async def _ask(self, process: Process, spec: bytes) -> bytes:
        exchange = asyncio.create_task(self._exchange(process, spec))
        try:
            await _wait_unless_frozen(exchange, process.pid)
            return exchange.result()
        except asyncio.CancelledError:
            await asyncio.wait([exchange], timeout=_GRACE_S)
            raise
        finally:
            if exchange.done() and not exchange.cancelled() and not exchange.exception():
                self._idle.append(process)
            else:
                exchange.cancel()
                _kill(process)

    async def _exchange(self, process: Process, spec: bytes) -> bytes:
        assert process.stdin and process.stdout
        with suppress(RuntimeError, ConnectionError):  # it has ended, and its status tells why
            process.stdin.write(spec + b"\n")
            if (line := await process.stdout.readline()).endswith(b"\n"):
                return line
        status, place = await process.wait(), msgspec.json.decode(spec, type=GrammarSpec).place
        if status == -signal.SIGPROF:
            raise refusal(f"{place}: it takes over the limit of {self._timeout_s:g} s to compile")
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            raise refusal(f"{place}: its rules or references are nested too deeply")
        raise _LostError(f"the process that builds grammars ended with status {status}")


async def _wait_unless_frozen(exchange: asyncio.Task[bytes], pid: int) -> None:
    """Count in ticks and by CPU time, so that neither a pause nor a busy host blames a builder."""
    cpu_s, idle_ticks = None, 0
    while not (await asyncio.wait([exchange], timeout=_TICK_S))[0]:
        before, cpu_s = cpu_s, cpu_seconds(pid)
        idle_ticks = idle_ticks + 1 if cpu_s == before else 0
        if idle_ticks == _FROZEN_TICKS:
            seconds = _FROZEN_TICKS * _TICK_S
            raise _LostError(f"the process that builds grammars has been frozen for {seconds:g} s")


def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
