"""Memory that peers can read, described without NIXL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Blocks = Sequence[int] | NDArray[np.int64]


@dataclass(frozen=True)
class Region:
    """A region is an array of equal blocks, which its owner keeps until the process ends."""

    address: int
    block_bytes: int
    blocks: int
    kind: Literal["DRAM", "VRAM"] = "DRAM"  # the host's memory, or a GPU's
    device: int = 0  # the GPU's index among those that the owner sees


@dataclass(frozen=True)
class IpcHandle:
    """This handle lets a process of the same host map an allocation on a GPU."""

    host: str
    opaque: bytes


@dataclass(frozen=True)
class AgentInfo:
    """This record holds all that a peer needs to read a NIXL agent's regions."""

    metadata: bytes
    regions: dict[str, Region]
    ipc_handles: tuple[IpcHandle, ...] = ()


@dataclass(frozen=True)
class PeerInfo:
    """This record tells how to reach a peer: its channel's address and its readable memory."""

    address: str
    agents: tuple[AgentInfo, ...]  # one for each of its processes


class Read(Protocol):
    """A read cannot be cancelled: it may write to its target until it is `done`."""

    @property
    def done(self) -> bool: ...

    @property
    def error(self) -> str | None: ...


def descriptors(
    source: Region, source_blocks: Blocks, target: Region, target_blocks: Blocks
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Return each side's (address, bytes, device) rows, merging blocks adjacent on both sides."""
    if source.block_bytes != target.block_bytes or len(source_blocks) != len(target_blocks):
        raise ValueError("the source and the target differ in size")
    for region, blocks in ((source, source_blocks), (target, target_blocks)):
        if np.min(blocks) < 0 or np.max(blocks) >= region.blocks:
            raise ValueError(f"a block lies outside the {region.blocks} that exist")
    pairs = np.array([source_blocks, target_blocks], np.int64)
    starts = np.flatnonzero((np.diff(pairs, prepend=-2) != 1).any(axis=0))
    rows = np.zeros((2, len(starts), 3), np.uint64)
    rows[:, :, 0] = pairs[:, starts] * source.block_bytes + [[source.address], [target.address]]
    rows[:, :, 1] = np.diff(starts, append=len(source_blocks)) * source.block_bytes
    rows[:, :, 2] = [[source.device], [target.device]]
    return rows[0], rows[1]
