"""What every rank of a worker loads, and the loop of the ranks that follow rank 0."""

import gc
from pathlib import Path

from pd.handoff import group_reader
from pd.handoff.rank_reader import RankReader
from pd.host.lending import CoreLender
from pd.worker.collectives import TorchCollectives
from pd.worker.spec import WorkerSpec
from pd.worker.watchdog import WatchedLoop
from router.supervision import Role
from stage.collectives import SINGLE_RANK
from stage.devices import open_device
from stage.models.checkpoint import Checkpoint
from stage.runner.ranks import RunCall
from stage.startup.stage import Stage
from transport.pipe import Pipe
from transport.thread import TransferThread

_MAX_READ_S = 60  # on one host, NIXL copies a whole prompt inside one call
_WAKE_INTERVAL_S = 0.2


class Rank:
    """A rank has a device with its share of the model, and a reader for its share of the KV."""

    def __init__(self, spec: WorkerSpec) -> None:
        group, on_gpu = spec.group, spec.stage.device == "cuda"
        device = open_device(spec.stage, spec.memory, spec.gpu_sharers, spec.rank)
        self.cores = CoreLender(spec.cores, device.set_threads) if spec.cores else None
        self.collectives = TorchCollectives(group, on_gpu) if group else None
        collectives = self.collectives or SINGLE_RANK
        checkpoint = Checkpoint(Path(spec.folder))
        self.stage = stage = Stage(
            *(checkpoint, spec.stage, device, collectives, spec.degrees),
            is_prefill=spec.role is Role.PREFILL,
            joins_late=spec.joins_late,
            weights=spec.weights.find() if spec.weights else None,
        )
        regions, cut = stage.buffers.transfer_regions, stage.plan.pages.cut
        self.reader = RankReader(spec.id, regions, collectives.partition, cut, device.attach)
        ends = group.own_ends(group.reads) if group else []
        self.read_pipes = [Pipe(end, group_reader.CODEC) for end in ends]


def watch_transfers(thread: TransferThread) -> WatchedLoop:
    return WatchedLoop.of(thread, lambda: thread.iterations, lambda: _MAX_READ_S)


class SecondaryRank:
    """Any rank but the first only runs the calls and the reads that rank 0 sends to it."""

    def __init__(self, spec: WorkerSpec) -> None:
        rank = Rank(spec)
        assert rank.collectives is not None
        (self._calls,), self._cores = rank.collectives.pipes, rank.cores
        self._transfers = group_reader.SecondaryReader(rank.reader, *rank.read_pipes).thread
        self._secondary = rank.stage.create_secondary()
        gc.freeze()

    def loops(self) -> list[WatchedLoop]:
        """Only rank 0 judges the steps. It waits for this rank in each, so it notices a hang."""
        return [watch_transfers(self._transfers)]

    def run(self) -> str:
        while self._transfers.is_alive():
            for message in self._calls.receive(_WAKE_INTERVAL_S):
                if self._cores and isinstance(message, RunCall):
                    self._cores.claim()
                self._secondary.handle(message)
        return "its transfer thread has died"
