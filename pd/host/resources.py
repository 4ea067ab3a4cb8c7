"""This host's cores and memory, as far as a container's limits allow them."""

import logging
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil

from stage.api import SetupError
from stage.cache.sizing import OVERHEAD

log = logging.getLogger(__name__)

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of version 2, and then of version 1.
_CPU_QUOTAS = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


class ExternalLoad:
    """This meter measures how many of the given cores are busy with anything but the workers."""

    def __init__(self, cores: list[int]) -> None:
        self._cores = {f"cpu{core}" for core in cores}
        self._read_at, self._busy_s = time.monotonic(), self._all_busy_s()
        self._worker_s: dict[int, float] = {}

    def read(self, worker_pids: Iterable[int]) -> float:
        """Return the mean number of cores that other processes have used since the last call."""
        now, busy_s = time.monotonic(), self._all_busy_s()
        worker_s = {pid: seconds for pid in worker_pids if (seconds := cpu_seconds(pid))}
        ours_s = sum(seconds - self._worker_s.get(pid, 0) for pid, seconds in worker_s.items())
        load = (busy_s - self._busy_s - ours_s) / (now - self._read_at)
        self._read_at, self._busy_s, self._worker_s = now, busy_s, worker_s
        return load

    def _all_busy_s(self) -> float:
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        ticks = sum(sum(map(int, row[1:4])) for row in rows if row and row[0] in self._cores)
        return ticks / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process has used, or 0 if it has ended."""
    with suppress(psutil.Error):
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    return 0.0


def share_cores(workers: int, cores: list[int]) -> list[tuple[int, ...]]:
    """Give each worker a run of neighbouring cores. With too few, workers share single cores."""
    if workers > len(cores):
        return [(cores[worker % len(cores)],) for worker in range(workers)]
    bounds = [len(cores) * worker // workers for worker in range(workers + 1)]
    return [tuple(cores[start:stop]) for start, stop in pairwise(bounds)]


def check_cores(degrees: Collection[int]) -> None:
    """Warn if groups must share cores. Ranks wait for each other in every layer."""
    if sum(degrees) > max(len(degrees), cores := len(usable_cores())):
        warn_once(
            f"{sum(degrees)} ranks share {cores} cores, which works but is slow; "
            "lower the tensor-parallel degrees, or start fewer workers"
        )


@cache
def warn_once(text: str) -> None:
    """Warn only the first time, since the host is divided anew at each change of the cluster."""
    log.warning("%s", text)


def usable_cores() -> list[int]:
    """Return the cores that this process may run on, with sibling hyper-threads side by side."""
    return sorted(os.sched_getaffinity(0), key=lambda core: (_physical_core(core), core))


def threads_for(cores: tuple[int, ...], workers: int) -> int:
    """Return a worker's thread count: one per physical core, within its share of any CPU quota."""
    threads = len({_physical_core(core) for core in cores})
    for group in _control_groups():
        for files in _CPU_QUOTAS:
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (
                    int(n) for name in files for n in (group / name).read_text().split()
                )
                if quota > 0:
                    threads = min(threads, math.ceil(quota / period / workers))
    return threads


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for group in _control_groups():
        for limit, counters in _MEMORY_LIMITS.items():
            with suppress(OSError, ValueError):  # no such file, or "max"
                room = int((group / limit).read_text())
                available = min(available, room - _unreclaimable(group, counters))
    return available


def memory_share(memory: int, ranks: int) -> int:
    if (share := memory // ranks) < OVERHEAD:  # a worker could not even start and report this
        raise SetupError(
            f"too little memory: each of {ranks} worker processes needs over {OVERHEAD >> 20} MiB, "
            f"but its share is {share >> 20} MiB; start fewer workers or free some memory"
        )
    return share


def _physical_core(core: int) -> int:
    """Return the first hyper-thread of the physical core that `core` belongs to."""
    with suppress(OSError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    return core


def _unreclaimable(group: Path, counters: Iterable[str]) -> int:
    """Return the bytes that a cgroup uses, without the page cache."""
    with suppress(OSError):
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(stat.get(counter, 0)) for counter in counters)
    return 0


def _control_groups() -> Iterator[Path]:
    """Yield the folders of this process's cgroups and of their ancestors.

    Version 1 has a tree for each controller. A container may see its own group as a tree's root.
    """
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for tree in {controllers, *controllers.split(",")}:
                yield from (_CGROUP_ROOT / tree / group for group in (own, *own.parents))
