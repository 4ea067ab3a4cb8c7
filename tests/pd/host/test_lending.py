"""A worker also runs on the cores of idle workers of the other role."""

import os
import time
from types import SimpleNamespace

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
from router.supervision import Role
from tests.support.serving.cluster import until

P, D, B = Role


@pytest.mark.parametrize(
    ("roles", "cores", "expected"),
    [
        ([P, D], 2, [[1], [0]]),
        ([P, P, P, D, D], 5, [[3], [4], [], [0, 2], [1]]),
        ([P, D, D, B], 4, [[1, 2], [0], [], []]),
        ([P, B], 2, [[], []]),
        ([P, P, D], 2, [[], [], []]),
    ],
)
def test_a_worker_lends_to_one_of_the_other_role_unless_cores_are_shared(
    monkeypatch, roles, cores, expected
):
    monkeypatch.setattr(resources, "usable_cores", lambda: list(range(cores)))
    monkeypatch.setattr(resources, "threads_for", lambda cores, _: len(cores))
    slots = dict(enumerate(roles))
    allocations = allocate_cores(slots, dict.fromkeys(slots, 1), may_lend=True).values()
    assert [[share.number for share in each.lenders] for (each,) in allocations] == expected


def test_each_rank_has_its_own_cores_and_borrows_those_of_other_ranks(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: list(range(12)))
    monkeypatch.setattr(resources, "threads_for", lambda cores, _: len(cores))
    prefill, decode = allocate_cores({0: P, 1: D}, {0: 4, 1: 2}, may_lend=True).values()
    assert [each.own.cores for each in prefill + decode] == [(n, n + 1) for n in range(0, 12, 2)]
    lent = [[share.cores[0] for share in each.lenders] for each in decode]
    assert lent == [[0, 4], [2, 6]]


two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


def test_cores_are_borrowed_while_their_owner_is_idle_and_given_back_when_it_works(
    monkeypatch,
):
    masks, threads = {}, []
    monkeypatch.setattr(os, "sched_setaffinity", masks.__setitem__)
    idle_table = IdleTable.create()
    prefill, decode = CoreShare(0, (0, 1), 2), CoreShare(1, (2,), 1)
    idle_table.publish(
        first := {0: [CoreAllocation(prefill)], 1: [CoreAllocation(decode, (prefill,))]}
    )
    lender = CoreLender(CoreAssignment(idle_table.descriptor, first[0][0]), lambda *_: None)
    borrower = CoreLender(
        CoreAssignment(idle_table.descriptor, first[1][0]), lambda *given: threads.append(given)
    )

    def cores():
        borrower.claim()
        return masks[os.getpid()]

    assert cores() == [2]
    lender.lend()
    assert cores() == cores() == [2, 0, 1]
    _, permits = threads[-1]
    assert [permit[0] for permit in permits] == [1, 1]
    lender.claim()
    assert [permit[0] for permit in permits] == [0, 0]  # before the borrower's next batch
    assert cores() == [2]
    idle_table.is_crowded = True
    lender.lend()
    assert cores() == [2]
    idle_table.publish({1: [CoreAllocation(CoreShare(1, (0, 1, 2, 3), 4))]})  # it has shrunk
    assert cores() == [0, 1, 2, 3]
    assert [(own, len(lent)) for own, lent in threads] == [(1, 0), (1, 2), (1, 0), (4, 0)]


def test_other_load_counts_a_busy_process_unless_it_is_a_worker(monkeypatch):
    """Both meters read the machine at the same two moments, so its other load cancels out."""
    read_machine, moment = ExternalLoad(usable_cores())._all_busy_s, SimpleNamespace()
    monkeypatch.setattr(ExternalLoad, "_all_busy_s", lambda _: moment.busy_s)
    monkeypatch.setattr(resources, "time", SimpleNamespace(monotonic=lambda: moment.now))

    def read_both():
        moment.now, moment.busy_s = time.monotonic(), read_machine()
        return with_us.read([]) - without_us.read([os.getpid()]), moment.now, time.process_time()

    moment.now, moment.busy_s = time.monotonic(), read_machine()
    with_us, without_us = (ExternalLoad(usable_cores()) for _ in range(2))
    _, began, computed = read_both()
    until(lambda: sum(range(10**6)) and time.process_time() > computed + 0.5)
    difference, ended, in_all = read_both()
    assert difference == pytest.approx((in_all - computed) / (ended - began), rel=0.1)


@two_cores
def test_a_lone_prompt_and_its_stream_each_get_the_cores_of_the_other_worker(server):
    """A worker keeps the cores of its last batch until its next one."""
    pids = [worker["pid"] for worker in server.workers()]

    def cores():
        assert server.post([5] * 100, max_tokens=20, ignore_eos=True).status_code == 200
        return [os.sched_getaffinity(pid) for pid in pids]

    until(lambda: cores() == [os.sched_getaffinity(0)] * 2)
