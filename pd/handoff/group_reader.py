"""Reading as a group. Rank 0 holds the leases, and tells the other ranks what to read.

To the importer, a read is done only once it has ended on every rank. So the seal is read after all
of them, and one late rank keeps the pages of all in quarantine.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from pd.handoff.rank_reader import JointRead, RankReader
from transport.codec import Codec
from transport.memory import AgentInfo, Read
from transport.pipe import Pipe
from transport.thread import TransferThread


@dataclass(frozen=True)
class AddPeer:
    peer: str
    agents: tuple[AgentInfo, ...]


@dataclass(frozen=True)
class RemovePeer:
    peer: str


@dataclass(frozen=True)
class Exporting:
    """While a peer may be reading, every rank must poll fast for those reads to end."""

    is_busy: bool


@dataclass(frozen=True)
class StartRead:
    number: int
    peer: str
    region: str
    source: Sequence[int]
    target: Sequence[int]


@dataclass(frozen=True)
class ReadsEnded:
    errors: dict[int, str | None]  # by the reads' numbers


# A secondary first sends its `AgentInfo`, and from then on only `ReadsEnded`.
CODEC = Codec(1, AddPeer, RemovePeer, Exporting, StartRead, AgentInfo, ReadsEnded)


@dataclass
class _SecondaryRead:
    done: bool = False
    error: str | None = None


class GroupReader:
    """This reader runs in the transfer thread of rank 0, with a pipe to each other rank."""

    def __init__(self, own: RankReader, pipes: Sequence[Pipe] = ()) -> None:
        self._own, self.pipes, self.seals, self.attach = own, pipes, own.seals, own.attach
        self._page_bytes = own.page_bytes * (1 + len(pipes))
        others = (next(pipe.receive(wait_s=None)) for pipe in pipes)
        self.agents = own.agent_info, *(each for each in others if isinstance(each, AgentInfo))
        self.transferred = 0, 0.0  # the bytes of pages read, and the seconds in those reads
        self._numbers, self._is_exporting = count(), False
        self._awaited: dict[tuple[Pipe, int], _SecondaryRead] = {}
        self._timed: list[tuple[Read, int, float]] = []  # with their bytes and their start

    def add_peer(self, peer: str, agents: tuple[AgentInfo, ...]) -> None:
        self._tell_secondaries(AddPeer(peer, agents))
        self._own.add_peer(peer, agents)

    def remove_peer(self, peer: str) -> None:
        self._tell_secondaries(RemovePeer(peer))
        self._own.remove_peer(peer)

    def set_exporting(self, is_busy: bool) -> None:
        if is_busy != self._is_exporting:
            self._is_exporting = is_busy
            self._tell_secondaries(Exporting(is_busy))

    def read(self, peer: str, region: str, source: Sequence[int], target: Sequence[int]) -> Read:
        if region == "seals":
            return self._own.read(peer, region, source, target)
        number, began = next(self._numbers), time.perf_counter()
        awaited = {(pipe, number): _SecondaryRead() for pipe in self.pipes}
        self._awaited |= awaited
        # They go first, since on one host our own read copies inside its call.
        self._tell_secondaries(StartRead(number, peer, region, source, target))
        read = JointRead([*awaited.values(), self._own.read(peer, region, source, target)])
        if region != "rows":
            self._timed.append((read, len(target) * self._page_bytes, began))
        self._collect()  # also so that no secondary blocks on a pipe full of answers
        return read

    def poll(self) -> None:
        self._own.poll()
        self._collect()

    def _collect(self) -> None:
        for pipe in self.pipes:
            for message in pipe.receive():
                assert isinstance(message, ReadsEnded)
                for number, error in message.errors.items():
                    part = self._awaited.pop((pipe, number))
                    part.done, part.error = True, error
        for read, size, began in self._timed:
            if read.done and not read.error:
                total, seconds = self.transferred
                self.transferred = total + size, seconds + time.perf_counter() - began
        self._timed = [each for each in self._timed if not each[0].done]

    def _tell_secondaries(self, message: object) -> None:
        for pipe in self.pipes:
            pipe.send(message)


class SecondaryReader:
    """This is the whole hand-off of any rank but the first. It runs in a thread of its own."""

    def __init__(self, own: RankReader, pipe: Pipe) -> None:
        self._own, self._pipe = own, pipe
        self._reads: dict[int, Read] = {}
        self._is_exporting = False
        pipe.send(own.agent_info)
        self.thread = TransferThread(self, [pipe], own.attach)
        self.thread.start()

    @property
    def busy(self) -> bool:
        return self._is_exporting or bool(self._reads)

    def poll(self) -> None:
        for message in self._pipe.receive():
            self._handle(message)
        self._own.poll()
        if ended := [number for number, read in self._reads.items() if read.done]:
            self._pipe.send(ReadsEnded({number: self._reads.pop(number).error for number in ended}))

    def _handle(self, message: object) -> None:
        match message:
            case AddPeer(peer, agents):
                self._own.add_peer(peer, agents)
            case RemovePeer(peer):
                self._own.remove_peer(peer)
            case Exporting(is_busy):
                self._is_exporting = is_busy
            case StartRead(number, peer, region, source, target):
                self._reads[number] = self._own.read(peer, region, source, target)
