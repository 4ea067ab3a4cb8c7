"""Starts the routers, and replaces one that ends or freezes."""

import asyncio
import logging
import os
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import msgspec

from pd.config import Config
from pd.control.members import Progress
from pd.control.relay import Relay
from pd.control.response_store import ResponseStore
from pd.control.supervisor import backoff_s
from pd.front.spec import RouterSpec
from pd.launchers.child import describe_exit, module_command
from pd.worker.messages import HEARTBEAT_INTERVAL_S, start_timeout_s
from router import supervision
from router.http.listener import Listener
from router.usage import Usage
from stage.api import SetupError
from transport.link import Link

log = logging.getLogger(__name__)

_COMMAND = module_command("pd.front.process")
_STOP_S = 5  # for a router to send its clients their last events
_FLUSH_S = 1  # a frozen router holds up the 404 for a response that is not stored by so long

Answer = Callable[[Any], Awaitable[object]]  # takes a router's call, and returns its result


class RouterProcess:
    def __init__(self, name: str, spec: Callable[[str, int], RouterSpec]) -> None:
        self.name, self.failure, self.silent_s = name, "", 0.0
        self.is_loaded = False
        self.link: Link | None = None
        self.socket, theirs = socket.socketpair()
        with theirs:
            given = spec(name, theirs.fileno())
            self.process = subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                pass_fds=[given.link, given.listener, given.usage],
                start_new_session=True,  # Ctrl-C reaches the supervisor alone
            )
        assert self.process.stdin is not None
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(msgspec.json.encode(given))

    def kill(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.process.kill()

    async def wait(self) -> None:
        thread = ThreadPoolExecutor(1)
        ended = thread.submit(self.process.wait)
        thread.shutdown(wait=False)
        code = await asyncio.wrap_future(ended)
        self.failure = self.failure or describe_exit(code)


class Routers:
    """The first routers start with this object, so that the port answers during a download."""

    def __init__(self, config: Config, listener: Listener) -> None:
        self._config, self._listener = config, listener
        self._usage, self._began = Usage.create(config.cluster.routers), time.time()
        self._responses = ResponseStore(config.router.max_stored_bytes)
        self._numbers = count()
        self._tasks: list[asyncio.Task[None]] = []
        self._is_stopping = False
        self._slots = [self._spawn(slot, is_first=True) for slot in range(config.cluster.routers)]

    def supervise(
        self, assignment: supervision.Assignment, relay: Relay, answer: Answer, progress: Progress
    ) -> None:
        self._assignment, self._relay, self._answer = assignment, relay, answer
        self._progress = progress
        # This resolves when all have loaded the model, or raises SetupError if one fails before.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._keep(slot)) for slot in range(len(self._slots))]

    def describe(self) -> list[dict[str, object]]:
        def state(router: RouterProcess) -> str:
            serving = "draining" if self._relay.is_draining else "ready"
            return "down" if router.failure else serving if router.is_loaded else "starting"

        return [{"id": r.name, "pid": r.process.pid, "state": state(r)} for r in self._slots]

    async def exhausted(self) -> SetupError:
        """Wait until every router has been given up, and return the error to report."""
        await asyncio.wait(self._tasks)
        last = f"{self._slots[-1].name} failed because {self._slots[-1].failure}"
        return SetupError(f"every router keeps failing, so the cluster has stopped; {last}")

    async def stop(self) -> None:
        self._is_stopping = True
        self.started.cancel()
        for router, task in zip(self._slots, self._tasks, strict=True):
            if router.link and router.is_loaded and not router.failure:
                router.link.send(supervision.Stop())
            else:
                task.cancel()
        await asyncio.wait(self._tasks, timeout=_STOP_S)
        for task in self._tasks:
            task.cancel()
        self.close()

    def close(self) -> None:
        for router in self._slots:
            router.process.kill()
            router.process.wait()

    def _spawn(self, slot: int, is_first: bool = False) -> RouterProcess:
        cluster = self._config.cluster
        spec = partial(
            RouterSpec,
            supervisor=os.getpid(),
            listener=self._listener.socket.fileno(),
            usage=self._usage.descriptor,
            slot=slot,
            routers=cluster.routers,
            is_first=is_first,
            began=self._began,
            settings=self._config.router,
            logs=cluster.logs,
        )
        return RouterProcess(f"router-{next(self._numbers)}", spec)

    async def _keep(self, slot: int) -> None:
        """Replace a slot's router whenever it ends. Only failed starts are backed off."""
        restarts = 0
        while True:
            if not (router := self._slots[slot]).failure:
                await self._run(router, slot)
            if self._is_stopping:
                return
            if not self.started.done():
                self.started.set_exception(SetupError(router.failure))
                return
            log.error("%s is down: %s", router.name, router.failure)
            self._relay.losses.add(router.name, router.failure)
            restarts = 0 if router.is_loaded else restarts
            if restarts == self._config.cluster.max_restarts:
                log.error("giving up on a router after %d restarts that failed", restarts)
                return
            await asyncio.sleep(backoff_s(self._config.cluster, restarts))
            restarts += 1
            try:
                self._slots[slot] = self._spawn(slot)
                log.warning("starting %s in place of %s", self._slots[slot].name, router.name)
                self._relay.losses.record_replacement(router.name, self._slots[slot].name)
            except OSError as error:
                router.is_loaded, router.failure = False, f"no process could be started: {error}"
            self._relay.announce()

    async def _run(self, router: RouterProcess, slot: int) -> None:
        router.link = link = await Link.open(router.socket, supervision.CODEC)
        link.send(self._assignment)
        serving = asyncio.create_task(link.serve(partial(self._handle, router), self._answer_call))
        watching = asyncio.create_task(self._watch_beats(router))
        try:
            await router.wait()
            await asyncio.wait([serving], timeout=1)  # for its last words
        finally:
            serving.cancel()
            watching.cancel()
        self._usage.clear(slot)
        self._relay.remove(router.name)

    async def _watch_beats(self, router: RouterProcess) -> None:
        timeout_s = self._config.router.worker_timeout_s
        limits = {False: start_timeout_s(timeout_s), True: timeout_s}
        while router.silent_s <= (limit := limits[router.is_loaded]):
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            router.silent_s += HEARTBEAT_INTERVAL_S
        router.kill(f"it has been frozen for {limit:g} s")

    def _handle(self, router: RouterProcess, message: object) -> None:
        router.silent_s = 0
        match message:
            case supervision.Loaded(summary):
                assert router.link is not None
                router.is_loaded = True
                self._relay.add(router.name, router.link)
                if self.started.done():
                    log.warning("%s is ready", router.name)
                elif all(each.is_loaded for each in self._slots):
                    if summary:
                        self._progress(summary)
                    self.started.set_result(None)
            case supervision.CannotStart(reason):
                router.kill(reason)
            case supervision.StoreResponse():
                self._responses.add(message)
            case _:
                self._relay.handle(router.name, message)

    async def _answer_call(self, question: object) -> object:
        if not isinstance(question, supervision.StoreQuery):
            return await self._answer(question)
        if not isinstance(answer := self._responses.answer(question), supervision.NotFound):
            return answer
        # A router does not wait for a response to be stored, so it may still be on its way here.
        links = [router.link for router in self._slots if router.link and router.is_loaded]
        await asyncio.gather(*(link.call(supervision.Flush(), _FLUSH_S) for link in links))
        return self._responses.answer(question)
