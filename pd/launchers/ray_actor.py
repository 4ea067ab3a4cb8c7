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
from pd.launchers.base import Order
from pd.worker.spec import WorkerSpec
from stage.api import SetupError
from stage.models.checkpoint import locate
from transport.keys import Keys

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1


@dataclass(frozen=True)
class Errand:
    """All of a `WorkerSpec` that does not depend on the node."""

    order: Order
    keys: Keys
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
class Started:
    host: str
    pid: int = 0
    error: str = ""


class Holder:
    """Arguments and results are JSON, so no object of ours is pickled."""

    async def start(self, errand: bytes) -> bytes:
        node = ray.util.get_node_ip_address()
        try:
            started = await self._start(msgspec.json.decode(errand, type=Errand), node)
        except msgspec.ValidationError as error:
            started = Started(node, error=f"{error}; install the same pdloop on every node")
        except (SetupError, OSError) as error:
            started = Started(node, error=str(error))
        return msgspec.json.encode(started)

    async def ended(self) -> str:
        return await child.ending(self._process)

    async def _start(self, errand: Errand, node: str) -> Started:
        order, gpu = errand.order, None
        if errand.gpu_sharers:
            gpu = gpus.GpuShare(str(ray.get_gpu_ids()[0]), errand.gpu_sharers)
        interface, host = network.choose(errand.interface, node)
        await _wait_for_link(interface, order)
        checkpoint = locate(
            errand.model, errand.revision, weights=order.stage.load_format != "dummy"
        )
        spec = WorkerSpec(
            id=order.name,
            address=network.any_port(host),
            router=order.router,
            keys=errand.keys,
            launcher=os.getpid(),
            timeout_s=errand.timeout_s,
            folder=str(checkpoint.folder),
            seat=None,
            memory=min(memory_share(errand, _own_resources()), resources.available_memory()),
            gpu_sharers=errand.gpu_sharers or 1,
            stage=replace(order.stage, device="cuda" if gpu else "cpu"),
            handoff=errand.handoff,
        )
        threads = errand.threads, errand.threads
        self._process = await child.spawn(spec, {"UCX_NET_DEVICES": interface}, threads, gpu)
        return Started(host, self._process.pid)


ActorOfHolder: Any = ray.remote(Holder)


def memory_share(errand: Errand, has: Mapping[str, float]) -> int:
    """Of what was free when Ray started, for the most workers that it could put on this node."""
    room = int(has["CPU"] / errand.cpus)
    if errand.gpu_sharers:
        room = min(room, int(has["GPU"]) * errand.gpu_sharers)
    return resources.memory_share(int(has["memory"]), min(errand.workers, room))


def _own_resources() -> Mapping[str, float]:
    here = ray.get_runtime_context().get_node_id()
    has: Mapping[str, float]
    (has,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return has


async def _wait_for_link(interface: str, order: Order) -> None:
    """NIXL cannot start without one, and failing for that would use up the restarts."""
    if not network.has_link(interface):
        problem = f"the network interface {interface} has no link"
        if not order.is_patient:
            raise SetupError(problem)
        log.error("%s is waiting: %s", order.name, problem)
    while not network.has_link(interface):
        await asyncio.sleep(_LOOK_EVERY_S)
