"""Running a worker as a child process. Both launchers use this, Ray's on the worker's node."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from pd.host.gpus import GpuShare
from pd.worker.spec import ROUTER_LOST_STATUS, WorkerSpec

_BOOTSTRAP = Path(__file__).parents[1] / "bootstrap.py"


def module_command(module: str) -> list[str]:
    return [sys.executable, "-P", str(_BOOTSTRAP), module]


async def spawn(
    spec: WorkerSpec, defaults: Mapping[str, str], threads: int, gpu: GpuShare | None
) -> asyncio.subprocess.Process:
    """Start a worker process. torch's threads do not spin, since the kernels need their cores."""
    environment = {"OMP_WAIT_POLICY": "passive", **defaults, **os.environ}
    environment["OMP_NUM_THREADS"] = str(threads)
    if gpu:
        gpu.apply_to(environment)
    process = await asyncio.create_subprocess_exec(
        *module_command("pd.worker.process"),
        stdin=asyncio.subprocess.PIPE,
        env=environment,
        pass_fds=[spec.cores.idle_table] if spec.cores else [],
        start_new_session=True,  # Ctrl-C reaches the launcher alone
    )
    assert process.stdin is not None
    with suppress(RuntimeError):  # the child has ended already, which `wait_for_exit` will report
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
    process.stdin.close()
    return process


async def wait_for_exit(process: asyncio.subprocess.Process) -> str:
    code = await process.wait()
    if code == -signal.SIGKILL:
        return "its process was killed, by a user or for lack of memory"
    if code == ROUTER_LOST_STATUS:
        return "its connection to the router was refused or broke"
    return f"its process ended with {f'signal {-code}' if code < 0 else f'status {code}'}"
