"""The threads that share a job's tasks, on cores that other work may want at any moment.

The calling thread starts on a job at once, and waits only for helpers that have joined it. So a
helper that is asleep, or is kept from its core, delays nothing. A helper leaves between two tasks
when its permit is withdrawn, and rests when it finds that it shares its core.

Each thread works through a run of neighbouring tasks, so that it can prefetch for its next one,
and then steals from the other threads' runs.
"""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import intp, uint8

from stage.kernels.cpu.primitives import system
from stage.kernels.cpu.primitives.jit import Array, Pointer, as_index, entry, helper, inline
from stage.kernels.cpu.primitives.jobs import TASKS, Thread, run_fails
from stage.kernels.cpu.primitives.simd import address, location, pointer
from stage.kernels.cpu.primitives.system import atomic_add, atomic_load, monotonic_ns

_MAX_THREADS = 1024
# A helper waits so long for a job before it sleeps. That spans the pause between two decode steps,
# since a virtual core that has slept is slow to wake, and its host may put it beside the waker's.
_SPIN_NS = 3_000_000
_LATE_NS = 200_000  # the caller waits so long for a helper before it naps
# A helper shares its core if it is queued for this much of its time. Stolen time does not count,
# since a host steals the more from a virtual core, the more often that sleeps.
_WINDOW_NS, _QUEUED_SHARE = 10_000_000, 0.3
_SHORTEST_REST_US, _LONGEST_REST_US = 500, 64_000  # it grows while the contention lasts
_NAP_US = 20

# The shared words are a row for the pool, and then one for each thread, cache lines apart.
_ROW = 64
_STATE, _JOB, _SIZE, _FAILURES = 0, 1, 16, 17
_NEXT, _STOP, _PERMIT, _IS_ASLEEP, _SEMAPHORE = 0, 1, 16, 17, 32
# The state counts the helpers in the job, has a bit for whether more may join, and counts jobs.
_OPEN, _ONE_JOB = _MAX_THREADS, 2 * _MAX_THREADS
_ALWAYS = np.ones(1, uint8)


class Pool(threading.local):
    """Each thread that uses a pool has helpers of its own, and none until it asks for them."""

    def __init__(self) -> None:
        self._shared, self._started = np.zeros((1 + _MAX_THREADS, _ROW), intp), 1
        self._permits: dict[int, Array] = {}  # all that a helper may still be reading
        _help(self._shared, 0, -1, False)  # compiles it, before any request can wait for that
        self.resize(1)

    def resize(self, own: int, permits: Sequence[memoryview] = ()) -> None:
        """Use `own` threads, and one more for each permit, while that byte is not 0."""
        flags = [*[_ALWAYS] * own, *(np.frombuffer(each, uint8) for each in permits)][:_MAX_THREADS]
        self._permits |= {flag.ctypes.data: flag for flag in flags}
        self._shared[1 : 1 + len(flags), _PERMIT] = [flag.ctypes.data for flag in flags]
        for number in range(self._started, len(flags)):
            arguments = self._shared, number
            threading.Thread(
                target=_start_helping, args=arguments, name="kernels", daemon=True
            ).start()
        self._shared[0, _SIZE], self._started = len(flags), max(self._started, len(flags))

    def run(self, jobs: Array) -> None:
        """Run a table of jobs, one after another."""
        if not _run(self._shared, jobs):
            raise MemoryError("a kernel could not allocate its buffers")


@helper
def claim_tasks(thread: Thread) -> Iterator[int]:
    """Yield tasks of the current job, each to one thread, until none is left."""
    shared, number = thread
    for turn in range(shared[_SIZE]):
        run = (number + turn) % shared[_SIZE]
        following, stop = _word(shared, run, _NEXT), _word(shared, run, _STOP)[0]
        while atomic_load(following) < stop and _may_run(shared, number):
            task = atomic_add(following, 1)
            if task < stop:
                yield task


@inline
def pool_size(thread: Thread) -> int:
    return as_index(thread[0][_SIZE])


@inline
def own_run(thread: Thread, tasks: int) -> tuple[int, int]:
    """Return the bounds of the run with which a thread starts on a job of this many tasks."""
    shared, number = thread
    threads = max(1, min(shared[_SIZE], tasks))
    return tasks * min(number, threads) // threads, tasks * min(number + 1, threads) // threads


@inline
def _word(shared: Pointer, number: int, field: int) -> Pointer:
    """Return the address of a thread's word, or of the pool's for the number -1."""
    return pointer(location(shared) + 8 * ((number + 1) * _ROW + field), intp(0))


@inline
def _may_run(shared: Pointer, number: int) -> bool:
    permit = pointer(_word(shared, number, _PERMIT)[0], uint8(0))
    return bool(number < shared[_SIZE] and atomic_load(permit) != 0)


@entry
def _run(words: Array, jobs: Array) -> bool:
    shared = address(words, (0,))
    state, shared[_FAILURES] = _word(shared, -1, _STATE), 0
    for index in range(len(jobs)):
        job, size, tasks = address(jobs, (index,)), shared[_SIZE], jobs[index, TASKS]
        threads = min(size, tasks)
        for number in range(size):
            first, stop = own_run((shared, number), tasks)
            _word(shared, number, _NEXT)[0], _word(shared, number, _STOP)[0] = first, stop
        if threads > 1:
            shared[_JOB] = location(job)
            atomic_add(state, _ONE_JOB + _OPEN)
            _wake(shared, threads)
        has_failed = run_fails(job, shared, 0)
        if threads > 1 and atomic_add(state, -_OPEN) % _OPEN:
            _wait_for_helpers(state)
        if has_failed or shared[_FAILURES]:
            return False
    return True


@inline
def _wake(shared: Pointer, threads: int) -> None:
    for number in range(1, threads):
        if atomic_load(_word(shared, number, _IS_ASLEEP)) and _may_run(shared, number):
            atomic_add(_word(shared, number, _IS_ASLEEP), -1)
            system.sem_post(_word(shared, number, _SEMAPHORE))


@inline
def _wait_for_helpers(state: Pointer) -> None:
    """A helper that takes long has lost its core. If this one falls idle, it can finish here."""
    deadline = monotonic_ns() + _LATE_NS
    while atomic_load(state) % _OPEN:
        if monotonic_ns() < deadline:
            system.sched_yield()
        else:
            system.usleep(_NAP_US)


def _start_helping(words: Array, number: int) -> None:
    _help(words, number, system.open_scheduler_statistics(), True)


@entry
def _help(words: Array, number: int, statistics: int, runs: bool) -> None:
    shared, last_job = address(words, (0,)), 0
    state, semaphore = _word(shared, -1, _STATE), _word(shared, number, _SEMAPHORE)
    awake_ns, queued_ns, rest_us = 0, 0, _SHORTEST_REST_US
    system.sem_init(semaphore, 0, 0)
    while runs:
        atomic_add(_word(shared, number, _IS_ASLEEP), 1)
        while system.sem_wait(semaphore):  # a signal has interrupted it
            pass
        now = worked_at = monotonic_ns()
        while now - worked_at < _SPIN_NS and _may_run(shared, number):
            seen, before = atomic_load(state), now
            is_new = seen & _OPEN and seen // _ONE_JOB != last_job
            if is_new and system.compare_and_swap(state, seen, seen + 1):
                if run_fails(pointer(shared[_JOB], intp(0)), shared, number):
                    atomic_add(_word(shared, -1, _FAILURES), 1)
                atomic_add(state, -1)
                last_job, worked_at = seen // _ONE_JOB, monotonic_ns()
            else:
                system.sched_yield()
            now = monotonic_ns()
            awake_ns += now - before
            if awake_ns > _WINDOW_NS:
                queued_before, queued_ns = queued_ns, system.queued_ns(statistics)
                if queued_ns - queued_before > _QUEUED_SHARE * awake_ns:
                    system.usleep(rest_us)
                    worked_at, rest_us = 0, min(4 * rest_us, _LONGEST_REST_US)
                else:
                    rest_us = max(rest_us // 2, _SHORTEST_REST_US)
                awake_ns = 0
