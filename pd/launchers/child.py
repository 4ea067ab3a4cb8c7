"""Running a worker's ranks as child processes. Both launchers use this, Ray's on a node."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from pd.host.gpus import GpuShare
from pd.worker.messages import on_rank
from pd.worker.spec import SUPERVISOR_LOST_STATUS, GroupSpec, WorkerSpec
from transport.pipe import create_pipe
from transport.shared_file import create_shared_file

_BOOTSTRAP = Path(__file__).parents[1] / "bootstrap.py"


def module_command(module: str) -> list[str]:
    return [sys.executable, "-P", str(_BOOTSTRAP), module]


class RankLaunch(NamedTuple):
    spec: WorkerSpec
    threads: int
    gpu: GpuShare | None


class Group:
    """A group is the processes of one worker. When any of them ends, the rest are killed."""

    def __init__(self) -> None:
        self._processes: list[asyncio.subprocess.Process] = []

    @classmethod
    async def spawn(cls, ranks: Sequence[RankLaunch], defaults: Mapping[str, str]) -> "Group":
        group = cls()
        with ExitStack() as inherited, ExitStack() as on_failure:
            on_failure.callback(group.kill)
            links = _create_links(len(ranks), inherited)
            for rank, (spec, threads, gpu) in enumerate(ranks):
                spec = replace(spec, group=links and replace(links, rank=rank))
                group._processes.append(await _spawn(spec, defaults, threads, gpu))
            on_failure.pop_all()
        return group

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def kill(self) -> None:
        """Send SIGKILL, which also ends a frozen rank. A worker holds nothing worth saving."""
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.kill()

    async def wait(self) -> str:
        """Wait until all ranks have ended, and return how the first one did."""
        exits = [asyncio.ensure_future(process.wait()) for process in self._processes]
        ended, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        rank = min(map(exits.index, ended))
        self.kill()
        codes = await asyncio.gather(*exits)
        return on_rank(rank, describe_exit(codes[rank]))


def _create_links(degree: int, cleanup: ExitStack) -> GroupSpec | None:
    if degree == 1:
        return None

    def pipe() -> tuple[int, int]:
        for end in (ends := create_pipe()):
            cleanup.callback(os.close, end)
        return ends

    cleanup.callback(os.close, rendezvous := create_shared_file("rendezvous"))
    calls, reads = ([pipe() for _ in range(degree - 1)] for _ in range(2))
    return GroupSpec(0, rendezvous, calls, reads)


async def _spawn(
    spec: WorkerSpec, defaults: Mapping[str, str], threads: int, gpu: GpuShare | None
) -> asyncio.subprocess.Process:
    """Start one rank. torch's threads do not spin, since the kernels need their cores."""
    descriptors = spec.group.descriptors if spec.group else []
    environment = {"OMP_WAIT_POLICY": "passive", **defaults, **os.environ}
    environment["OMP_NUM_THREADS"] = str(threads)
    if gpu:
        gpu.apply_to(environment)
    process = await asyncio.create_subprocess_exec(
        *module_command("pd.worker.process"),
        stdin=asyncio.subprocess.PIPE,
        env=environment,
        pass_fds=[*descriptors, spec.cores.idle_table] if spec.cores else descriptors,
        start_new_session=True,  # Ctrl-C reaches the launcher alone
    )
    assert process.stdin is not None
    with suppress(RuntimeError):  # the child has ended already, which `Group.wait` will report
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
    process.stdin.close()
    return process


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed, by a user or for lack of memory"
    if code == SUPERVISOR_LOST_STATUS:
        return "its connection to the supervisor was refused or broke"
    return f"its process ended with {f'signal {-code}' if code < 0 else f'status {code}'}"
