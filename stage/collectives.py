"""The interface through which the ranks of one worker act together. `pd.worker` implements it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor


@dataclass(frozen=True)
class Partition:
    """A partition is the part of a model that one rank of a tensor-parallel group holds."""

    rank: int = 0
    degree: int = 1

    def of(self, count: int) -> range:
        """Return this rank's share of `count` things. If they are too few, ranks repeat them."""
        first = count * self.rank // self.degree
        return range(first, first + max(1, count // self.degree))

    def padded_width(self, count: int) -> int:
        """Return the size of every rank's share of things that need not divide, such as tokens."""
        return -(-count // self.degree)


@dataclass(frozen=True)
class PageCut:
    """A page moves in *parts*, of which the ranks of every degree in a cluster hold whole ones.

    A page of KV has shards, which ranks repeat if there are too few. No rank repeats any of a
    recurrent state, so that may have more shards. Then a shard of KV is cut into several parts, and
    one of a state is a single part.
    """

    shards: int = 1
    parts: int = 1  # of each shard of KV
    state_shards: int = 0

    @classmethod
    def with_states(cls, shards: int, degrees: Iterable[int]) -> Self:
        partitions = [Partition(0, degree) for degree in degrees]
        count = math.lcm(*(each.degree for each in partitions))
        most = max(-(-len(each.of(count)) // len(each.of(shards))) for each in partitions)
        return cls(shards, 1 << (most - 1).bit_length(), count)

    def held(self, partition: Partition, is_state: bool = False) -> range:
        """Return the parts with which a rank's page begins. Those of KV fill it."""
        if is_state:
            return partition.of(self.state_shards)
        own = partition.of(self.shards)
        return range(own.start * self.parts, own.stop * self.parts)


class Collectives(Protocol):
    """Every rank must make the same calls in the same order, apart from those with messages."""

    @property
    def partition(self) -> Partition: ...

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` with the sum over all ranks, whose bits are the same on each."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fill `out`, which has a first dimension for the ranks, with each rank's `x`."""

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return each rank's numbers, on the host. The others may be minutes late."""

    def broadcast(self, message: object) -> None:
        """Send one of the messages of `stage.runner.ranks` from rank 0 to all the others."""

    def report(self, message: object) -> None:
        """Send one of those messages from another rank to rank 0. Any thread may call this."""

    def take_reports(self) -> list[object]:
        """Return the reports that have reached rank 0, without waiting."""


class SingleRank:
    """These are the collectives of a worker of degree 1, which needs no process group."""

    partition = Partition()

    def all_reduce(self, x: Tensor) -> None:
        """Do nothing, since `x` is the whole sum."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        out[0] = x

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def broadcast(self, message: object) -> None:
        """Do nothing, since there is no other rank."""

    def report(self, message: object) -> None:
        """Do nothing, since this is rank 0."""

    def take_reports(self) -> list[object]:
        return []


SINGLE_RANK = SingleRank()
