"""Running workers as processes of this host, which divide its memory, cores and GPUs."""

import asyncio
import os
import tempfile
from collections.abc import Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from pd.config import Config
from pd.host import gpus, lending, resources
from pd.host.lifetime import private_folder
from pd.launchers import child
from pd.launchers.base import LaunchRequest
from pd.worker.spec import WorkerSpec
from router.supervision import Role

_POLL_INTERVAL_S = 1
_MAX_FOLDER_LENGTH = 60  # a Unix socket's whole path must fit in 107 bytes


class LocalLauncher:
    keys = None

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._memory = resources.available_memory()
        self._usable_gpus = gpus.visible(config.stage.device)
        self._allocations: lending.Allocations = {}
        self._gpus: dict[int, list[str]] = {}
        self._running: dict[int, _Process] = {}
        self._watcher: asyncio.Task[None] | None = None
        parent = (
            tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_FOLDER_LENGTH else "/tmp"
        )
        self._cleanup = ExitStack()
        self.socket_dir = self._cleanup.enter_context(private_folder(Path(parent)))
        self.address = f"ipc://{self.socket_dir / 'supervisor'}"
        self.idle_table = lending.IdleTable.create()

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        """Divide the host anew. Running workers move to new cores, but keep memory and GPU."""
        degrees = {slot: self._config.cluster.degree(role) for slot, role in roles.items()}
        resources.memory_share(self._memory, sum(degrees.values()))  # raises if that is too small
        self._gpus = gpus.assign(self._usable_gpus, degrees, self._gpus)
        if not self._gpus:
            resources.check_cores(degrees.values())
        may_lend = self._config.cluster.lend_cores and not self._gpus
        self._allocations = lending.allocate_cores(roles, degrees, may_lend)
        self.idle_table.publish(self._allocations)
        ranks = chain.from_iterable(self._allocations.values())
        lenders = {share.number for cores in ranks for share in cores.lenders}
        if lenders and not self._watcher:
            self._watcher = asyncio.create_task(self._watch_for_crowding())
        return {slot for slot in lenders if roles[slot] is Role.PREFILL}

    async def start(self, launch: LaunchRequest) -> "_Process":
        ranks = [self._rank_launch(launch, rank) for rank in range(launch.degree)]
        # All workers are on this host, so UCX needs no interface but loopback.
        group = await child.Group.spawn(ranks, {"UCX_NET_DEVICES": "lo"})
        self.idle_table.set_idle(launch.slot, idle=False)
        self._running[launch.slot] = _Process(self, launch, group)
        return self._running[launch.slot]

    def _rank_launch(self, launch: LaunchRequest, rank: int) -> child.RankLaunch:
        allocation, names = self._allocations[launch.slot][rank], self._gpus.get(launch.slot)
        gpu = None
        if names:
            gpu = gpus.GpuShare(",".join(names), gpus.count_ranks(self._gpus)[names[rank]])
        share = resources.memory_share(self._memory, sum(map(len, self._allocations.values())))
        spec = WorkerSpec(
            id=launch.name,
            address=f"ipc://{self.socket_dir / launch.name}",
            routers_address=f"ipc://{self.socket_dir / launch.name}.routers",
            supervisor=launch.supervisor,
            keys=None,
            launcher=os.getpid(),
            timeout_s=self._config.router.worker_timeout_s,
            folder=str(self._folder),
            cores=lending.CoreAssignment(self.idle_table.descriptor, allocation, rank),
            memory=min(share, resources.available_memory() // launch.degree),
            gpu_sharers=gpu.sharers if gpu else 1,
            stage=replace(launch.stage, device="cuda" if gpu else "cpu"),
            handoff=self._config.handoff,
            logs=launch.logs,
            degrees=self._config.cluster.degrees,
            role=launch.role,
        )
        return child.RankLaunch(spec, allocation.own.threads, gpu)

    def release(self, launch: LaunchRequest) -> None:
        if (running := self._running.get(launch.slot)) and running.launch is launch:
            del self._running[launch.slot]
            self.idle_table.set_idle(launch.slot, idle=True)
        for name in (launch.name, f"{launch.name}.routers"):
            (self.socket_dir / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._cleanup.close()
        os.close(self.idle_table.descriptor)

    async def _watch_for_crowding(self) -> None:
        meter = resources.ExternalLoad(resources.usable_cores())
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            load = meter.read([pid for process in self._running.values() for pid in process.pids])
            self.idle_table.is_crowded = load > self._config.cluster.lend_below


@dataclass(frozen=True)
class _Process:
    launcher: LocalLauncher
    launch: LaunchRequest
    group: child.Group
    host: str = "localhost"

    @property
    def pids(self) -> list[int]:
        return self.group.pids

    def cpu_s(self, rank: int) -> float:
        return resources.cpu_seconds(self.pids[rank])

    def kill(self) -> None:
        self.group.kill()

    async def wait(self) -> str:
        exit_reason = await self.group.wait()
        self.launcher.release(self.launch)
        return exit_reason
