"""A prefill and a decode engine in the test's own process, joined by the real hand-off.

It stands in for a split cluster. Messages pass through lists, and `memmove` takes NIXL's place.
"""

import ctypes
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from pd.handoff import rank_reader
from pd.handoff.context import HandoffContext
from pd.handoff.exporter import Exporter
from pd.handoff.importer import Importer
from pd.handoff.messages import CODEC
from pd.handoff.rank_reader import JointRead, RankReader
from pd.handoff.seals import SealAllocator
from pd.handoff.settings import HandoffSettings
from stage.api import Phase
from stage.collectives import Partition
from tests.support.engines import local
from tests.support.engines.ranks import group
from transport.memory import AgentInfo, descriptors


class _MemoryReader:
    """`NixlReader` for peers in the same process."""

    def __init__(self, name, regions):
        self.agent_info, self._peers = AgentInfo(b"", regions), {}
        self.add_peer, self.poll = self._peers.__setitem__, lambda: None

    def read(self, peer, region, source, target):
        theirs, ours = self._peers[peer].regions[region], self.agent_info.regions[region]
        sources, targets = (each.tolist() for each in descriptors(theirs, source, ours, target))
        for (start, size, _), (destination, _, _) in zip(sources, targets, strict=True):
            ctypes.memmove(destination, start, size)
        return SimpleNamespace(done=True, error=None)


class _Side:
    """An engine and its `Connector`. The clock stands still, so no lease expires."""

    def __init__(self, name, stage):
        self.name, self.outbox, self._events, self._leases = name, deque(), [], count()
        self.engine, degree = stage.create_engine(self), len(stage.ranks)
        with patch.object(rank_reader, "NixlReader", _MemoryReader):
            self.readers = [
                RankReader(
                    name,
                    its.buffers.transfer_regions,
                    Partition(rank, degree),
                    its.plan.pages.cut,
                )
                for rank, its in enumerate(stage.ranks)
            ]
        seals = SealAllocator(self.readers[0].seals)
        context = HandoffContext(HandoffSettings(), self._send, self._events.append, float, seals)
        self.exporter, self.importer = Exporter(context), Importer(context, self._read)
        self.receive, self.offer = self.importer.receive, self.exporter.offer
        self.commit, self.lend = self.exporter.commit, self.exporter.lend

    def poll(self):
        events, self._events[:] = list(self._events), []
        return events

    def open(self, request, *counts):
        self.importer.open(lease := f"{self.name}/{next(self._leases)}", request, *counts)
        return lease

    def load(self, *arguments):
        self.importer.load(lease := f"{self.name}/{next(self._leases)}", *arguments)
        return lease

    def cancel(self, lease, reason, cause):
        self.exporter.cancel(lease, reason, cause)
        self.importer.cancel(lease)

    def _send(self, peer, message):
        self.outbox.append(CODEC.encode(message))

    def _read(self, peer, region, source, target):
        readers = self.readers[:1] if region == "seals" else self.readers
        return JointRead([each.read(peer, region, source, target) for each in readers])


class Pair:
    """It has the methods of an engine that `local.run` needs, and hands off every request."""

    def __init__(self, prefill, decode):
        self._sides = source, target = _Side("prefill", prefill), _Side("decode", decode)
        self.prefill, self.decode = source.engine, target.engine
        for own, peer in (self._sides, reversed(self._sides)):
            for reader in own.readers:
                reader.add_peer(peer.name, [each.agent_info for each in peer.readers])

    @property
    def requests(self):
        return self.decode.requests or self.prefill.requests

    def add(self, request, grammar=None):
        self.decode.add(replace(request, phase=Phase.IMPORT, source="prefill"), grammar)

    def step(self):
        for sender, receiver in (self._sides, reversed(self._sides)):
            while sender.outbox:
                message = CODEC.decode(sender.outbox.popleft())
                receiver.exporter.handle(sender.name, message)
                receiver.importer.handle(message)
            receiver.exporter.tick()
            receiver.importer.tick()
        assert not self.prefill.step()
        return self.decode.step()


@contextmanager
def split(folder, degrees=(1, 1), **settings):
    """Yield a `Pair` of these tensor-parallel degrees. It must hold no page in the end."""
    with ExitStack() as groups:
        load = partial(group, folder, peer_degrees=degrees, **settings)
        yield (pair := Pair(*(groups.enter_context(load(degree)) for degree in degrees)))
        for _ in range(2):  # for the last ack to arrive
            assert not pair.step()
        for engine in (pair.prefill, pair.decode):
            local.settle(engine)
            assert not engine.scheduler.kv_cache.pool.num_used
