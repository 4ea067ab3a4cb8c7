"""A whole cluster: the router in this process, and the workers in its children."""

import asyncio
import logging
import signal
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop

from pd.config import Config
from pd.launcher import LocalLauncher
from router.app import Service, create_app
from router.dispatcher import Dispatcher
from router.fleet import Fleet
from router.server import HttpServer, listen
from router.text import Tokenizer
from stage.models.checkpoint import Checkpoint, locate

log = logging.getLogger(__name__)

_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in 107 bytes


def serve(config: Config, progress: Callable[[str], None], ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `ready` gets the URL once every worker is warm."""
    listen(config.router.host, config.router.port).close()  # fail before a long download
    is_dummy = config.stage.load_format == "dummy"
    checkpoint = locate(config.cluster.model, config.cluster.revision, weights=not is_dummy)
    progress(f"loading {config.cluster.model}")
    if config.stage.kv_layout == "shared":
        log.warning("stage.kv_layout shared changes the model's outputs, and ruins those of Ouro")

    parent = None if len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="pdloop-", dir=parent) as sockets:
        uvloop.run(_run(config, checkpoint, Path(sockets), progress, ready))


async def _run(
    config: Config,
    checkpoint: Checkpoint,
    sockets: Path,
    progress: Callable[[str], None],
    ready: Callable[[str], None],
) -> None:
    stopping = _stop_signal()
    fleet = Fleet(f"ipc://{sockets / 'router'}", progress)
    launcher = LocalLauncher(fleet, sockets)
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(launcher.stop)
        try:
            await launcher.start(config, checkpoint.folder)
            server = await _start_server(config, checkpoint, fleet)  # while the workers load
            cleanup.push_async_callback(server.stop)
            await asyncio.wait([fleet.started, stopping], return_when=asyncio.FIRST_COMPLETED)
            if fleet.started.done():
                fleet.started.result()
                ready(server.url)
                await stopping
        finally:
            fleet.close()  # first, so that running streams get their error before the server stops


def _stop_signal() -> asyncio.Future[Any]:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return asyncio.create_task(stop.wait())


async def _start_server(config: Config, checkpoint: Checkpoint, fleet: Fleet) -> HttpServer:
    name = config.router.served_model_name or config.cluster.model
    is_dummy = config.stage.load_format == "dummy"
    service = Service(
        name=name,
        version=version("pdloop"),
        settings=config.router,
        eos_token_ids=checkpoint.eos_token_ids,
        tokenizer=await asyncio.to_thread(Tokenizer.load, checkpoint.folder, optional=is_dummy),
        fleet=fleet,
        dispatcher=Dispatcher(fleet, config.router),
        describe=lambda: _resolved(config, name, server.port, fleet),
    )
    server = HttpServer(create_app(service), config.router.host, config.router.port)
    return server


def _resolved(config: Config, name: str, port: int, fleet: Fleet) -> dict[str, Any]:
    """The settings with what only the running cluster knows filled in."""
    router = replace(config.router, served_model_name=name, port=port)
    stage = replace(config.stage, **(fleet.tightest.settings if fleet.tightest else {}))
    return replace(config, router=router, stage=stage).describe()
