"""What runs in Ray's actor: it holds a worker's reservation, and is the parent of its process.

The worker is no actor itself, so none of Ray's threads or signal handlers are near its steps.
"""

import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import ray

from pd.handoff.settings import HandoffSettings
from pd.host import gpus, network, resources
from pd.launchers import child
from pd.launchers.base import LaunchRequest
from pd.worker.spec import WorkerSpec
from stage.api import SetupError
from stage.models.checkpoint import find_checkpoint
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1


@dataclass(frozen=True)
class RemoteSpec:
    """All of a `WorkerSpec` that does not depend on the node."""

    launch: LaunchRequest
    keys: CurveKeys
    model: str  # a folder that every node has, or a hub id
    revision: str | None
    interface: str | None
    cpus: float
    threads: int
    gpu_sharers: int  # 0 for a worker on the CPU
    workers: int  # in the whole cluster
    timeout_s: float
    handoff: HandoffSettings


@dataclass(frozen=True)
class StartResult:
    host: str
    pid: int = 0
    error: str = ""


class WorkerActor:
    """Arguments and results are JSON, so no object of ours is pickled."""

    async def start(self, remote: bytes) -> bytes:
        node = ray.util.get_node_ip_address()
        try:
            started = await self._start(msgspec.json.decode(remote, type=RemoteSpec), node)
        except msgspec.ValidationError as error:
            started = StartResult(node, error=f"{error}; install the same pdloop on every node")
        except (SetupError, OSError) as error:
            started = StartResult(node, error=str(error))
        return msgspec.json.encode(started)

    async def wait(self) -> str:
        return await child.wait_for_exit(self._process)

    async def _start(self, remote: RemoteSpec, node: str) -> StartResult:
        launch, gpu = remote.launch, None
        if remote.gpu_sharers:
            gpu = gpus.GpuShare(str(ray.get_gpu_ids()[0]), remote.gpu_sharers)
        interface, host = network.find_interface(remote.interface, node)
        await _wait_for_link(interface, launch)
        checkpoint = find_checkpoint(
            remote.model, remote.revision, weights=launch.stage.load_format != "dummy"
        )
        spec = WorkerSpec(
            id=launch.name,
            address=network.any_port(host),
            router=launch.router,
            keys=remote.keys,
            launcher=os.getpid(),
            timeout_s=remote.timeout_s,
            folder=str(checkpoint.folder),
            cores=None,
            memory=min(memory_share(remote, _own_resources()), resources.available_memory()),
            gpu_sharers=remote.gpu_sharers or 1,
            stage=replace(launch.stage, device="cuda" if gpu else "cpu"),
            handoff=remote.handoff,
        )
        threads = remote.threads, remote.threads
        self._process = await child.spawn(spec, {"UCX_NET_DEVICES": interface}, threads, gpu)
        return StartResult(host, self._process.pid)


RemoteWorkerActor: Any = ray.remote(WorkerActor)


def memory_share(remote: RemoteSpec, has: Mapping[str, float]) -> int:
    """Of what was free when Ray started, for the most workers that it could put on this node."""
    room = int(has["CPU"] / remote.cpus)
    if remote.gpu_sharers:
        room = min(room, int(has["GPU"]) * remote.gpu_sharers)
    return resources.memory_share(int(has["memory"]), min(remote.workers, room))


def _own_resources() -> Mapping[str, float]:
    here = ray.get_runtime_context().get_node_id()
    has: Mapping[str, float]
    (has,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return has


async def _wait_for_link(interface: str, launch: LaunchRequest) -> None:
    """NIXL cannot start without one, and failing for that would use up the restarts."""
    if not network.has_link(interface):
        problem = f"the network interface {interface} has no link"
        if not launch.waits_for_resources:
            raise SetupError(problem)
        log.error("%s is waiting: %s", launch.name, problem)
    while not network.has_link(interface):
        await asyncio.sleep(_LOOK_EVERY_S)
