"""This host's cores and memory, as far as a container's limits allow them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil


def share_cores(workers: int, cores: list[int]) -> list[tuple[int, ...]]:
    """Neighbouring cores for each worker. With too few, workers take turns on single ones."""
    if workers > len(cores):
        return [(cores[worker % len(cores)],) for worker in range(workers)]
    cuts = [len(cores) * worker // workers for worker in range(workers + 1)]
    return [tuple(cores[start:stop]) for start, stop in pairwise(cuts)]


def usable_cores() -> list[int]:
    """Those that this process may run on, with the hyper-threads of one core side by side."""
    return sorted(os.sched_getaffinity(0), key=lambda core: (_physical(core), core))


def threads_for(cores: tuple[int, ...], workers: int) -> int:
    """One for each physical core, unless a quota would throttle that many."""
    threads = len({_physical(core) for core in cores})
    for group in _control_groups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            threads = min(threads, math.ceil(quota / period / workers))
    return threads


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for group in _control_groups():
        with suppress(OSError, ValueError):  # no such file, or "max"
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            held = int(stat["anon"]) + int(stat["shmem"])  # the page cache gives way
            available = min(available, int((group / "memory.max").read_text()) - held)
    return available


def _physical(core: int) -> int:
    """The first hyper-thread of the same core."""
    with suppress(OSError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    return core


def _control_groups() -> Iterator[Path]:
    """This process's cgroup (version 2) and those above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (Path("/sys/fs/cgroup", group) for group in (own, *own.parents))
