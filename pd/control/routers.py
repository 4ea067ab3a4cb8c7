"""The routers' slots, and the supervisor's end of each router's link."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from pd.config import Config
from pd.control.members import Member, Members
from pd.control.relay import Relay
from pd.control.supervisor import ProcessSlot, Supervisor
from pd.host.child import ChildProcess
from pd.launchers.group import ProcessGroup
from pd.router.spec import RouterSpec
from router import supervision
from router.counters import SharedCounters
from router.http.listener import Listener
from stage.api import SetupError
from transport.link import Answerer, Link

log = logging.getLogger(__name__)

_STOP_S = 5  # for a router to send its clients their last events


@dataclass(eq=False)
class RouterMember(Member):
    process: ProcessGroup | None = None


class Routers(Supervisor[RouterMember]):
    """The first routers start with this object, so that the port answers during a download."""

    def __init__(self, config: Config, listener: Listener) -> None:
        super().__init__("router", config.cluster)
        self._config, self._listener, self._numbers = config, listener, count()
        self._counters = SharedCounters.create(config.cluster.routers, config.router.weights)
        self._began = time.time()
        self.slots = [ProcessSlot(n, self._new_router()) for n in range(config.cluster.routers)]
        for slot in self.slots:
            self._spawn(slot)

    def supervise(
        self, assignment: supervision.Assignment, members: Members, relay: Relay, answer: Answerer
    ) -> None:
        self._assignment, self._members = assignment, members
        self._relay, self._answer = relay, answer
        # This resolves when all have loaded the model, or raises SetupError if one fails before.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for slot in self.slots:
            slot.task = asyncio.create_task(self._keep_filled(slot))

    def describe(self) -> list[dict[str, object]]:
        def describe_one(router: RouterMember) -> dict[str, object]:
            serving = "draining" if self._relay.is_draining else "ready"
            state = "down" if router.failure else serving if router.ready_at else "starting"
            return {"id": router.id, "pid": router.pids[0] if router.pids else None, "state": state}

        return [describe_one(slot.member) for slot in self.slots]

    async def stop(self) -> None:
        """Close every link, which tells a router to stop. Kill those that do not in time."""
        self.started.cancel()
        for slot in self.slots:
            slot.task.cancel()
        routers = (slot.member for slot in self.slots)
        exits = [router.process.wait() for router in routers if router.process and router.ready_at]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*exits), _STOP_S)
        await super().stop()

    def close(self) -> None:
        for slot in self.slots:
            for child in slot.member.process.children if slot.member.process else ():
                child.kill()
                child.wait()

    def _new_router(self) -> RouterMember:
        return RouterMember(f"router-{next(self._numbers)}")

    def _replace(self, slot: ProcessSlot[RouterMember]) -> None:
        slot.member, slot.was_ready = self._new_router(), True
        try:
            self._spawn(slot)
        except OSError as error:
            slot.member.failure = f"no process could be started: {error}"
        self._relay.announce()

    def _spawn(self, slot: ProcessSlot[RouterMember]) -> None:
        spec = RouterSpec(
            name=slot.member.id,
            listener=self._listener.socket.fileno(),
            counters=self._counters.descriptor,
            slot=slot.number,
            routers=len(self.slots),
            is_first=not slot.was_ready,
            began=self._began,
            settings=self._config.router,
            logs=self._config.cluster.logs,
        )
        # In a session of its own, a router does not get the terminal's Ctrl-C.
        files = spec.listener, spec.counters
        child = ChildProcess("pd.router.process", spec, pass_fds=files, start_new_session=True)
        slot.member.process, slot.member.pids = ProcessGroup([child]), [child.pid]

    async def _run(self, slot: ProcessSlot[RouterMember]) -> bool:
        """A failed router is replaced only once all the first ones have loaded the model."""
        if (router := slot.member).process:
            await self._serve(router, router.process)
        self._counters.clear(slot.number)
        self._relay.remove(router.id)
        if not self.started.done():
            self.started.set_exception(SetupError(router.failure))
            return False
        self._members.record_loss(router)
        return True

    async def _serve(self, router: RouterMember, process: ProcessGroup) -> None:
        link = await Link.open(process.children[0].socket, supervision.CODEC)
        link.send(self._assignment)
        serving = asyncio.create_task(link.serve(partial(self._handle, router, link), self._answer))
        self._members.routers.add(router)
        try:
            router.fail(await process.wait())
            await asyncio.wait([serving], timeout=1)  # for its last words
        finally:
            self._members.routers.remove(router)
            link.close()

    def _handle(self, router: RouterMember, link: Link, message: object) -> None:
        router.silences.clear()
        match message:
            case supervision.TextLoaded(summary):
                # Loading counts as a recovery, so only a router that cannot start is backed off.
                router.ready_at, router.has_served = time.monotonic(), True
                self._relay.add(router.id, link)
                if self.started.done():
                    log.warning("%s is ready", router.id)
                elif all(slot.member.ready_at for slot in self.slots):
                    if summary:
                        self._members.progress(summary)
                    self.started.set_result(None)
            case supervision.FatalError(reason):
                router.fail(reason)
            case _:
                self._relay.handle(router.id, message)
