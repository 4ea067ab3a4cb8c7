"""Launching workers through Ray, which only places, starts and ends them, and carries no data."""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from pd.config import ClusterSettings, Config
from pd.host import network, resources
from pd.launchers import ray_cluster
from pd.worker.spec import LaunchRequest
from router.supervision import Role
from stage.api import SetupError
from transport.keys import CurveKeys

log = logging.getLogger(__name__)

Amounts = Mapping[str, float]  # keyed by Ray's resource names

_LOCAL_CPUS = 0.25  # per worker, so that workers on one host can share cores if there are too few
_SETTINGS = {"CPU": "cluster.worker_cpus", "GPU": "cluster.worker_gpus"}


class RayLauncher:
    """Create this launcher in the main thread, before the event loop: Ray sets signal handlers."""

    def __init__(self, config: Config, folder: Path) -> None:
        cluster, device = config.cluster, config.stage.device
        assert cluster.ray is not None
        self._config, self._is_local = config, cluster.ray == "local"
        with ExitStack() as cleanup:
            self._ray = ray = cleanup.enter_context(
                ray_cluster.start_local(device)
                if self._is_local
                else ray_cluster.connect(cluster.ray)
            )
            host = network.find_interface(cluster.interface, ray.util.get_node_ip_address())[1]
            self._initial_resources: Amounts = ray.cluster_resources()
            self._cleanup = cleanup.pop_all()
        self.address, self.keys = network.any_port(host), CurveKeys.generate()
        self._thread, self._num_ranks = ray_cluster.RayThread(), 0
        has_gpus = device == "cuda" or (device == "auto" and "GPU" in self._initial_resources)
        self._needs = partial(needs, cluster, has_gpus, self._initial_resources)
        # Each node downloads a hub model itself. The snapshot folder's name is the commit to use.
        is_folder = self._is_local or Path(cluster.model).expanduser().exists()
        self._model = (str(folder), None) if is_folder else (cluster.model, folder.name)

    def assign_slots(self, roles: Mapping[int, Role]) -> Set[int]:
        degrees = [self._config.cluster.degree(role) for role in roles.values()]
        if self._is_local:  # a private Ray gains no nodes
            self._check_room(degrees)
        self._num_ranks = sum(degrees)
        return set()

    def _check_room(self, degrees: list[int]) -> None:
        reserved = [self._needs(degree) for degree in degrees]
        for name in self._needs(1):
            wanted = sum(each[name] for each in reserved)
            total = self._initial_resources.get(name, 0)
            if round(wanted, 4) > total:
                cure = "the degrees" if name == "GPU" and max(degrees) > 1 else _SETTINGS[name]
                raise SetupError(
                    f"too few {name}s: {len(degrees)} workers reserve {wanted:g}, and this host "
                    f"has {total:g}; start fewer workers, or lower {cure}"
                )
        if "GPU" not in self._needs(1):
            resources.check_cores(degrees)

    async def start(self, launch: LaunchRequest) -> "_Reservation":
        from pd.launchers.ray_actor import StartResult

        reservation = _Reservation(self._ray, self._thread, self._needs(launch.degree))
        with ExitStack() as on_failure:
            on_failure.callback(reservation.kill)
            try:
                await self._thread.call(self._check_own_node)
                await self._wait_for_resources(await self._thread.call(reservation.reserve), launch)
                start = partial(reservation.start, self._remote_spec(launch))
                answer = await (await self._thread.call(start))
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                hint = "; install pdloop on every node" if "No module named" in cause else ""
                raise SetupError(f"Ray could not run it ({cause}){hint}") from None
            started = msgspec.json.decode(answer, type=StartResult)
            if started.error:
                raise SetupError(f"on the node {started.host}, {started.error}")
            on_failure.pop_all()
        reservation.pids, reservation.host = started.pids, started.host
        return reservation

    def close(self) -> None:
        self._cleanup.close()

    def _remote_spec(self, launch: LaunchRequest) -> bytes:
        from pd.launchers.ray_actor import RemoteSpec

        reserved = self._needs(launch.degree)
        threads = math.ceil(self._needs(1)["CPU"])
        if self._is_local and not self._config.cluster.worker_cpus:
            cores = resources.share_cores(self._num_ranks, resources.usable_cores())[0]
            threads = resources.threads_for(cores, self._num_ranks)
        remote = RemoteSpec(
            launch,
            self.keys,
            model=self._model[0],
            revision=self._model[1],
            interface=self._config.cluster.interface,
            cpus=reserved["CPU"] / launch.degree,
            threads=threads,
            gpu_sharers=int(launch.degree / reserved["GPU"]) if "GPU" in reserved else 0,
            ranks=self._num_ranks,
        )
        return msgspec.json.encode(remote)

    async def _wait_for_resources(self, granted: Any, launch: LaunchRequest) -> None:
        waiting, seconds = asyncio.ensure_future(granted), self._config.cluster.placement_timeout_s
        try:
            while not (await asyncio.wait([waiting], timeout=seconds))[0]:
                total, free = await self._thread.call(self._query_resources)
                message = shortage(self._needs(launch.degree), total, free, seconds)
                if not launch.waits_for_resources:
                    raise SetupError(message)
                log.error("%s goes on waiting: %s", launch.id, message)
            waiting.result()
        finally:
            waiting.cancel()

    # The methods below run in the `RayThread`.

    def _query_resources(self) -> tuple[Amounts, Amounts]:
        self._check_own_node()
        return self._ray.cluster_resources(), self._ray.available_resources()

    def _check_own_node(self) -> None:
        """Raise if Ray has lost this node, since Ray then starts nothing for this process."""
        own = self._ray.get_runtime_context().get_node_id()
        if not any(node["Alive"] and node["NodeID"] == own for node in self._ray.nodes()):
            raise SetupError("Ray has ended on this node; start Ray and then pdloop again")


def needs(cluster: ClusterSettings, has_gpus: bool, total: Amounts, degree: int) -> Amounts:
    """Return what a worker reserves for all its ranks. Ray allows fractions only below 1.

    So a group has whole GPUs. Under `local`, the initial workers of one rank divide the rest.
    """
    is_local = cluster.ray == "local"
    cpus = (
        _LOCAL_CPUS if is_local and not cluster.worker_cpus else degree * (cluster.worker_cpus or 1)
    )
    amounts = {"CPU": cpus if cpus < 1 else math.ceil(cpus)}
    if has_gpus and degree > 1:
        amounts["GPU"] = degree
    elif has_gpus:
        degrees = list(map(cluster.degree, cluster.roles))
        left = max(1, total.get("GPU", 0) - sum(each for each in degrees if each > 1))
        sharers = max(1, math.ceil(degrees.count(1) / left)) if is_local else 1
        amounts["GPU"] = cluster.worker_gpus or math.floor(100 / sharers) / 100
    return amounts


def shortage(needed: Amounts, total: Amounts, free: Amounts, seconds: float) -> str:
    missing = [name for name, amount in needed.items() if free.get(name, 0) < amount]
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in needed.items())
    left = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in needed)
    cause = f"{' and '.join(missing)} is missing" if missing else "no one node has all that"
    advice = "add a node"
    if all(total.get(name) for name in needed):
        settings = " or ".join(_SETTINGS[name] for name in missing or needed)
        advice += f", start fewer workers, or lower {settings}"
    return f"Ray found no room for {wanted} in {seconds:g} s: {cause} (free: {left}); {advice}"


class _Reservation:
    """A reservation holds a placement group and an actor in it, whose children are the ranks.

    The group lets the launcher tell a wait for resources from a slow start of the actor.
    """

    pids: Sequence[int] = ()
    host = ""

    def __init__(self, ray: Any, thread: ray_cluster.RayThread, needed: Amounts) -> None:
        self._ray, self._thread, self._needed = ray, thread, needed
        self._group: Any = None
        self._actor: Any = None

    def cpu_s(self, rank: int) -> float:
        return 0.0

    def kill(self) -> None:
        self._thread.post(self._release)

    async def wait(self) -> str:
        try:
            return str(await (await self._thread.call(lambda: self._actor.wait.remote())))
        except self._ray.exceptions.RayError:
            return f"Ray has lost it, or its node {self.host}"
        finally:
            self.kill()

    # The methods below run in the `RayThread`.

    def reserve(self) -> Any:
        """Request resources on the emptiest node. Return a future that is done once granted."""
        self._group = self._ray.util.placement_group([dict(self._needed)], strategy="STRICT_PACK")
        return self._group.ready()

    def start(self, remote: bytes) -> Any:
        """Start the actor and its worker. Return a future of the `StartResult`."""
        from pd.launchers.ray_actor import RemoteWorkerActor

        group = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group)
        amounts = {"num_cpus": self._needed["CPU"], "num_gpus": self._needed.get("GPU", 0)}
        self._actor = RemoteWorkerActor.options(**amounts, scheduling_strategy=group).remote()
        return self._actor.start.remote(remote)

    def _release(self) -> None:
        """Kill the actor and free the group. The kernel kills the ranks along with their parent."""
        if self._group:
            if self._actor:
                self._ray.kill(self._actor)
            self._ray.util.remove_placement_group(self._group)
            self._group = None
