"""The interface through which the ranks of one worker act together. `pd.worker` implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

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
