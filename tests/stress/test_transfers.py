"""Thousands of hand-offs between real processes over real NIXL, through small pools.

Peers are groups of unequal degrees. Each rank compares every byte that it imports, and dies at
the first wrong one.
"""

import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count, cycle, product

import pytest

from pd.handoff.settings import HandoffSettings
from tests.stress import peer
from tests.support.serving.cluster import until
from tests.support.serving.forked import CONTEXT

pytestmark = pytest.mark.slow

DEGREES = {"pa": 1, "pb": 4, "da": 2, "db": 1}  # two that export and two that import
PLACES = tuple(DEGREES)
EXPORTERS, IMPORTERS = PLACES[:2], PLACES[2:]
UNANSWERED = "p has not answered for 0.4 s"


class Remote:
    def __init__(self, name, *arguments):
        self.name, (self._pipe, theirs) = name, CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=peer.main, args=(theirs, name, *arguments))
        self.process.start()
        theirs.close()

    def ask(self, *call):
        self._pipe.send(call)
        assert self._pipe.poll(60), f"{self.name} hangs"
        return self._pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


class Mesh:
    """It plays the router and the launcher. A place keeps its address through restarts."""

    def __init__(self, folder, settings, rng):
        self._folder, self._settings, self._rng, self._numbers = folder, settings, rng, count()
        self.peers, self.seen = {}, Counter()

    def start(self, place):
        name, address = f"{place[0]}{next(self._numbers)}", f"ipc://{self._folder}/{place}"
        self.peers[place] = Remote(
            name, address, self._settings, self._rng.random(), DEGREES[place]
        )
        for source, importer in product(EXPORTERS, IMPORTERS):
            if place in (source, importer) and {source, importer} <= self.peers.keys():
                exporter = self.peers[source]
                self.peers[importer].ask("add_peer", exporter.name, exporter.ask("peer_info"))

    def replace(self, place, unnoticed_s):
        (lost := self.peers.pop(place)).kill()
        time.sleep(unnoticed_s)
        for survivor in self.peers.values():
            survivor.ask("lose", lost.name)
        self.start(place)

    def tally(self):
        """Return what each importer has seen since the last tally."""
        tallies = [self.peers[place].ask("tally") for place in IMPORTERS]
        for seen in tallies:
            self.seen.update({key: n for key, n in seen.items() if not key.startswith("from ")})
        return tallies

    def run(self, handoffs):
        """Until each importer has completed that many more from each exporter."""
        sources = [f"from {self.peers[place].name}" for place in EXPORTERS]
        totals = [Counter() for _ in self.tally()]

        def is_enough():
            for total, seen in zip(totals, self.tally(), strict=True):
                total.update(seen)
            return all(total[source] >= handoffs for total, source in product(totals, sources))

        until(is_enough, seconds=240)

    def wait_for(self, outcome, total):
        """Until the importers have seen it that often in all."""
        until(lambda: self.tally() and self.seen[outcome] >= total, seconds=120)


@contextmanager
def meshed(rng, **settings):
    with tempfile.TemporaryDirectory() as folder:
        mesh = Mesh(folder, HandoffSettings(**settings), rng)
        try:
            for place in PLACES:
                mesh.start(place)
            yield mesh
            assert [mesh.peers[place].ask("drain") for place in reversed(PLACES)] == [0] * 4
        finally:
            print(dict(mesh.seen))
            for remote in mesh.peers.values():
                remote.kill()
    assert mesh.seen["bytes"] > mesh.seen["tokens"] * peer.TOKEN_WORDS * 8 > 0


def test_every_byte_arrives_through_small_pools_and_random_aborts(rng):
    """Leases outlast the test, so one that is forgotten shows as a leak."""
    aborts = "aborted while WAITING", "aborted while RECEIVING"
    with meshed(rng, lease_timeout_s=3600, read_timeout_s=60) as mesh:
        mesh.run(500)
        for abort in aborts:
            mesh.wait_for(abort, total=51)
    assert mesh.seen.keys() == {"length", "tokens", "bytes", *aborts}


def test_no_wrong_byte_is_taken_through_kills_stops_and_expiry(rng, seconds):
    faults = list(product(PLACES, ["kill", "stop", "stop and kill"]))
    rng.shuffle(faults)
    with meshed(rng, lease_timeout_s=0.4, read_timeout_s=0.4, max_quarantine=1) as mesh:
        end = time.monotonic() + seconds
        for place in IMPORTERS:
            mesh.peers[place].ask("let_leases_expire")
        mesh.tally()  # a kill would lose what its victim has seen
        for number, (place, fault) in enumerate(cycle(faults)):
            if number >= len(faults) and time.monotonic() > end:
                break
            pid = rng.choice(mesh.peers[place].ask("pids"))
            time.sleep(rng.uniform(0, 0.1))
            if "stop" in fault:
                os.kill(pid, signal.SIGSTOP)
                if number >= len(faults):
                    time.sleep(rng.uniform(0.3, 1))
                elif place == "pa":  # its one rank is the one that answers renewals
                    mesh.wait_for(UNANSWERED, total=mesh.seen[UNANSWERED] + 1)
                else:
                    time.sleep(0.7)
            if "kill" in fault:
                mesh.replace(place, unnoticed_s=rng.uniform(0, 0.3))
            else:
                os.kill(pid, signal.SIGCONT)
            mesh.seen[fault] += 1
            mesh.run(10)
    assert {"p is down", peer.EXPIRED, UNANSWERED} <= mesh.seen.keys()


def test_a_stale_read_is_caught_when_only_one_rank_is_late(rng):
    """The exporter lets go without a word, after rank 0 has read and before rank 1 does."""
    with meshed(rng, lease_timeout_s=1, read_timeout_s=60) as mesh:
        importer = mesh.peers["da"]

        def is_caught_often():
            importer.ask("delay_last_rank", 0.15)
            time.sleep(0.05)
            for place in EXPORTERS:  # the other importer's prompts then overwrite the pages
                mesh.peers[place].ask("lose", importer.name)
            mesh.run(3)
            return mesh.seen["p let go of the pages before they were read"] >= 10

        until(is_caught_often, seconds=120)
