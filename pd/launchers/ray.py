"""Placing workers through Ray. It reserves, starts and ends them, and carries nothing else."""

import asyncio
import logging
import math
from collections.abc import Mapping, Set
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from pd.config import ClusterSettings, Config
from pd.host import network, resources
from pd.launchers import ray_cluster
from pd.launchers.base import LaunchRequest
from router.fleet.workers import Role
from stage.api import SetupError
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

Amounts = Mapping[str, float]  # by Ray's names for resources

_LOCAL_CPUS = 0.25  # for a worker, so that on one host they share cores when there are too few
_SETTINGS = {"CPU": "cluster.worker_cpus", "GPU": "cluster.worker_gpus"}


class RayLauncher:
    """Make it in the main thread, and before the loop takes over the signals: Ray sets its own."""

    def __init__(self, config: Config, folder: Path) -> None:
        cluster, device = config.cluster, config.stage.device
        assert cluster.ray is not None
        self._config, self._is_local = config, cluster.ray == "local"
        with ExitStack() as cleanup:
            self._ray = ray = cleanup.enter_context(
                ray_cluster.private(device) if self._is_local else ray_cluster.joined(cluster.ray)
            )
            host = network.find_interface(cluster.interface, ray.util.get_node_ip_address())[1]
            self._at_first: Amounts = ray.cluster_resources()
            self._cleanup = cleanup.pop_all()
        self.address, self.keys = network.any_port(host), CurveKeys.generate()
        self._thread, self._workers = ray_cluster.RayThread(), 0
        has_gpus = device == "cuda" or (device == "auto" and "GPU" in self._at_first)
        self._needs = needs(cluster, has_gpus, self._at_first)
        # Each node downloads a hub's model itself. A snapshot is named after its commit.
        is_folder = self._is_local or Path(cluster.model).expanduser().exists()
        self._model = (str(folder), None) if is_folder else (cluster.model, folder.name)

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        for name, amount in self._needs.items():
            has = self._at_first.get(name, 0)
            if self._is_local and amount * len(roles) > has:  # no node will join
                raise SetupError(
                    f"too few {name}s: {len(roles)} workers reserve {amount:g} each, and this host "
                    f"has {has:g}; start fewer workers, or lower {_SETTINGS[name]}"
                )
        self._workers = len(roles)
        return set()

    async def start(self, launch: LaunchRequest) -> "_Reservation":
        from pd.launchers.ray_actor import StartResult

        reservation = _Reservation(self._ray, self._thread, self._needs)
        with ExitStack() as unless_started:
            unless_started.callback(reservation.kill)
            try:
                await self._thread.call(self._check_own_node)
                await self._wait_for_room(await self._thread.call(reservation.ask), launch)
                answer = await reservation.start(self._remote_spec(launch))
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                hint = "; install pdloop on every node" if "No module named" in cause else ""
                raise SetupError(f"Ray could not run it ({cause}){hint}") from None
            started = msgspec.json.decode(answer, type=StartResult)
            if started.error:
                raise SetupError(f"on the node {started.host}, {started.error}")
            unless_started.pop_all()
        reservation.pid, reservation.host = started.pid, started.host
        return reservation

    def close(self) -> None:
        self._cleanup.close()

    def _remote_spec(self, launch: LaunchRequest) -> bytes:
        from pd.launchers.ray_actor import RemoteSpec

        threads = math.ceil(self._needs["CPU"])
        if self._is_local and not self._config.cluster.worker_cpus:
            cores = resources.share_cores(self._workers, resources.usable_cores())[0]
            threads = resources.threads_for(cores, self._workers)
        remote = RemoteSpec(
            launch,
            self.keys,
            model=self._model[0],
            revision=self._model[1],
            interface=self._config.cluster.interface,
            cpus=self._needs["CPU"],
            threads=threads,
            gpu_sharers=int(1 / self._needs["GPU"]) if "GPU" in self._needs else 0,
            workers=self._workers,
            timeout_s=self._config.router.worker_timeout_s,
            handoff=self._config.handoff,
        )
        return msgspec.json.encode(remote)

    async def _wait_for_room(self, granted: Any, launch: LaunchRequest) -> None:
        waiting, seconds = asyncio.ensure_future(granted), self._config.cluster.placement_timeout_s
        try:
            while not (await asyncio.wait([waiting], timeout=seconds))[0]:
                has, free = await self._thread.call(self._take_stock)
                message = shortage(self._needs, has, free, seconds)
                if not launch.waits_for_resources:
                    raise SetupError(message)
                log.error("%s goes on waiting: %s", launch.name, message)
            waiting.result()
        finally:
            waiting.cancel()

    # In Ray's thread.

    def _take_stock(self) -> tuple[Amounts, Amounts]:
        self._check_own_node()
        return self._ray.cluster_resources(), self._ray.available_resources()

    def _check_own_node(self) -> None:
        """Ray starts nothing for a program whose node it has lost."""
        own = self._ray.get_runtime_context().get_node_id()
        if not any(node["Alive"] and node["NodeID"] == own for node in self._ray.nodes()):
            raise SetupError("Ray has ended on the router's node; start Ray and then pdloop again")


def needs(cluster: ClusterSettings, has_gpus: bool, has: Amounts) -> Amounts:
    """What each worker reserves. Under `local`, the first workers divide the GPUs."""
    is_local = cluster.ray == "local"
    cpus = cluster.worker_cpus or (_LOCAL_CPUS if is_local else 1)
    amounts = {"CPU": cpus if cpus < 1 else math.ceil(cpus)}  # as Ray demands
    if has_gpus:
        workers = sum(getattr(cluster, role) for role in Role)
        sharers = math.ceil(workers / has["GPU"]) if is_local else 1
        amounts["GPU"] = cluster.worker_gpus or math.floor(100 / sharers) / 100
    return amounts


def shortage(needed: Amounts, has: Amounts, free: Amounts, seconds: float) -> str:
    missing = [name for name, amount in needed.items() if free.get(name, 0) < amount]
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in needed.items())
    left = ", ".join(f"{free.get(name, 0):g} of {has.get(name, 0):g} {name}" for name in needed)
    cause = f"{' and '.join(missing)} is missing" if missing else "no one node has all that"
    advice = "add a node"
    if all(has.get(name) for name in needed):
        settings = " or ".join(_SETTINGS[name] for name in missing or needed)
        advice += f", start fewer workers, or lower {settings}"
    return f"Ray found no room for {wanted} in {seconds:g} s: {cause} (free: {left}); {advice}"


class _Reservation:
    """A placement group, the actor in it, and that actor's child, which is the worker.

    The group tells a wait for room apart from a slow start of the actor.
    """

    pid, host = 0, ""

    def __init__(self, ray: Any, thread: ray_cluster.RayThread, needed: Amounts) -> None:
        self._ray, self._thread, self._needed = ray, thread, needed
        self._group: Any = None
        self._actor: Any = None

    async def start(self, remote: bytes) -> bytes:
        answer: bytes = await (await self._thread.call(lambda: self._start(remote)))
        return answer

    def kill(self) -> None:
        self._thread.post(self._release)

    async def wait(self) -> str:
        try:
            return str(await (await self._thread.call(self._ask_for_ending)))
        except self._ray.exceptions.RayError:
            return f"Ray has lost it, or its node {self.host}"
        finally:
            self.kill()

    # In Ray's thread.

    def ask(self) -> Any:
        """Ray picks the node with the most left. The result is done when there is room."""
        self._group = self._ray.util.placement_group([dict(self._needed)], strategy="SPREAD")
        return self._group.ready()

    def _start(self, remote: bytes) -> Any:
        from pd.launchers.ray_actor import RemoteWorkerActor

        inside = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group)
        amounts = {"num_cpus": self._needed["CPU"], "num_gpus": self._needed.get("GPU", 0)}
        self._actor = RemoteWorkerActor.options(**amounts, scheduling_strategy=inside).remote()
        return self._actor.start.remote(remote)

    def _ask_for_ending(self) -> Any:
        return self._actor.wait.remote()

    def _release(self) -> None:
        """The kernel ends the worker with its parent."""
        if self._group:
            if self._actor:
                self._ray.kill(self._actor)
            self._ray.util.remove_placement_group(self._group)
            self._group = None
