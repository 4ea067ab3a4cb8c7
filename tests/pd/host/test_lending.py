"""A decode worker runs on an idle prefill worker's cores too."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pd.host import resources
from pd.host.lending import (
    CoreAllocation,
    CoreAssignment,
    CoreLender,
    CoreShare,
    IdleTable,
    allocate_cores,
)
from pd.host.resources import ExternalLoad, usable_cores
from router.fleet.workers import Role
from tests.support.cluster import until

P, D, B = Role


@pytest.mark.parametrize(
    ("roles", "cores", "running", "expected"),
    [
        ([P, D], 2, {}, [[], [0]]),
        ([P, P, P, D, D], 5, {}, [[], [], [], [0, 2], [1]]),
        ([P, D, D, B], 4, {}, [[], [0], [], []]),
        ([P, B], 2, {}, [[], []]),
        ([P, P, D], 2, {}, [[], [], []]),
        ([P, D], 2, {1: 1}, [[], []]),  # it was started with one thread
    ],
)
def test_a_prefill_worker_lends_to_one_decode_worker_unless_cores_are_shared(
    monkeypatch, roles, cores, running, expected
):
    monkeypatch.setattr(resources, "usable_cores", lambda: list(range(cores)))
    monkeypatch.setattr(resources, "threads_for", lambda cores, _: len(cores))
    allocations = allocate_cores(dict(enumerate(roles)), running, may_lend=True).values()
    assert [[share.number for share in each.lenders] for each in allocations] == expected


two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


def test_cores_are_borrowed_while_their_owner_is_idle_and_given_back_when_it_works(
    tmp_path, monkeypatch
):
    masks, threads = {}, []
    monkeypatch.setattr(os, "sched_setaffinity", masks.__setitem__)
    idle_table = IdleTable.create(tmp_path / "idle-table")
    prefill, decode = CoreShare(0, (0, 1), 2), CoreShare(1, (2,), 1)
    idle_table.publish(first := {0: CoreAllocation(prefill), 1: CoreAllocation(decode, (prefill,))})
    lender = CoreLender(CoreAssignment(str(idle_table.path), first[0]), lambda _: None)
    borrower = CoreLender(CoreAssignment(str(idle_table.path), first[1]), threads.append)

    def cores():
        borrower.borrow()
        return masks[os.getpid()]

    assert cores() == [2]
    with lender.lent():
        assert cores() == cores() == [2, 0, 1]
        borrower.borrow(is_crowded=True)
        assert masks[os.getpid()] == [2]
    assert cores() == [2]
    idle_table.is_crowded = True
    with lender.lent():
        assert cores() == [2]
    idle_table.publish({1: CoreAllocation(CoreShare(1, (0, 1, 2, 3), 4))})  # the cluster has shrunk
    assert cores() == [0, 1, 2, 3]
    assert threads == [1, 3, 1, 3]


def test_other_load_counts_a_busy_process_unless_it_is_a_worker():
    own = [os.getpid()]
    with_us, without_us = (ExternalLoad(usable_cores()) for _ in range(2))
    without_us.read(own), with_us.read([])
    began, computed = time.monotonic(), time.process_time()
    until(lambda: sum(range(10**6)) and time.process_time() > computed + 0.5)
    difference = with_us.read([]) - without_us.read(own)
    share = (time.process_time() - computed) / (time.monotonic() - began)
    assert difference == pytest.approx(share, rel=0.3)


@two_cores
def test_a_real_decode_worker_gets_the_cores_of_an_idle_prefill_worker(server):
    prefill, decode = (worker["pid"] for worker in server.workers())
    until(lambda: os.sched_getaffinity(prefill) < os.sched_getaffinity(decode))


@two_cores
def test_no_core_is_lent_while_a_slow_grammar_is_built(server):
    """This cluster would otherwise lend whatever the load."""
    prefill, decode = (worker["pid"] for worker in server.workers())

    def is_lending():
        return os.sched_getaffinity(prefill) < os.sched_getaffinity(decode)

    until(is_lending)
    with ThreadPoolExecutor() as pool:
        refusal = pool.submit(server.post, "a", guided_regex="a?" * 100_000)
        until(lambda: not is_lending())
        assert refusal.result().status_code == 400
    until(is_lending)
