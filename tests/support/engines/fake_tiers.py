"""Host memory and a disk for the simulation. A copy moves only when a test lets it."""

from concurrent.futures import Future
from itertools import count

from stage.scheduler.sources.copier import CopyEnded, HostCopy


class FakeDisk:
    max_bytes, used_bytes = 2**30, 0

    def __init__(self, folder):
        self.folder, self.epoch, self.lookups, self.is_hung = folder, 0, [], False

    def look_up(self, search):
        self.lookups.append((search, future := Future()))
        return future

    def save_epoch(self, epoch):
        self.epoch = epoch


class FakeCopier:
    """It copies a page at a time, from whatever the source holds by then."""

    def __init__(self, device, disk):
        self.open = {}  # by number: the copy, and whether each page so far was done
        self._device, self._disk, self._numbers = device, disk, count()
        self._host, self._states, self._ended = {}, {}, []

    def start(self, copy):
        is_clear = self._device.pages_to_be_written().isdisjoint(copy.pages)
        assert is_clear, "a copy was started over the device's own work"
        self.open[number := next(self._numbers)] = copy, []
        return number

    def cancel(self, number):
        if number in self.open:
            copy, done = self.open.pop(number)
            self._ended.append(CopyEnded(number, done + [False] * (len(copy.pages) - len(done)), 0))

    def poll(self, wait_for=()):
        assert self.open.keys().isdisjoint(wait_for), "the engine waits for a tier"
        ended, self._ended = self._ended, []
        return ended

    def swap(self, copy, sequence, row):
        assert all(self._copy_page(copy, index) for index in range(len(copy.pages)))
        store, index = self._device.newest_state(sequence)
        if copy.is_load:
            store[index] = self._states[row]
        else:
            self._states[row] = store[index] if store is self._device.rows else store.get(index, -1)

    def run_some(self, choose=min, fails=False):
        """Answer the lookups, and copy one page. Return whether there was one to copy."""
        is_hung = self._disk and self._disk.is_hung
        while self._disk and self._disk.lookups and not is_hung:
            search, future = self._disk.lookups.pop()
            future.set_result(search(self._disk.folder.__contains__))
        ready = [
            n for n, (copy, _) in self.open.items() if isinstance(copy, HostCopy) or not is_hung
        ]
        if ready:
            copy, done = self.open[number := choose(ready)]
            if fails and copy.is_load:
                self._device.pages[copy.pages[len(done)]] = -1
            done.append(not fails and self._copy_page(copy, len(done)))
            if len(done) == len(copy.pages):
                self.cancel(number)
        return bool(ready)

    def _copy_page(self, copy, index):
        is_host, page = isinstance(copy, HostCopy), copy.pages[index]
        tier = self._host if is_host else self._disk.folder
        key = (copy.host_pages if is_host else copy.names)[index]
        if not copy.is_load:
            tier[key] = self._device.pages[page].copy()
        elif key in tier:
            self._device.pages[page] = tier[key]
        return key in tier
