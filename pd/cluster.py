"""A whole cluster: the router in this process, and the workers that a launcher starts."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from pd.config import Config
from pd.control.preflight import preflight
from pd.control.scaling import Scaler
from pd.control.supervisor import Supervisor
from pd.grammars.builders import GrammarBuilders
from pd.host import gpus
from pd.launchers.base import Launcher
from pd.launchers.local import LocalLauncher
from pd.launchers.ray import RayLauncher
from router.app import create_app
from router.dispatch.dispatcher import Dispatcher
from router.fleet.workers import Fleet, Progress, Role
from router.front import Front
from router.http.service import ServedModel, Service
from router.monitoring.routes import release
from router.protocols.generation_body import SamplingFields
from router.text.chat_template import read_template
from router.text.tokenizer import ChatOptions, Tokenizer
from stage.api import SetupError
from stage.models.checkpoint import Checkpoint, find_checkpoint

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
    with closing(Front(config.router)) as front:
        if config.stage.device == "cuda" and config.cluster.ray in (None, "local"):
            gpus.check_degree(max(config.cluster.degrees), len(gpus.visible("cuda")))
        checkpoint = _find_checkpoint(config)
        progress(f"loading {config.cluster.model}")
        if config.stage.kv_layout == "shared":
            log.warning(
                "stage.kv_layout shared changes the model's outputs, and ruins those of Ouro"
            )
        with closing(launch(config, checkpoint.folder)) as launcher:
            uvloop.run(_run(config, checkpoint, launcher, front, progress, ready))


def precompile(config: Config, progress: Progress, done: Callable[[], None]) -> None:
    """Start the cluster with no limit on tuning, so that it fills its caches, and stop it again."""

    def stop(_: str) -> None:
        done()
        signal.raise_signal(signal.SIGINT)

    router = replace(config.router, host="127.0.0.1", port=0, ssl_certfile=None, ssl_keyfile=None)
    stage = replace(config.stage, tuning_budget_s=None)
    serve(replace(config, router=router, stage=stage), progress, stop)


async def _run(
    config: Config,
    checkpoint: Checkpoint,
    launcher: Launcher,
    front: Front,
    progress: Progress,
    ready: Callable[[str], None],
) -> None:
    signals = _stop_signals()
    fleet = Fleet(launcher.address, launcher.keys, config.router.worker_timeout_s, progress)
    supervisor, dispatcher = Supervisor(fleet, launcher, config), Dispatcher(fleet, config.router)
    scaler = Scaler(supervisor, dispatcher, config.cluster.drain_timeout_s)
    builders = GrammarBuilders(checkpoint.folder, config.router.grammar_timeout_s)
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(builders.stop)
        cleanup.push_async_callback(supervisor.stop)
        try:
            supervisor.add(map(Role, config.cluster.roles))  # they load while the server starts
            model = await asyncio.to_thread(_load_model, config, checkpoint, builders)
            if (tokenizer := model.tokenizer) and tokenizer.template.source:
                progress(tokenizer.chats.summary)
            service = Service(model, fleet, dispatcher, config.router)
            describe = partial(_describe, config, model, front.listener.port, fleet, scaler)
            app = create_app(service, front.request_log, describe, scaler.scale)
            server = await front.take_over(app)
            cleanup.push_async_callback(server.stop)
            cleanup.push_async_callback(scaler.stop)
            if await _wait_for_first(asyncio.shield(fleet.started), signals.get()):
                return
            _tune_gc()
            ready(front.listener.url)
            outcome = await _wait_for_first(supervisor.exhausted(), signals.get())
            if isinstance(outcome, SetupError):
                raise outcome
            if outcome == signal.SIGTERM:
                seconds = config.cluster.drain_timeout_s
                if dispatcher.unfinished:
                    log.warning("draining for up to %g s; another signal stops at once", seconds)
                await _wait_for_first(dispatcher.drain(), asyncio.sleep(seconds), signals.get())
        finally:
            dispatcher.stop()  # first, so that streams get their error before the server stops
            fleet.close()


def _tune_gc() -> None:
    """Collect rarely and skip the libraries: a walk stalls streams, and tokens make no cycles."""
    gc.freeze()
    gc.set_threshold(10_000)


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


def _find_checkpoint(config: Config) -> Checkpoint:
    cluster, stage = config.cluster, config.stage
    checkpoint = find_checkpoint(
        cluster.model,
        cluster.revision,
        weights=stage.load_format != "dummy",
        overrides=stage.hf_overrides,
        preflight=partial(preflight, config=config),
    )
    if max(cluster.degrees) > 1:  # so that a wrong degree is refused before its ranks are started
        preflight(checkpoint, None, config)
    return checkpoint


def _load_model(config: Config, checkpoint: Checkpoint, builders: GrammarBuilders) -> ServedModel:
    """Load what the router needs of the model, which is everything but the weights."""
    router, is_dummy = config.router, config.stage.load_format == "dummy"
    template = read_template(router.chat_template) if router.chat_template else None
    options = ChatOptions(template, router.tool_call_parser, router.reasoning_parser)
    tokenizer = Tokenizer.load(checkpoint.folder, optional=is_dummy, options=options)
    return ServedModel(
        names=router.served_model_names or (config.cluster.model,),
        eos_token_ids=checkpoint.eos_token_ids or (tokenizer.eos if tokenizer else frozenset()),
        defaults=SamplingFields.defaults(checkpoint.read("generation_config.json")),
        tokenizer=tokenizer,
        build_grammar=builders.build,
    )


def _describe(
    config: Config, model: ServedModel, port: int, fleet: Fleet, scaler: Scaler
) -> dict[str, Any]:
    """Return the version, and the settings with what only the running cluster knows filled in."""
    names = config.router.served_model_name or model.name
    router = replace(config.router, served_model_name=names, port=port)
    stage = replace(config.stage, **(fleet.worker_info.settings if fleet.worker_info else {}))
    settings = replace(config, router=router, stage=stage).describe() | scaler.counts
    return {"version": release(), "settings": settings}
