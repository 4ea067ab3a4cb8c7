"""Running workers as processes of this host, which divide its memory, cores and GPUs."""

import asyncio
import os
import tempfile
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pd.config import Config
from pd.host import gpus, lending, resources
from pd.launchers import child
from pd.launchers.base import Order
from pd.worker.spec import WorkerSpec
from router.fleet.workers import Role

_LOOK_EVERY_S = 1
_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in 107 bytes


class LocalLauncher:
    keys = None

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._memory, self._usable_gpus = (
            resources.available_memory(),
            gpus.usable(config.stage.device),
        )
        self._allotments: dict[int, lending.Allotment] = {}
        self._gpus: dict[int, str] = {}
        self._running: dict[int, _Process] = {}
        self._watcher: asyncio.Task[None] | None = None
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
        self._private = tempfile.TemporaryDirectory(prefix="pdloop-", dir=parent)
        self.sockets = Path(self._private.name)
        self.address = f"ipc://{self.sockets / 'router'}"
        self.board = lending.Board.create(self.sockets / "board")

    def arrange(self, roles: Mapping[int, Role]) -> Set[int]:
        """Running workers move to their new cores, and keep their memory and their GPU."""
        resources.memory_share(self._memory, len(roles))
        self._gpus = gpus.spread(self._usable_gpus, roles, self._gpus)
        most_threads = {place: each.most_threads for place, each in self._running.items()}
        may_lend = self._config.cluster.lend_cores and not self._gpus
        self._allotments = lending.allot(roles, most_threads, may_lend)
        self.board.publish(self._allotments)
        lenders = {share.number for each in self._allotments.values() for share in each.lenders}
        if lenders and not self._watcher:
            self._watcher = asyncio.create_task(self._watch_for_crowding())
        return lenders

    async def start(self, order: Order) -> "_Process":
        allotment, name = self._allotments[order.place], self._gpus.get(order.place)
        gpu = gpus.GpuShare(name, list(self._gpus.values()).count(name)) if name else None
        share = resources.memory_share(self._memory, len(self._allotments))
        spec = WorkerSpec(
            id=order.name,
            address=f"ipc://{self.sockets / order.name}",
            router=order.router,
            keys=None,
            launcher=os.getpid(),
            timeout_s=self._config.router.worker_timeout_s,
            folder=str(self._folder),
            seat=lending.Seat(str(self.board.path), allotment),
            memory=min(share, resources.available_memory()),
            gpu_sharers=gpu.sharers if gpu else 1,
            stage=replace(order.stage, device="cuda" if gpu else "cpu"),
            handoff=self._config.handoff,
        )
        threads = allotment.own.threads, allotment.most_threads
        # On one host, UCX has no business on other interfaces.
        process = await child.spawn(spec, {"UCX_NET_DEVICES": "lo"}, threads, gpu)
        self.board.post(order.place, idle=False)
        self._running[order.place] = _Process(self, order, process, allotment.most_threads)
        return self._running[order.place]

    def release(self, order: Order) -> None:
        if (running := self._running.get(order.place)) and running.order is order:
            del self._running[order.place]
            self.board.post(order.place, idle=True)
        (self.sockets / order.name).unlink(missing_ok=True)

    def close(self) -> None:
        self._private.cleanup()

    async def _watch_for_crowding(self) -> None:
        meter = resources.OtherLoad(resources.usable_cores())
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            load = meter.read([process.pid for process in self._running.values()])
            self.board.is_crowded = load > self._config.cluster.lend_below


@dataclass(frozen=True)
class _Process:
    launcher: LocalLauncher
    order: Order
    process: asyncio.subprocess.Process
    most_threads: int
    host: str = "localhost"

    @property
    def pid(self) -> int:
        return self.process.pid

    def kill(self) -> None:
        """A worker holds nothing worth saving, and SIGKILL also ends one that is frozen."""
        with suppress(ProcessLookupError):
            self.process.kill()

    async def ended(self) -> str:
        how = await child.ending(self.process)
        self.launcher.release(self.order)
        return how
