"""Running workers as processes of this host, which divide its memory, cores and GPUs."""

import asyncio
import os
import tempfile
from collections.abc import Mapping, Set
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

from pd.config import Config
from pd.host import gpus, lending, resources
from pd.host.lifetime import private_folder
from pd.launchers.group import ProcessGroup, RankLaunch
from pd.worker.spec import LaunchRequest, WorkerSpec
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
        self._running: dict[int, ProcessGroup] = {}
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

    async def start(self, launch: LaunchRequest) -> ProcessGroup:
        ranks = [self._rank_launch(launch, rank) for rank in range(launch.degree)]
        # All workers are on this host, so UCX needs no interface but loopback.
        group = ProcessGroup.spawn(ranks, {"UCX_NET_DEVICES": "lo"})
        self.idle_table.set_idle(launch.slot, idle=False)
        self._running[launch.slot], group.on_end = group, partial(self._release, launch, group)
        return group

    def _rank_launch(self, launch: LaunchRequest, rank: int) -> RankLaunch:
        allocation, names = self._allocations[launch.slot][rank], self._gpus.get(launch.slot)
        gpu = None
        if names:
            gpu = gpus.GpuShare(",".join(names), gpus.count_ranks(self._gpus)[names[rank]])
        share = resources.memory_share(self._memory, sum(map(len, self._allocations.values())))
        spec = WorkerSpec(
            **vars(launch),
            address=f"ipc://{self.socket_dir / launch.id}",
            routers_address=f"ipc://{self.socket_dir / launch.id}.routers",
            folder=str(self._folder),
            cores=lending.CoreAssignment(self.idle_table.descriptor, allocation, rank),
            memory=min(share, resources.available_memory() // launch.degree),
        )
        return RankLaunch(spec, allocation.own.threads, gpu)

    def _release(self, launch: LaunchRequest, group: ProcessGroup) -> None:
        if self._running.get(launch.slot) is group:
            del self._running[launch.slot]
            self.idle_table.set_idle(launch.slot, idle=True)
        for name in (launch.id, f"{launch.id}.routers"):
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
