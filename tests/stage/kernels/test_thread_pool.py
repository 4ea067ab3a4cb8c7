"""How the CPU kernels' threads share tasks, and when they leave their cores alone."""

import os
import subprocess
import sys
import threading
import time

import numba
import numpy as np
import pytest

from stage.kernels.cpu.primitives.jobs import bind, kernel
from stage.kernels.cpu.primitives.pool import Pool, claim_tasks
from stage.kernels.cpu.primitives.simd import address
from stage.kernels.cpu.primitives.system import atomic_add, queued_ns, usleep
from tests.support.serving.cluster import until

pytestmark = pytest.mark.slow


@kernel
def _tally(thread, counts, pause_us, permit, floats):
    """Count each task under its thread. A helper withdraws the permit, and allocates `floats`."""
    for task in claim_tasks(thread):
        atomic_add(address(counts, (thread[1], task)), 1)
        if thread[1]:
            permit[0] = np.ones(floats + 1)[floats] - 1
        if pause_us:
            usleep(pause_us)


def tally(pool, tasks, pause_us=0, permit=None, floats=0, jobs=1):
    arguments = np.zeros((4, tasks), np.intp), pause_us, np.frombuffer(permit or bytearray(1), "u1")
    pool.run(bind(_tally, tasks, (*arguments, floats)).repeat(jobs, axis=0))
    return arguments[0]


@pytest.mark.parametrize("tasks", [0, 1, 3, 1000])
def test_each_task_of_each_job_runs_once_whichever_threads_turn_up(tasks):
    pool = Pool()
    for own, permits in [(1, []), (4, []), (2, [b"\0", b"\1"]), (1, [b"\0"] * 3), (3, [])]:
        pool.resize(own, list(map(memoryview, permits)))
        assert tally(pool, tasks, jobs=500).sum(axis=0).tolist() == [500] * tasks


def test_a_helper_works_only_with_its_permit_and_leaves_in_the_middle_of_a_job():
    pool, permit = Pool(), bytearray(1)
    pool.resize(1, [memoryview(permit)])
    assert tally(pool, 100, pause_us=200).sum(axis=1).tolist() == [100, 0, 0, 0]
    permit[0] = 1
    shares = []
    until(
        lambda: shares.append(tally(pool, 100, 200, permit).sum(axis=1).tolist()) or not permit[0]
    )
    assert shares[-1] == [99, 1, 0, 0]


def test_a_helper_that_cannot_allocate_fails_the_job_and_not_the_pool():
    pool = Pool()
    pool.resize(2)
    with pytest.raises(MemoryError):
        until(lambda: tally(pool, 100, 200, floats=2**55) is None)
    until(lambda: tally(pool, 100, 200)[1].any())


def test_a_thread_s_time_in_the_queue_is_the_second_of_its_statistics(tmp_path):
    (tmp_path / "schedstat").write_text("950397 98765432101234 2\n")
    read = numba.njit(lambda statistics: queued_ns(statistics))
    with (tmp_path / "schedstat").open() as file:
        assert read(file.fileno()) == read(file.fileno()) == 98765432101234
    assert read(-1) == 0


def new_helper(pool):
    """Return a function that gives the CPU time of the pool's only helper."""
    before = set(threading.enumerate())
    pool.resize(2)
    (thread,) = set(threading.enumerate()) - before
    return thread, lambda: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def test_a_helper_with_no_job_sleeps():
    _, cpu_s = new_helper(pool := Pool())
    until(lambda: tally(pool, 100, 200)[1].any())
    before = cpu_s()
    time.sleep(0.3)
    assert cpu_s() - before < 0.01


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_helper_leaves_a_contended_core_to_the_other_program():
    """Jobs keep coming, so a helper that spun between them would take half of that core."""
    (helper, cpu_s), cores = new_helper(pool := Pool()), os.sched_getaffinity(0)
    until(lambda: tally(pool, 100, 200)[1].any())  # compiling could outlast the other program
    loop = "import time\nprint(flush=True)\nwhile time.process_time() < 1: pass"
    with subprocess.Popen(
        [sys.executable, "-c", loop], stdout=subprocess.PIPE, start_new_session=True
    ) as other:
        for each in (other.pid, helper.native_id):
            os.sched_setaffinity(each, [min(cores)])
        other.stdout.readline()
        try:
            os.sched_setaffinity(0, [max(cores)])
            before = cpu_s()
            while other.poll() is None:
                tally(pool, 1000, jobs=100)
        finally:
            os.sched_setaffinity(0, cores)
    assert 0 < cpu_s() - before < 0.25
