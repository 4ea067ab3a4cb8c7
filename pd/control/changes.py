"""What an admin may change in a running cluster, and how a worker catches up before it serves."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from pd.control.members import Members, WorkerMember
from pd.control.relay import Relay
from pd.control.scaling import Scaler
from pd.control.serving.adapters import Adapters
from pd.control.serving.versions import Versions
from router import supervision
from router.supervision import Done, WorkerState
from stage.api import SetupError


class Changes:
    def __init__(
        self, members: Members, relay: Relay, scaler: Scaler, versions: Versions, adapters: Adapters
    ) -> None:
        self._members, self._relay = members, relay
        self._scaler, self._versions, self._adapters = scaler, versions, adapters
        self._tasks: set[asyncio.Task[None]] = set()
        members.on_warm = lambda worker: self._start(self._join(worker))

    async def make(self, change: supervision.Change) -> Done:
        """Make a change, even if the router that has asked for it is lost meanwhile."""
        await asyncio.wait([task := self._start(self._work_of(change))])
        self._relay.flush()
        if task.cancelled():
            return Done("the cluster is stopping")
        if isinstance(error := task.exception(), ValueError | SetupError):
            return Done(str(error), is_callers_fault=isinstance(error, ValueError))
        task.result()
        return Done()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _work_of(self, change: supervision.Change) -> Coroutine[Any, Any, None]:
        match change:
            case supervision.Scale(counts):
                return self._scaler.scale(counts)
            case supervision.SetPause(mode):
                return self._versions.pause(mode)
            case supervision.UpdateWeights(path, name, mode):
                return self._versions.update(path, name, mode)
            case supervision.LoadAdapter(name, path, may_replace):
                return self._adapters.load(name, path, may_replace)
            case supervision.UnloadAdapter(name):
                return self._adapters.unload(name)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _join(self, worker: WorkerMember) -> None:
        """What is served may change during any step, so the worker is looked at anew after each."""
        while worker.state is WorkerState.STARTING:
            if not self._adapters.are_all_on(worker):
                await self._adapters.send_next(worker)
            elif not self._versions.is_current(worker):
                await self._versions.catch_up(worker)
            else:
                self._members.admit(worker)
