"""The cluster's adapters. Each reaches every worker before any router knows its name."""

import asyncio
import logging
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from pd.config import check_adapter_name
from pd.control.members import Members, WorkerMember
from pd.control.relay import Relay
from pd.worker.messages import AddAdapter, RemoveAdapter
from router.supervision import WaitUntilUnused
from stage.api import SetupError
from stage.loading.adapter_files import AdapterFiles

log = logging.getLogger(__name__)


def read_adapter(name: str, path: str, revision: str | None = None) -> AdapterFiles:
    try:
        return AdapterFiles.find(path, revision)
    except SetupError as error:
        raise SetupError(_refusal(name, str(error))) from None


def _refusal(name: str, cause: str) -> str:
    return f"the adapter {name!r} cannot be loaded: {cause}"


class Adapters:
    """The supervisor keeps their content for later workers, until no request uses it any more.

    A call raises `ValueError` for a fault of its caller, and else `SetupError`.
    """

    def __init__(
        self,
        members: Members,
        relay: Relay,
        base_names: Collection[str],
        initial: Mapping[str, AdapterFiles],
    ) -> None:
        self._members, self._relay, self._base_names = members, relay, base_names
        self._held = {files.id: files for files in initial.values()}
        self._lock = asyncio.Lock()
        self._retiring: dict[int, asyncio.Task[None]] = {}
        named = {name: files.id for name, files in initial.items()}
        members.serving = replace(members.serving, adapters=named)

    def are_all_on(self, worker: WorkerMember) -> bool:
        return worker.adapters >= self._held.keys()

    async def send_next(self, worker: WorkerMember) -> None:
        """Give a joining worker an adapter that it lacks."""
        files = next(each for each in self._held.values() if each.id not in worker.adapters)
        if error := await self._send(worker, files):
            name = next((n for n, its in self._named.items() if its == files.id), "")
            self._members.mark_down(worker.id, _refusal(name, error))

    async def load(self, name: str, path: str, may_replace: bool) -> None:
        async with self._lock:
            try:
                check_adapter_name(name, self._base_names)
                if name in self._named and not may_replace:
                    raise SetupError(f"the adapter {name!r} is already loaded; set load_inplace")
                files = await asyncio.to_thread(read_adapter, name, path)
            except SetupError as error:
                raise ValueError(str(error)) from None
            if retiring := self._retiring.pop(files.id, None):
                retiring.cancel()
            await self._spread(name, files)
            await self._publish(self._named | {name: files.id})
            log.info("loaded the adapter %r, whose hash is %016x", name, files.id)

    async def unload(self, name: str) -> None:
        async with self._lock:
            await self._publish({other: its for other, its in self._named.items() if other != name})
            log.info("unloaded the adapter %r", name)

    @property
    def _named(self) -> dict[str, int]:
        return self._members.serving.adapters

    async def _spread(self, name: str, files: AdapterFiles) -> None:
        """Give an adapter to every warm worker, also those that become warm meanwhile, or none."""
        while lacking := [each for each in self._members.warm if files.id not in each.adapters]:
            errors = await asyncio.gather(*(self._send(worker, files) for worker in lacking))
            if error := next(filter(None, errors), ""):
                if files.id not in self._held:
                    self._remove(files.id)
                raise ValueError(_refusal(name, error))
        if not (self._members.warm or files.id in self._held):
            raise SetupError("no worker is alive to check it; send this again")
        self._held[files.id] = files

    async def _send(self, worker: WorkerMember, files: AdapterFiles) -> str:
        """Return why a worker refuses an adapter, if it does."""
        worker.adapters.add(files.id)  # now, since a removal may follow before the answer
        outcome = await self._members.call(worker, AddAdapter(files))
        return outcome.error if outcome else ""

    async def _publish(self, named: dict[str, int]) -> None:
        await self._relay.publish(adapters=named)
        for adapter in self._held.keys() - named.values() - self._retiring.keys():
            self._retiring[adapter] = asyncio.create_task(self._retire(adapter))

    async def _retire(self, adapter: int) -> None:
        await self._relay.call_all(WaitUntilUnused(adapter))
        del self._held[adapter], self._retiring[adapter]
        self._remove(adapter)

    def _remove(self, adapter: int) -> None:
        self._members.broadcast(RemoveAdapter(adapter))
        for worker in self._members.warm:
            worker.adapters.discard(adapter)
