"""Reading another process's memory over NIXL."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from transport import cuda_ipc
from transport.memory import AgentInfo, Blocks, Region, descriptors

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")  # read at import

import nixl

# NIXL's exceptions share no base class.
_NIXL_ERRORS: tuple[type[Exception], ...] = tuple(
    kind
    for kind in vars(nixl._bindings).values()
    if isinstance(kind, type) and issubclass(kind, Exception)
)
_READ_ERRORS: tuple[type[Exception], ...] = (ValueError, *_NIXL_ERRORS)


class RegistrationError(Exception):
    """NIXL has refused a region."""


@dataclass(eq=False)
class NixlRead:
    peer: str
    done: bool = False
    error: str | None = None


class NixlReader:
    """A reader exposes this process's regions and reads those of peers, from one thread only."""

    def __init__(self, name: str, regions: dict[str, Region]) -> None:
        # NIXL's own progress thread would spin on a whole core; `poll` does its work instead.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        self._agent = nixl.nixl_agent(name, config)
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
        for key, region in regions.items():
            extent = region.address, region.block_bytes * region.blocks, region.device, ""
            try:
                self._agent.register_memory([extent], region.kind)
            except _NIXL_ERRORS as error:
                message = f"NIXL cannot register the {key} as {region.kind}"
                raise RegistrationError(message) from error
        handles = cuda_ipc.export(regions.values())
        self.agent_info = AgentInfo(self._agent.get_agent_metadata(), regions, handles)
        self._peers: dict[str, AgentInfo] = {}
        # The peers whose metadata the agent has loaded, each with the mappings of its GPU memory.
        self._connected: dict[str, ExitStack] = {}
        self._stale: set[str] = set()  # peers to disconnect once their last read has ended
        self._handles: dict[NixlRead, Any] = {}

    def add_peer(self, peer: str, agent_info: AgentInfo) -> None:
        self._peers[peer] = agent_info

    def remove_peer(self, peer: str) -> None:
        self._peers.pop(peer, None)
        self._stale.add(peer)

    def read(self, peer: str, region: str, source: Blocks, target: Blocks) -> NixlRead:
        """Start copying blocks from the peer's region to the local region of the same name."""
        read, agent = NixlRead(peer), self._agent
        try:
            if (agent_info := self._peers.get(peer)) is None:
                raise ValueError(f"{peer} is not a known peer")
            ours, theirs = self.agent_info.regions[region], agent_info.regions[region]
            remote, local = descriptors(theirs, source, ours, target)
            if peer not in self._connected:
                agent.add_remote_agent(agent_info.metadata)
                self._connected[peer] = cuda_ipc.keep_mapped(peer, agent_info.ipc_handles)
            local_descs = agent.get_xfer_descs(local, ours.kind)
            remote_descs = agent.get_xfer_descs(remote, theirs.kind)
            self._handles[read] = agent.initialize_xfer("READ", local_descs, remote_descs, peer)
            self._update(read, agent.transfer(self._handles[read]))
        except _READ_ERRORS as error:
            self._finish(read, str(error))
        return read

    def poll(self) -> None:
        """Advance our reads, and let those of peers complete."""
        self._agent.get_new_notifs()
        for read, handle in list(self._handles.items()):
            try:
                self._update(read, self._agent.check_xfer_state(handle))
            except _NIXL_ERRORS as error:
                self._finish(read, str(error))
        for peer in self._stale.difference(read.peer for read in self._handles):
            self._stale.remove(peer)
            if peer in self._connected:
                with suppress(*_NIXL_ERRORS):  # NIXL drops a disconnected peer by itself
                    self._agent.remove_remote_agent(peer)
                self._connected.pop(peer).close()

    def _update(self, read: NixlRead, state: str) -> None:
        if state != "PROC":
            self._finish(read, None if state == "DONE" else "NIXL reported an error")

    def _finish(self, read: NixlRead, error: str | None) -> None:
        """Mark the read as done and release its handle. An earlier release would not stop it."""
        read.done, read.error = True, error
        if handle := self._handles.pop(read, None):
            with suppress(*_NIXL_ERRORS):
                handle.release()
        if error:
            self._stale.add(read.peer)  # a later read connects again
