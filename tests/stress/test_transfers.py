"""Thousands of hand-offs between real processes over real NIXL, through small pools."""

import multiprocessing
import tempfile
from multiprocessing.connection import wait

import pytest

from tests.stress import peer

HANDOFFS_EACH = 2000


@pytest.fixture
def spawn():
    """Start a peer, and return `receive` and `send` for it."""
    context, processes = multiprocessing.get_context("spawn"), []

    def start(job, name):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=peer.main, args=(job, name, folder, theirs)))
        processes[-1].start()

        def receive():
            ready = wait([ours, *(process.sentinel for process in processes)], timeout=120)
            assert ready == [ours], "a peer died or hangs"
            return ours.recv()

        return receive, ours.send

    with tempfile.TemporaryDirectory() as folder:
        yield start
        for process in processes:
            process.kill()
            process.join()


def test_every_byte_arrives_through_small_pools_and_random_aborts(spawn):
    exporters = {name: spawn("export", name) for name in ("p0", "p1")}
    importers = [spawn("import_", name) for name in ("d0", "d1")]
    contacts = {name: receive() for name, (receive, _) in exporters.items()}
    for seed, (_, send) in enumerate(importers):
        send((seed, HANDOFFS_EACH, contacts))

    for receive, _ in importers:
        seen, verified_bytes, held = receive()
        print(seen, f"{verified_bytes / 1e6:.0f} MB verified")
        assert seen.keys() == {"length", "aborted while WAITING", "aborted while RECEIVING"}
        assert seen["length"] >= HANDOFFS_EACH
        assert min(seen.values()) > 50
        assert verified_bytes > HANDOFFS_EACH * 40 * peer.TOKEN_WORDS * 8
        assert held == 0
    for receive, send in exporters.values():
        send("drain")
        assert receive() == 0
