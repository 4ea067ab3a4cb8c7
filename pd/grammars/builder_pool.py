"""The processes that build grammars for the router, so that a hostile one harms only itself."""

import asyncio
import heapq
import logging
import os
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import cast

import msgspec

from pd.host.child import ChildProcess
from pd.host.resources import cpu_seconds
from router.errors import ApiError, refusal
from router.text.grammars.spec import GrammarSpec
from transport.codec import Codec
from transport.link import Link

log = logging.getLogger(__name__)

_PROCESSES = 2  # so that one slow grammar does not hold up the next
_BYTES_PER_S = 1000  # a spec queues as if it had arrived a second later for each of these
_TICK_S = 0.25
_FROZEN_TICKS = 20  # a builder is frozen once it has used no CPU for this many in a row
_GRACE_S = 0.25  # a cancelled build may go on this long, which costs less than a new process


class BuilderSpec(msgspec.Struct):
    folder: str
    timeout_s: float


class BuiltGrammar(msgspec.Struct):
    text: str  # the grammar, or else why it is refused
    is_refused: bool = False


CODEC = Codec(1, bytes, BuiltGrammar)  # a builder is sent the JSON of a `GrammarSpec`


@dataclass
class _BuilderProcess:
    """A builder has one request at a time, and is killed if its answer is not awaited."""

    child: ChildProcess
    link: Link

    def kill(self) -> None:
        self.child.kill()
        self.link.close()


class _LostError(Exception):
    """A builder has frozen or ended, and its grammar is not known to be the cause."""


class BuilderPool:
    """A pool starts a builder when one is needed or lost. All end with the router."""

    def __init__(self, spec: BuilderSpec, niceness: int) -> None:
        self._spec, self._niceness = spec, niceness
        self._idle: list[_BuilderProcess] = []
        self._permits = _PROCESSES
        # Each tenant has a heap. They take turns, so the one that was served last stands last.
        self._waiting: dict[str, list[tuple[float, int, asyncio.Future[None]]]] = {}
        self._arrivals = count()

    async def build(self, spec: bytes, tenant: str) -> BuiltGrammar:
        """Return a builder's answer. If that builder is lost, a new one tries once more."""
        async with self._permit(tenant, rank=time.monotonic() + len(spec) / _BYTES_PER_S):
            self._idle = [process for process in self._idle if process.child.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            try:
                return await self._ask(process, spec)
            except _LostError as error:
                log.warning("%s, so it is replaced", error)
            while self._idle:  # they may have met the same fate
                self._idle.pop().kill()
            try:
                return await self._ask(await self._start(), spec)
            except _LostError as error:
                raise ApiError(500, str(error)) from None

    @asynccontextmanager
    async def _permit(self, tenant: str, rank: float) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting.setdefault(tenant, []), (rank, next(self._arrivals), granted))
        self._grant_permits()
        try:
            await granted
            yield
        finally:
            self._permits += not granted.cancelled()
            self._grant_permits()

    def _grant_permits(self) -> None:
        while self._permits and self._waiting:
            heap = self._waiting.pop(tenant := next(iter(self._waiting)))
            granted = heapq.heappop(heap)[-1]
            self._waiting |= {tenant: heap} if heap else {}
            if not granted.cancelled():
                self._permits -= 1
                granted.set_result(None)

    async def _start(self) -> _BuilderProcess:
        child = ChildProcess("pd.grammars.builder_process", self._spec)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, child.pid, os.nice(0) + self._niceness)
        return _BuilderProcess(child, await Link.open(child.socket, CODEC))

    async def _ask(self, process: _BuilderProcess, spec: bytes) -> BuiltGrammar:
        exchange = asyncio.create_task(self._exchange(process, spec))
        try:
            await _wait_unless_frozen(exchange, process.child.pid)
            return exchange.result()
        except asyncio.CancelledError:
            await asyncio.wait([exchange], timeout=_GRACE_S)
            raise
        finally:
            if exchange.done() and not exchange.cancelled() and not exchange.exception():
                self._idle.append(process)
            else:
                exchange.cancel()
                process.kill()

    async def _exchange(self, process: _BuilderProcess, spec: bytes) -> BuiltGrammar:
        with suppress(EOFError, ConnectionError):  # it has ended, and its status tells why
            process.link.send(spec)
            return cast(BuiltGrammar, await process.link.receive())
        status = await process.child.ended()
        place, limit = msgspec.json.decode(spec, type=GrammarSpec).place, self._spec.timeout_s
        if status == -signal.SIGPROF:
            raise refusal(f"{place}: it takes over the limit of {limit:g} s to compile")
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            raise refusal(f"{place}: its rules or references are nested too deeply")
        raise _LostError(f"the process that builds grammars ended with status {status}")


async def _wait_unless_frozen(exchange: asyncio.Task[BuiltGrammar], pid: int) -> None:
    """Wait, or raise if the builder uses no CPU for long. A pause of the host counts one tick."""
    cpu_s, idle_ticks = None, 0
    while not (await asyncio.wait([exchange], timeout=_TICK_S))[0]:
        before, cpu_s = cpu_s, cpu_seconds(pid)
        idle_ticks = idle_ticks + 1 if cpu_s == before else 0
        if idle_ticks == _FROZEN_TICKS:
            seconds = _FROZEN_TICKS * _TICK_S
            raise _LostError(f"the process that builds grammars has been frozen for {seconds:g} s")
