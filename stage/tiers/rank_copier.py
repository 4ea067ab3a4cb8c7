"""Copies one rank's share of pages between its pool and its tiers, on threads of their own.

A disk may hang, so it never reads or writes the pool itself. Each page passes through a buffer of
its thread, and a copy that has been cancelled does not touch the pool again.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stage.devices.base import Device
from stage.scheduler.sources.copier import CopyEnded, DiskCopy, HostCopy
from stage.tiers.disk import DiskPages

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**28  # torch rounds pinned memory up to a power of two, so it is taken in blocks


@dataclass(eq=False)
class _Job:
    copy: HostCopy | DiskCopy
    done: list[bool]
    began: float = field(default_factory=time.perf_counter)
    lock: threading.Lock = field(default_factory=threading.Lock)
    has_ended: bool = False

    def move(self, target: Tensor, source: Tensor) -> bool:
        """Copy a tensor and return True, unless the job has ended."""
        with self.lock:
            if not self.has_ended:
                target.copy_(source)
            return not self.has_ended


class RankCopier:
    def __init__(
        self,
        device: Device,
        pages: Tensor,
        states: Tensor,
        host_pages: int,
        disk: DiskPages | None,
        report: Callable[[CopyEnded], None],
    ) -> None:
        """`report` is called once for each copy, from any thread."""
        self._pages, self._states = pages.view(torch.uint8).flatten(1), states
        self._disk, self._report = disk, report
        size = self._pages.shape[1]
        self._per_block = max(1, _BLOCK_BYTES // size)
        counts = [min(self._per_block, left) for left in range(host_pages, 0, -self._per_block)]
        self._host = [device.host_memory(count * size).view(count, size) for count in counts]
        self._host_states: dict[int, Tensor] = {}
        self._staging = [device.host_memory(size) for _ in range(2 if disk else 0)]  # by `is_load`
        self._jobs: dict[int, _Job] = {}
        self._host_thread, *self._disk_threads = (
            ThreadPoolExecutor(1, name, device.attach_for_copies)
            for name in ("host copies", "disk stores", "disk loads")
        )

    def start(self, number: int, copy: HostCopy | DiskCopy) -> None:
        self._jobs[number] = _Job(copy, [False] * len(copy.pages))
        is_host = isinstance(copy, HostCopy)
        thread = self._host_thread if is_host else self._disk_threads[copy.is_load]
        thread.submit(self._run, number)

    def end(self, number: int) -> None:
        """End a copy where it stands, unless it has ended."""
        if job := self._jobs.pop(number, None):
            with job.lock:
                job.has_ended = True
            self._report(CopyEnded(number, list(job.done), time.perf_counter() - job.began))

    @torch.inference_mode()
    def _run(self, number: int) -> None:
        """Only a number is queued, so that cancelled copies take no memory behind a hung disk."""
        if not (job := self._jobs.get(number)):
            return
        try:
            if isinstance(job.copy, HostCopy):
                self._with_host(job, job.copy)
            else:
                self._with_disk(job, job.copy)
        except Exception:
            log.exception("a copy of KV pages failed")
        finally:
            self.end(number)

    def _with_host(self, job: _Job, copy: HostCopy) -> None:
        if copy.state and copy.is_load:
            self._states[copy.state[0]].copy_(self._host_states[copy.state[1]])
        elif copy.state:
            self._host_states[copy.state[1]] = self._states[copy.state[0]].to("cpu", copy=True)
        for index, (page, host_page) in enumerate(zip(copy.pages, copy.host_pages, strict=True)):
            block, place = divmod(host_page, self._per_block)
            ours, stored = self._pages[page], self._host[block][place]
            job.done[index] = job.move(ours, stored) if copy.is_load else job.move(stored, ours)

    def _with_disk(self, job: _Job, copy: DiskCopy) -> None:
        disk, staged, now_ns = self._disk, self._staging[copy.is_load], time.time_ns()
        assert disk is not None
        for index, (page, name) in enumerate(zip(copy.pages, copy.names, strict=True)):
            stamp_ns = now_ns - 1000 * index  # so that a chain's end is removed before its start
            if job.has_ended:
                break
            if copy.is_load:
                job.done[index] = disk.read(name, staged) and job.move(self._pages[page], staged)
            elif not copy.overwrites and disk.touch(name, stamp_ns):
                job.done[index] = True
            elif job.move(staged, self._pages[page]):
                job.done[index] = disk.write(name, staged, stamp_ns)
        if not copy.is_load:
            disk.publish()
