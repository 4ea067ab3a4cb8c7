"""Connecting to a Ray cluster or starting a private one, and calling Ray off the event loop."""

import asyncio
import logging
import os
import secrets
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pd.host import gpus, resources
from pd.host.child import module_command
from pd.host.lifetime import private_folder
from stage.api import SetupError

Result = TypeVar("Result")

_OBJECT_STORE_BYTES = 80 * 2**20  # the least that Ray allows, since nothing is put there
_CONNECT_TIMEOUT_S = 5
# Actors import from the folder that `ray.init` ran in, which must not hold a user's own router.py.
_PACKAGE_ROOT = Path(__file__).parents[2]


class RayThread:
    """This thread calls Ray, which blocks while its head is silent, so that the supervisor goes on.

    Calls keep their order. The thread is a daemon, so that no call can delay the process's exit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._run, name="ray", daemon=True).start()

    def post(self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((function, future))
        return future

    async def call(self, function: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.post(function))

    def _run(self) -> None:
        while True:
            function, future = self._calls.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)


@contextmanager
def start_local(device: str) -> Iterator[Any]:
    """Start a private Ray cluster that listens on loopback alone, and yield the `ray` module."""
    os.environ["RAY_AUTH_MODE"], os.environ["RAY_AUTH_TOKEN"] = "token", secrets.token_hex(32)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray swaps loopback for a public IP
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or workers yield to any program
    ray = _import_ray()

    class Head(ray._private.node.Node):  # type: ignore[name-defined,misc]
        def start_api_server(self, **_: object) -> None:
            """Start no API server, since it queries cloud metadata addresses whatever is set."""

    # The folder's path must be short, since the paths of Ray's sockets begin with it.
    with private_folder(Path("/tmp")) as folder, ExitStack() as cleanup:
        params = ray._private.parameter.RayParams(
            node_ip_address="127.0.0.1",
            num_cpus=len(resources.usable_cores()),
            num_gpus=len(gpus.visible(device)),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(folder),
        )
        head = Head(params, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        try:
            (raylet,) = head.all_processes["raylet"]
            reaper = [*module_command("pd.launchers.ray_reaper"), str(raylet.process.pid)]
            cleanup.enter_context(
                subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True)
            )
            with connect(head.address, _node_ip_address="127.0.0.1"):
                yield ray
        finally:
            head.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


@contextmanager
def connect(address: str, **options: str) -> Iterator[Any]:
    """Connect to a running Ray cluster, and yield the `ray` module."""
    ray = _import_ray()
    try:
        if address != "auto":  # Ray itself would try for minutes
            parts = urlsplit(f"//{address}")
            if "/" in address or not (parts.hostname and parts.port):
                raise ValueError("it should be local, auto, or the head's HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
        with chdir(_PACKAGE_ROOT):
            ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())
        raise SetupError(
            f"cannot use --ray {address} ({cause}); run this on a node of a Ray cluster, "
            "or pass --ray local"
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _import_ray() -> Any:
    """Import Ray, after setting the environment variables that it reads at import."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would upload the working folder and start its actors through uv again.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    try:
        import ray
    except ImportError:
        raise SetupError("--ray needs Ray; install it with: pip install 'pdloop[ray]'") from None
    return ray
