"""A group's collectives, on `torch.distributed`: NCCL for tensors on GPUs, and otherwise gloo."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from pd.worker.spec import GroupSpec
from stage.api import SetupError
from stage.collectives import Partition
from stage.runner.ranks import MESSAGES
from transport.codec import Codec
from transport.pipe import Pipe

CODEC = Codec(3, *MESSAGES)

# The heartbeats end a group that has a dead or frozen rank, so a collective never has to.
_NEVER = timedelta(days=20)
_POLL_INTERVAL_S = 0.005


class TorchCollectives:
    """The constructor joins the worker's group, and returns once all its ranks have."""

    def __init__(self, group: GroupSpec, on_gpu: bool) -> None:
        self.partition = Partition(group.rank, group.degree)
        self.is_waiting = False  # for the other ranks; any thread may read it
        self.pipes = [Pipe(end, CODEC) for end in group.own_ends(group.calls)]
        self._reports = ThreadPoolExecutor(1, "reports")
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        store = distributed.FileStore(f"/proc/self/fd/{group.rendezvous}", group.degree)  # type: ignore[attr-defined]
        with _threads_that_never_preempt():
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
                store=store,
                rank=group.rank,
                world_size=group.degree,
                timeout=_NEVER,
            )
        if on_gpu:  # NCCL allocates at its first call, which must come before memory is measured
            self.all_reduce(torch.zeros(1, device=torch.device("cuda", group.rank)))

    def all_reduce(self, x: Tensor) -> None:
        self._call(distributed.all_reduce, x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._call(distributed.all_gather, list(out), x)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        table = torch.zeros(self.partition.degree, len(numbers), dtype=torch.int64)
        table[self.partition.rank] = torch.tensor(numbers)
        work = self._call(distributed.all_reduce, table, async_op=True)
        while not work.is_completed():  # a wait that uses no CPU would count as being stuck
            time.sleep(_POLL_INTERVAL_S)
        self._call(work.wait)
        return table.tolist()

    def broadcast(self, message: object) -> None:
        for pipe in self.pipes:
            pipe.send(message)

    def report(self, message: object) -> None:
        self._reports.submit(self.pipes[0].send, message)  # rank 0 may itself be blocked in a send

    def take_reports(self) -> list[object]:
        return [message for pipe in self.pipes for message in pipe.receive()]

    def _call(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.is_waiting = True
        try:
            return collective(*arguments, **options)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            raise SetupError(f"it lost touch with another of its ranks ({cause})") from None
        finally:
            self.is_waiting = False


@contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Start threads under SCHED_BATCH, which makes gloo seven times as fast on a rank's one core.

    gloo's socket thread spins on a lock. If it preempts the holder, that costs a whole time slice.
    """
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with ExitStack() as restore:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield
