"""Running a worker's ranks as child processes. Both launchers use this, Ray's on a node."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from pd.host.child import ChildProcess
from pd.host.gpus import GpuShare
from pd.host.resources import cpu_seconds
from pd.worker.messages import on_rank
from pd.worker.spec import SUPERVISOR_LOST_STATUS, GroupSpec, WorkerSpec
from transport.pipe import create_pipe
from transport.shared_file import create_shared_file


class RankLaunch(NamedTuple):
    spec: WorkerSpec
    threads: int
    gpu: GpuShare | None


@dataclass
class ProcessGroup:
    """A group is the `Process` of one worker or router. When any child ends, all are killed."""

    children: list[ChildProcess]
    on_end: Callable[[], object] = bool
    host: str = "localhost"

    @classmethod
    def spawn(cls, ranks: Sequence[RankLaunch], defaults: Mapping[str, str]) -> "ProcessGroup":
        """Start a worker's ranks, with these defaults for their environment."""
        group = cls([])
        with ExitStack() as inherited, ExitStack() as on_failure:
            on_failure.callback(group.kill)
            links = _create_links(len(ranks), inherited)
            for rank, (spec, threads, gpu) in enumerate(ranks):
                spec = replace(spec, group=links and replace(links, rank=rank))
                group.children.append(_spawn(spec, defaults, threads, gpu))
            on_failure.pop_all()
        return group

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self.children]

    def cpu_s(self, rank: int) -> float:
        return cpu_seconds(self.pids[rank])

    def kill(self) -> None:
        """Send SIGKILL, which also ends a frozen rank. A worker holds nothing worth saving."""
        for child in self.children:
            child.kill()

    async def wait(self) -> str:
        """Wait until all ranks have ended, and return how the first one did."""
        exits = [asyncio.ensure_future(child.ended()) for child in self.children]
        ended, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        rank = min(map(exits.index, ended))
        self.kill()
        codes = await asyncio.gather(*exits)
        self.on_end()
        return on_rank(rank, _describe_exit(codes[rank]))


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


def _spawn(
    spec: WorkerSpec, defaults: Mapping[str, str], threads: int, gpu: GpuShare | None
) -> ChildProcess:
    """Start one rank. torch's threads do not spin, since the kernels need their cores."""
    descriptors = spec.group.descriptors if spec.group else []
    environment = {"OMP_WAIT_POLICY": "passive", **defaults, **os.environ}
    environment["OMP_NUM_THREADS"] = str(threads)
    if gpu:
        gpu.apply_to(environment)
    stage = replace(spec.stage, device="cuda" if gpu else "cpu")
    child = ChildProcess(
        "pd.worker.process",
        replace(spec, stage=stage, gpu_sharers=gpu.sharers if gpu else 1),
        env=environment,
        pass_fds=[*descriptors, spec.cores.idle_table] if spec.cores else descriptors,
        start_new_session=True,  # Ctrl-C reaches the launcher alone
    )
    child.socket.close()
    return child


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed, by a user or for lack of memory"
    if code == SUPERVISOR_LOST_STATUS:
        return "its connection to the supervisor was refused or broke"
    return f"its process ended with {f'signal {-code}' if code < 0 else f'status {code}'}"
