"""The supervisor's process, which holds the port and keeps routers and workers running."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from pd.config import Config
from pd.control.balance.auto_roles import AutoRoles
from pd.control.balance.explanation import explain
from pd.control.balance.pressure import Pressure
from pd.control.changes import Changes
from pd.control.members import Members, Progress
from pd.control.relay import Relay
from pd.control.routers import Routers
from pd.control.scaling import Scaler
from pd.control.serving.adapters import Adapters
from pd.control.serving.served import Served
from pd.control.serving.versions import Versions
from pd.control.workers import Workers
from pd.host import gpus
from pd.launchers.base import Launcher
from pd.launchers.local import LocalLauncher
from pd.launchers.ray import RayLauncher
from router.http.listener import Listener
from router.supervision import Explain, Explained, GetActivity, Role, SetPause, StoreQuery
from stage.api import SetupError
from transport.rpc import RpcReply

log = logging.getLogger(__name__)


def _create_launcher(config: Config, folder: Path) -> Launcher:
    return RayLauncher(config, folder) if config.cluster.ray else LocalLauncher(config, folder)


def serve(
    config: Config,
    progress: Progress,
    ready: Callable[[str], None],
    launch: Callable[[Config, Path], Launcher] = _create_launcher,
) -> None:
    """Serve until SIGINT, or drain on SIGTERM. Call `ready` with the URL once workers are warm."""
    # The port and the GPUs come first, so that neither fails after a long download.
    with (
        closing(Listener(config.router)) as listener,
        closing(Routers(config, listener)) as routers,
    ):
        if not (listener.is_local or config.router.api_keys):
            log.warning(
                "listening on %s with no API key, so anyone who can reach it can use it; "
                "set --api-key or PDLOOP_API_KEY",
                config.router.host,
            )
        if config.cluster.ray in (None, "local"):
            usable = gpus.visible(config.stage.device)
            if config.stage.device == "cuda":
                gpus.check_degree(max(config.cluster.degrees), len(usable))
        config = (served := Served.find(config)).config
        progress(f"loading {config.cluster.model}")
        if config.stage.kv_layout == "shared":
            log.warning(
                "stage.kv_layout shared changes the model's outputs, and ruins those of Ouro"
            )
        with closing(launch(config, served.checkpoint.folder)) as launcher:
            config = replace(config, router=replace(config.router, port=listener.port))
            served = replace(served, config=config)
            uvloop.run(_run(served, launcher, routers, progress, partial(ready, listener.url)))


def precompile(config: Config, progress: Progress, done: Callable[[], None]) -> None:
    """Start the cluster with no limit on tuning, so that it fills its caches, and stop it again."""

    def stop(_: str) -> None:
        done()
        signal.raise_signal(signal.SIGINT)

    stage = replace(config.stage, tuning_budget_s=None)
    serve(replace(config.on_loopback(), stage=stage), progress, stop)


async def _run(
    served: Served,
    launcher: Launcher,
    routers: Routers,
    progress: Progress,
    ready: Callable[[], None],
) -> None:
    config, assignment = served.config, served.assignment(launcher.keys)
    signals, drain_s = _stop_signals(), config.cluster.drain_timeout_s
    members = Members(launcher.address, launcher.keys, config.router, progress)
    workers = Workers(members, launcher, config)
    scaler = Scaler(workers, members, drain_s)
    relay = Relay(members, partial(_describe, config, members, scaler, routers))
    adapters = Adapters(members, relay, served.names, served.adapters)
    changes = Changes(members, relay, scaler, Versions(members, relay, config), adapters)
    pressure = Pressure(members, relay.totals)
    routers.supervise(
        assignment, members, relay, partial(_answer, config, relay, changes, pressure)
    )
    watchers: list[asyncio.Task[None]] = []
    try:
        workers.add(map(Role, config.cluster.roles))
        if await _wait_for_first(_started(members, routers, relay), signals.get()):
            return
        watchers.append(asyncio.create_task(pressure.run()))
        if config.cluster.auto_roles:
            auto_roles = AutoRoles(members, pressure, scaler, changes.make)
            watchers.append(asyncio.create_task(auto_roles.run()))
        for watcher in watchers:  # so that a fault in one is logged, while the cluster goes on
            watcher.add_done_callback(lambda done: done.cancelled() or done.result())
        ready()
        outcome = await _wait_for_first(workers.exhausted(), routers.exhausted(), signals.get())
        if isinstance(outcome, SetupError):
            raise outcome
        if outcome == signal.SIGTERM:
            await _wait_for_first(
                _drain(relay, changes, drain_s), asyncio.sleep(drain_s), signals.get()
            )
    finally:
        for watcher in watchers:
            watcher.cancel()
        members.close()
        await routers.stop()  # first, so that streams are told why they end
        await changes.stop()
        await workers.stop()


async def _started(members: Members, routers: Routers, relay: Relay) -> None:
    await asyncio.gather(members.started, routers.started)
    await relay.activity(GetActivity())  # a router answers this after it has read the update


async def _drain(relay: Relay, changes: Changes, seconds: float) -> None:
    draining = asyncio.gather(relay.drain(), changes.make(SetPause(None)))
    activity = await relay.activity(GetActivity())
    if activity.waiting or activity.running:
        log.warning("draining for up to %g s; another signal stops at once", seconds)
    await draining


async def _answer(
    config: Config, relay: Relay, changes: Changes, pressure: Pressure, request: Any
) -> RpcReply:
    if isinstance(request, Explain):
        return Explained(explain(pressure.period(request.seconds), config.cluster.routers))
    if isinstance(request, GetActivity):
        return await relay.activity(request)
    if isinstance(request, StoreQuery):
        return await relay.query_store(request)
    return await changes.make(request)


def _stop_signals() -> asyncio.Queue[signal.Signals]:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def _wait_for_first(*awaitables: Awaitable[object]) -> object:
    """Return the first result and cancel the other awaitables. In a tie, the last listed wins."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    return [future.result() for future in futures if not future.cancel()][-1]


def _describe(config: Config, members: Members, scaler: Scaler, routers: Routers) -> dict[str, Any]:
    """Return the routers, and the settings with what only the running cluster knows filled in."""
    names = config.router.served_model_name or config.cluster.model
    router = replace(config.router, served_model_name=names)
    stage = replace(config.stage, **(members.worker_info.settings if members.worker_info else {}))
    settings = replace(config, router=router, stage=stage).describe() | scaler.counts
    return {"settings": settings, "routers": routers.describe()}
