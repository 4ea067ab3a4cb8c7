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
from pd.launchers.base import LaunchRequest
from pd.worker.spec import WorkerSpec
from router.fleet.workers import Role

_POLL_INTERVAL_S = 1
_MAX_FOLDER_LENGTH = 60  # a Unix socket's whole path must fit in 107 bytes


class LocalLauncher:
    keys = None

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._memory = resources.available_memory()
        self._usable_gpus = gpus.visible(config.stage.device)
        self._allocations: dict[int, lending.CoreAllocation] = {}
        self._gpus: dict[int, str] = {}
        self._running: dict[int, _Process] = {}
        self._watcher: asyncio.Task[None] | None = None
        parent = None if len(tempfile.gettempdir()) <= _MAX_FOLDER_LENGTH else "/tmp"
        self._temp_dir = tempfile.TemporaryDirectory(prefix="pdloop-", dir=parent)
        self.socket_dir = Path(self._temp_dir.name)
        self.address = f"ipc://{self.socket_dir / 'router'}"
        self.idle_table = lending.IdleTable.create()

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        """Divide the host anew. Running workers move to new cores, but keep memory and GPU."""
        resources.memory_share(self._memory, len(roles))  # raises if the shares are too small
        self._gpus = gpus.assign(self._usable_gpus, roles, self._gpus)
        may_lend = self._config.cluster.lend_cores and not self._gpus
        self._allocations = lending.allocate_cores(roles, may_lend)
        self.idle_table.publish(self._allocations)
        lenders = {share.number for cores in self._allocations.values() for share in cores.lenders}
        if lenders and not self._watcher:
            self._watcher = asyncio.create_task(self._watch_for_crowding())
        return {slot for slot in lenders if roles[slot] is Role.PREFILL}

    async def start(self, launch: LaunchRequest) -> "_Process":
        allocation, name = self._allocations[launch.slot], self._gpus.get(launch.slot)
        gpu = gpus.GpuShare(name, list(self._gpus.values()).count(name)) if name else None
        share = resources.memory_share(self._memory, len(self._allocations))
        spec = WorkerSpec(
            id=launch.name,
            address=f"ipc://{self.socket_dir / launch.name}",
            router=launch.router,
            keys=None,
            launcher=os.getpid(),
            timeout_s=self._config.router.worker_timeout_s,
            folder=str(self._folder),
            cores=lending.CoreAssignment(self.idle_table.descriptor, allocation),
            memory=min(share, resources.available_memory()),
            gpu_sharers=gpu.sharers if gpu else 1,
            stage=replace(launch.stage, device="cuda" if gpu else "cpu"),
            handoff=self._config.handoff,
            logs=launch.logs,
        )
        # All workers are on this host, so UCX needs no interface but loopback.
        process = await child.spawn(spec, {"UCX_NET_DEVICES": "lo"}, allocation.own.threads, gpu)
        self.idle_table.set_idle(launch.slot, idle=False)
        self._running[launch.slot] = _Process(self, launch, process)
        return self._running[launch.slot]

    def release(self, launch: LaunchRequest) -> None:
        if (running := self._running.get(launch.slot)) and running.launch is launch:
            del self._running[launch.slot]
            self.idle_table.set_idle(launch.slot, idle=True)
        (self.socket_dir / launch.name).unlink(missing_ok=True)

    def close(self) -> None:
        self._temp_dir.cleanup()
        os.close(self.idle_table.descriptor)

    async def _watch_for_crowding(self) -> None:
        meter = resources.ExternalLoad(resources.usable_cores())
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            load = meter.read([process.pid for process in self._running.values()])
            self.idle_table.is_crowded = load > self._config.cluster.lend_below


@dataclass(frozen=True)
class _Process:
    launcher: LocalLauncher
    launch: LaunchRequest
    process: asyncio.subprocess.Process
    host: str = "localhost"

    @property
    def pid(self) -> int:
        return self.process.pid

    def kill(self) -> None:
        """Send SIGKILL, which also ends a frozen worker. A worker holds nothing worth saving."""
        with suppress(ProcessLookupError):
            self.process.kill()

    async def wait(self) -> str:
        exit_reason = await child.wait_for_exit(self.process)
        self.launcher.release(self.launch)
        return exit_reason
