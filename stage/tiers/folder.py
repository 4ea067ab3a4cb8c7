"""A folder of checksummed entries, which several processes share within one limit on its size.

Any entry may be lost, and none may be misread. So no failure of the disk is an error here.
"""

import fcntl
import logging
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EDQUOT, ENOSPC
from itertools import count
from pathlib import Path

import xxhash

from stage.api import SetupError

log = logging.getLogger(__name__)

_SUBFOLDER = "pdloop-kv"
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.tmp)")
_CHECKSUM_BYTES, _NUMBER_BYTES = 16, 8
_MAX_DRAFTS = 16
_BLOCK_BYTES = 4096
_WARNING_INTERVAL_S = 600
_KEPT_SHARE = 0.9  # of the limit, after a sweep


class EntryFolder:
    """An entry's time of modification says how long it should stay. The oldest go first.

    Files are found through the open folder, so a path that changes hands later misleads nobody.
    Only one thread may write.
    """

    def __init__(self, given: str, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0  # as of this process's last write
        self._path, self._descriptor = Path(given, _SUBFOLDER), -1  # it is opened when needed
        self._opening, self._next_warning = threading.Lock(), 0.0
        self._drafts: list[tuple[str, bytes, int]] = []  # each one's file, key and size
        self._draft_suffixes = (f"{number:016x}.tmp" for number in count(secrets.randbits(63)))

    def check(self) -> None:
        """Raise `SetupError` unless the folder can be used."""
        try:
            self._open_folder()
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise SetupError(
                f"--kv-disk-path {self._path.parent} cannot be used ({error.strerror}); "
                "name a folder of your own that you can write to"
            ) from None

    def has(self, key: bytes, size: int) -> bool:
        return self._size(_entry(key)) == _CHECKSUM_BYTES + size

    def touch(self, key: bytes, size: int, stamp_ns: int) -> bool:
        """Mark an entry as used, and return whether it is there."""
        try:
            os.utime(_entry(key), ns=(stamp_ns, stamp_ns), dir_fd=self._folder)
        except OSError:
            return False
        return self.has(key, size)

    def read(self, key: bytes, target: memoryview) -> bool:
        """Fill `target`, and return whether it holds the entry. A spoiled entry is removed."""
        checksum = bytearray(_CHECKSUM_BYTES)
        with suppress(OSError), self._open(_entry(key), os.O_RDONLY) as file:
            size = os.readv(file, [checksum, target])
            if size == len(checksum) + len(target) and checksum == _checksum(key, target):
                return True
            self._remove(_entry(key))
        return False

    def write(self, key: bytes, content: memoryview, stamp_ns: int) -> bool:
        """Write the draft of an entry, and return whether that worked. `publish` completes it."""
        draft, size = f"{key.hex()}.{next(self._draft_suffixes)}", _CHECKSUM_BYTES + len(content)
        try:
            with self._open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                if os.writev(file, [_checksum(key, content), content]) < size:
                    raise OSError(ENOSPC, os.strerror(ENOSPC))
                os.utime(file, ns=(stamp_ns, stamp_ns))
        except OSError as error:
            self._remove(draft)
            self._recover(error)
            return False
        self._drafts.append((draft, key, size))
        if len(self._drafts) >= min(_MAX_DRAFTS, (1 - _KEPT_SHARE) * self.max_bytes / size):
            self.publish()
        return True

    def publish(self) -> None:
        """Have the drafts appear, each whole or not at all, and keep the folder to its limit."""
        drafts, self._drafts, folder = self._drafts, [], self._descriptor
        if not drafts:
            return
        try:
            with self._number("usage") as usage:
                for draft, key, size in drafts:
                    usage[0] = max(0, usage[0] + _stored(size) - _stored(self._size(_entry(key))))
                    os.replace(draft, _entry(key), src_dir_fd=folder, dst_dir_fd=folder)
                if usage[0] > self.max_bytes:
                    usage[0] = self._remove_oldest(int(self.max_bytes * _KEPT_SHARE))
                self.used_bytes = usage[0]
        except OSError as error:
            for draft, _, _ in drafts:
                self._remove(draft)
            self._recover(error)

    def sweep(self, max_bytes: int) -> None:
        """Count the entries, and remove the oldest until the rest fit in so many bytes."""
        with suppress(OSError), self._number("usage") as usage:
            self.used_bytes = usage[0] = self._remove_oldest(max_bytes)

    def raise_epoch(self, epoch: int) -> int:
        """Record the prefix cache's epoch, unless a higher one is recorded. Return the highest."""
        with suppress(OSError), self._number("epoch") as recorded:
            epoch = recorded[0] = max(recorded[0], epoch)
        return epoch

    @property
    def _folder(self) -> int:
        if self._descriptor < 0:
            self._open_folder()
        return self._descriptor

    def _open_folder(self) -> None:
        """Make the folder if it is missing, check that it is private, and open it."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self._path.parent.stat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        self._path.mkdir(0o700, exist_ok=True)
        if self._path.is_symlink() or self._path.stat().st_uid != os.getuid():
            raise PermissionError(0, f"its {_SUBFOLDER} is a link, or belongs to another user")
        self._path.chmod(0o700)
        with self._opening:
            opened = os.open(self._path, os.O_DIRECTORY | os.O_NOFOLLOW)
            if self._descriptor < 0:
                self._descriptor = opened
            else:  # other threads may be using the old number
                os.dup2(opened, self._descriptor, inheritable=False)
                os.close(opened)

    def _recover(self, error: OSError) -> None:
        """Make room on a full disk, so that new conversations get some."""
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL_S
            log.warning("cannot write to %s (%s), so hits are lost", self._path, error.strerror)
        if error.errno in (ENOSPC, EDQUOT):
            self.publish()
            self.sweep(int(self.used_bytes * _KEPT_SHARE))

    @contextmanager
    def _open(self, name: str, flags: int) -> Iterator[int]:
        """Open a file. If it is to be made, so is the folder, should that have been removed."""
        try:
            file = os.open(name, flags, 0o600, dir_fd=self._folder)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            self._open_folder()
            file = os.open(name, flags, 0o600, dir_fd=self._folder)
        try:
            yield file
        finally:
            os.close(file)

    def _size(self, name: str) -> int:
        try:
            return os.stat(name, dir_fd=self._folder).st_size
        except OSError:
            return 0

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self._folder)

    def _remove_oldest(self, max_bytes: int) -> int:
        """Return the bytes of the entries that stay."""
        entries = []
        for name in filter(_OWN_FILE.fullmatch, os.listdir(self._folder)):  # noqa: PTH208
            with suppress(FileNotFoundError):
                found = os.lstat(name, dir_fd=self._folder)
                entries.append((found.st_mtime_ns, _stored(found.st_size), name))
        total = sum(size for _, size, _ in entries)
        for _, size, name in sorted(entries):
            if total <= max_bytes:
                break
            self._remove(name)
            total -= size
        return total

    @contextmanager
    def _number(self, name: str) -> Iterator[list[int]]:
        """Lock a file of one number, and yield that in a list to be changed. A spoiled one is 0."""
        with self._open(name, os.O_RDWR | os.O_CREAT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            stored = os.read(file, _CHECKSUM_BYTES + _NUMBER_BYTES)
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            number = [int.from_bytes(content) if checksum == _checksum(b"", content) else 0]
            yield number
            content = number[0].to_bytes(_NUMBER_BYTES)
            os.pwrite(file, _checksum(b"", content) + content, 0)


def _stored(size: int) -> int:
    """Return the room that a file takes, in whole blocks."""
    return size + -size % _BLOCK_BYTES


def _entry(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _checksum(key: bytes, content: bytes | memoryview) -> bytes:
    """The key is part of it, so that no entry can be taken for another."""
    (digest := xxhash.xxh3_128(key)).update(content)
    return digest.digest()
