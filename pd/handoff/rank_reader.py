"""One rank's part of a hand-off: it reads its own heads from the ranks that hold them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from pd.handoff.messages import rank_name
from pd.handoff.seals import SEALS_PER_PAGE
from stage.api import SetupError
from stage.collectives import PageCut, Partition
from transport.memory import AgentInfo, Read, Region
from transport.reader import NixlReader, RegistrationError


class Source(NamedTuple):
    """The parts that a rank reads from one rank of a peer, as places within each side's page."""

    rank: int
    theirs: list[int]
    ours: list[int]


def find_sources(
    cut: PageCut, partition: Partition, peer_degree: int, is_state: bool = False
) -> list[Source]:
    """Where several of the peer's ranks hold a part, our ranks spread out over them."""
    held = [cut.held(Partition(rank, peer_degree), is_state) for rank in range(peer_degree)]
    places = defaultdict(list)
    for ours, wanted in enumerate(cut.held(partition, is_state)):
        holders = [rank for rank, its in enumerate(held) if wanted in its]
        rank = holders[partition.rank % len(holders)]
        places[rank].append((held[rank].index(wanted), ours))
    return [Source(rank, *map(list, zip(*pairs, strict=True))) for rank, pairs in places.items()]


@dataclass(frozen=True, eq=False)
class JointRead:
    """Several reads as one. It may fail at once, but is done only when all of them are."""

    parts: Sequence[Read]

    @property
    def done(self) -> bool:
        return all(part.done for part in self.parts)

    @property
    def error(self) -> str | None:
        return next((part.error for part in self.parts if part.error), None)


class RankReader:
    """A block of the region `pages` is one part of a page. Neighbours merge when read."""

    def __init__(
        self,
        worker: str,
        buffers: Mapping[str, Any],
        partition: Partition,
        cut: PageCut,
        attach: Callable[[], None] = lambda: None,
    ) -> None:
        self.attach = attach  # lets the calling thread use the device that holds the buffers
        self._partition, self._cut = partition, cut
        self.page_bytes: int = buffers["pages"][0].nbytes
        self.seals = np.zeros(SEALS_PER_PAGE * len(buffers["rows"]), np.int64)  # rank 0's are used
        regions = {
            "pages": _region(buffers["pages"].flatten(0, 1), cut.parts),
            "rows": _region(buffers["rows"]),
            "seals": Region(self.seals.ctypes.data, self.seals.itemsize, len(self.seals)),
        }
        try:
            self._nixl = NixlReader(rank_name(worker, partition.rank), regions)
        except RegistrationError as error:
            raise SetupError(
                f"{error}; for a GPU, UCX needs libcuda.so.1 and libnvidia-ml.so.1, "
                "and UCX_TLS must not leave out cuda"
            ) from None
        self.agent_info, self.poll = self._nixl.agent_info, self._nixl.poll
        self._degrees: dict[str, int] = {}  # of the peers
        self._find_sources = cache(partial(find_sources, cut, partition))

    def add_peer(self, peer: str, agents: Sequence[AgentInfo]) -> None:
        self._degrees[peer] = len(agents)
        for rank, agent in enumerate(agents):
            self._nixl.add_peer(rank_name(peer, rank), agent)

    def remove_peer(self, peer: str) -> None:
        for rank in range(self._degrees.pop(peer, 0)):
            self._nixl.remove_peer(rank_name(peer, rank))

    def read(self, peer: str, region: str, source: Sequence[int], target: Sequence[int]) -> Read:
        """Start reading pages or states, or rows, which all ranks hold alike, or rank 0's seals."""
        degree = self._degrees.get(peer, 1)  # a read from an unknown peer fails by itself
        sources = self._find_sources(degree, region == "states")
        if region in ("rows", "seals"):
            rank = sources[0].rank if region == "rows" else 0
            return self._nixl.read(rank_name(peer, rank), region, source, target)
        theirs = np.array(source)[:, None] * len(self._cut.held(Partition(0, degree)))
        ours = np.array(target)[:, None] * len(self._cut.held(self._partition))
        return JointRead(
            [
                self._nixl.read(
                    rank_name(peer, each.rank),
                    "pages",
                    (theirs + each.theirs).ravel(),
                    (ours + each.ours).ravel(),
                )
                for each in sources
            ]
        )


def _region(blocks: Any, parts: int = 1) -> Region:
    extent = blocks.data_ptr(), blocks[0].nbytes // parts, len(blocks) * parts
    return Region(*extent, "VRAM" if blocks.is_cuda else "DRAM", blocks.device.index or 0)
