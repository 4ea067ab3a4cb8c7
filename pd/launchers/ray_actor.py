"""The Ray actor that holds a worker's reservation and is the parent of the worker's ranks.

The worker is not an actor itself, so that Ray's threads and signal handlers cannot disturb it.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import ray

from pd.host import gpus, network, resources
from pd.launchers.group import ProcessGroup, RankLaunch
from pd.worker.spec import LaunchRequest, WorkerSpec
from stage.api import SetupError
from stage.models.checkpoint import find_checkpoint
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1


@dataclass(frozen=True)
class RemoteSpec:
    """A remote spec holds the parts of a `WorkerSpec` that do not depend on the node."""

    launch: LaunchRequest
    keys: CurveKeys
    model: str  # a folder that every node has, or a hub id
    revision: str | None
    interface: str | None
    cpus: float  # of each rank, as are the threads
    threads: int
    gpu_sharers: int  # 0 for a worker on the CPU
    ranks: int  # in the whole cluster


@dataclass(frozen=True)
class StartResult:
    host: str
    pids: Sequence[int] = ()
    error: str = ""


class WorkerActor:
    """The actor runs one worker. It takes and returns JSON, so no object of ours is pickled."""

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
        return await self._group.wait()

    async def _start(self, remote: RemoteSpec, node: str) -> StartResult:
        launch = remote.launch
        gpu = None
        if remote.gpu_sharers:
            gpu = gpus.GpuShare(",".join(map(str, ray.get_gpu_ids())), remote.gpu_sharers)
        else:  # Ray counts no GPU where the driver is broken, which this refuses
            gpus.visible(launch.stage.device)
        interface, host = network.find_interface(remote.interface, node)
        await _wait_for_link(interface, launch)
        has_weights = launch.stage.load_format != "dummy"
        checkpoint = find_checkpoint(
            remote.model, remote.revision, weights=has_weights, overrides=launch.stage.hf_overrides
        )
        available = resources.available_memory() // launch.degree
        spec = WorkerSpec(
            **vars(launch),
            address=network.any_port(host),
            routers_address=network.any_port(host),
            keys=remote.keys,
            folder=str(checkpoint.folder),
            memory=min(memory_share(remote, _node_resources()), available),
        )
        ranks = [RankLaunch(spec, remote.threads, gpu)] * launch.degree
        self._group = ProcessGroup.spawn(ranks, {"UCX_NET_DEVICES": interface})
        return StartResult(host, self._group.pids)


RemoteWorkerActor: Any = ray.remote(WorkerActor)


def memory_share(remote: RemoteSpec, node: Mapping[str, float]) -> int:
    """Divide the memory that was free when Ray started by the most ranks that may run here."""
    max_ranks = int(node["CPU"] / remote.cpus)
    if remote.gpu_sharers:
        max_ranks = min(max_ranks, int(node["GPU"]) * remote.gpu_sharers)
    return resources.memory_share(int(node["memory"]), min(remote.ranks, max_ranks))


def _node_resources() -> Mapping[str, float]:
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
    return dict(node["Resources"])


async def _wait_for_link(interface: str, launch: LaunchRequest) -> None:
    """Wait for a network link. NIXL cannot start without one, and failing would use up restarts."""
    if not network.has_link(interface):
        problem = f"the network interface {interface} has no link"
        if not launch.waits_for_resources:
            raise SetupError(problem)
        log.error("%s is waiting: %s", launch.id, problem)
    while not network.has_link(interface):
        await asyncio.sleep(_POLL_INTERVAL_S)
