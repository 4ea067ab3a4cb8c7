"""Thousands of hand-offs and loads between real processes over real NIXL, through small pools.

Peers are groups of unequal degrees, and each side loads shared prefixes from the other. Each rank
compares every byte that it imports or loads, and dies at the first wrong one.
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
from tests.stress.peer import loading
from tests.support.serving.cluster import until
from tests.support.serving.forked import CONTEXT

pytestmark = pytest.mark.slow

DEGREES = {"pa": 1, "pb": 4, "da": 2, "db": 1}  # two that export and two that import
PLACES = tuple(DEGREES)
EXPORTERS, IMPORTERS = PLACES[:2], PLACES[2:]
SIDES = "p", "d"
UNANSWERED = "{} has not answered for 0.4 s"
STALE = "{} let go of the pages before they were read"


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
        new = self.peers[place]
        for old in self.peers.values():
            if old is not new:  # exporters first, so that they know every holder that is named
                for one, other in sorted([(old, new), (new, old)], key=lambda pair: pair[1].name):
                    one.ask("add_peer", other.name, other.ask("peer_info"))

    def replace(self, place, unnoticed_s):
        (lost := self.peers.pop(place)).kill()
        time.sleep(unnoticed_s)
        for survivor in self.peers.values():
            survivor.ask("lose", lost.name)
        self.start(place)

    def tally(self, stopped=None):
        """Return the transfers since the last tally, by their kind, source and reader."""
        tallies = (remote.ask("tally") for place, remote in self.peers.items() if place != stopped)
        seen = sum(tallies, Counter())
        self.seen.update({key: n for key, n in seen.items() if isinstance(key, str)})
        return seen

    def run(self, handoffs, loads):
        """Until each exporter and importer have had so many more, with loads in each direction."""
        wanted, totals = Counter(), Counter()
        for places in product(EXPORTERS, IMPORTERS):
            exporter, importer = (self.peers[place].name for place in places)
            wanted["hand-off", exporter, importer] = handoffs
            wanted["load", exporter, importer] = wanted["load", importer, exporter] = loads
        self.tally()

        def is_enough():
            totals.update(self.tally())
            return totals >= wanted

        until(is_enough, seconds=240)

    def wait_for(self, outcomes, stopped=None):
        """Until the peers have seen each of them that often in all."""

        def has_seen_all():
            self.tally(stopped)
            return self.seen >= Counter(outcomes)

        until(has_seen_all, seconds=120)

    def wait_for_silence(self, place):
        """Until a stopped peer has failed a load, and a hand-off too if it is an exporter."""
        side = place[0]
        outcomes = [loading(peer.OTHER_SIDE[side], UNANSWERED)]
        outcomes += [UNANSWERED.format(side)] * (place in EXPORTERS)
        self.wait_for({each: self.seen[each] + 1 for each in outcomes}, stopped=place)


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
    ends = "all came", "some came", "given up", "it cannot lend any of those pages"
    loads = [loading(side, end) for side, end in product(SIDES, ends)]
    with meshed(rng, lease_timeout_s=3600, read_timeout_s=60) as mesh:
        mesh.run(handoffs=300, loads=20)
        mesh.wait_for(dict.fromkeys(aborts, 51) | dict.fromkeys(loads, 5))
    assert mesh.seen.keys() == {"length", "tokens", "bytes", *aborts, *loads}


def test_no_wrong_byte_is_taken_through_kills_stops_and_expiry(rng, seconds):
    faults = list(product(PLACES, ["kill", "stop", "stop and kill"]))
    rng.shuffle(faults)
    with meshed(rng, lease_timeout_s=0.4, read_timeout_s=0.4, max_quarantine=1) as mesh:
        end = time.monotonic() + seconds
        for place in IMPORTERS:
            mesh.peers[place].ask("let_leases_expire")
        for place in ("pb", "da"):
            mesh.peers[place].ask("let_loans_expire")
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
                elif DEGREES[place] == 1:  # its one rank is the one that answers renewals
                    mesh.wait_for_silence(place)
                else:
                    time.sleep(0.7)
            if "kill" in fault:
                mesh.replace(place, unnoticed_s=rng.uniform(0, 0.3))
            else:
                os.kill(pid, signal.SIGCONT)
            mesh.seen[fault] += 1
            mesh.run(handoffs=5, loads=1)
    reasons = "{} is down", "{} ended the hand-off: the lease expired", UNANSWERED
    assert {reason.format("p") for reason in reasons} <= mesh.seen.keys()
    assert {loading(side, reason) for side, reason in product(SIDES, reasons)} <= mesh.seen.keys()


def test_a_stale_read_is_caught_when_only_one_rank_is_late(rng):
    """A source lets go without a word, after rank 0 has read and before the last rank does."""
    with meshed(rng, lease_timeout_s=1, read_timeout_s=60) as mesh:

        def is_caught(late, sources, outcomes):
            mesh.peers[late].ask("delay_last_rank", 0.15)
            time.sleep(0.05)
            for place in sources:  # other prompts then overwrite the pages
                mesh.peers[place].ask("let_go", mesh.peers[late].name)
            mesh.run(handoffs=3, loads=0)
            return mesh.seen >= Counter(outcomes)

        by_importer = {STALE.format("p"): 10, loading("d", STALE): 1}
        until(lambda: is_caught("da", EXPORTERS, by_importer), seconds=120)
        until(lambda: is_caught("pb", IMPORTERS, {loading("p", STALE): 2}), seconds=120)
