"""A group whose ranks are threads that take turns, so that it starts in no time."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from stage.collectives import SINGLE_RANK, Partition
from tests.support.engines import local


class _Table:
    """Where the ranks meet. Only the one that holds `turn` runs, as Triton's interpreter needs."""

    def __init__(self, degree):
        self.turn, self.barrier = threading.Lock(), threading.Barrier(degree, timeout=600)
        self.offered, self.inboxes = [None] * degree, [SimpleQueue() for _ in range(degree - 1)]
        self.reports = SimpleQueue()

    @contextmanager
    def waiting(self):
        self.turn.release()
        try:
            yield
        finally:
            self.turn.acquire()


class ThreadCollectives:
    def __init__(self, table, rank):
        self._table, self.partition = table, Partition(rank, len(table.offered))

    def _share(self, value):
        table = self._table
        table.offered[self.partition.rank] = value
        with table.waiting():
            table.barrier.wait()
            shared = list(table.offered)
            table.barrier.wait()
        return shared

    def all_reduce(self, x):
        x.copy_(sum(self._share(x.clone())))

    def all_gather(self, out, x):
        out.copy_(torch.stack(self._share(x.clone())))

    def exchange(self, numbers):
        return self._share(list(numbers))

    def broadcast(self, message):
        for inbox in self._table.inboxes:
            inbox.put(message)

    def report(self, message):
        self._table.reports.put(message)

    def take_reports(self):
        with self._table.waiting():
            time.sleep(1e-4)  # so that the other ranks get a turn
        return [self._table.reports.get() for _ in range(self._table.reports.qsize())]


@contextmanager
def group(folder, degree, device=lambda rank: None, **settings):
    """Yield rank 0's stage, with the others' `secondaries` and the stages of all `ranks`."""
    table, secondaries, stages = _Table(degree), [], [None] * degree

    def load(rank):
        collectives = ThreadCollectives(table, rank) if degree > 1 else SINGLE_RANK
        stages[rank] = local.load(folder, device(rank), collectives, **settings)
        return stages[rank]

    def follow(rank):
        def next_message():
            with table.waiting():
                return table.inboxes[rank - 1].get()

        try:
            with table.turn:
                secondaries.append(secondary := load(rank).create_secondary())
                for message in iter(next_message, None):
                    secondary.handle(message)
        except BaseException:
            table.barrier.abort()
            raise

    with ThreadPoolExecutor(degree) as pool:
        others = [pool.submit(follow, rank) for rank in range(1, degree)]
        try:
            with table.turn:
                stage = load(0)
                stage.secondaries, stage.ranks = secondaries, stages
                yield stage
        finally:
            table.barrier.abort()
            ThreadCollectives(table, 0).broadcast(None)
            for error in (each.exception() for each in others):
                if error and not isinstance(error, threading.BrokenBarrierError):
                    raise error
