"""A folder of checksummed entries, which several processes share within one limit on its size.

Any entry may be lost, and none may be misread. So no failure of the disk is an error here.
"""

import fcntl
import logging
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path

import xxhash

from stage.api import SetupError

log = logging.getLogger(__name__)

_SUBFOLDER = "pdloop-kv"
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.tmp)")
_CHECKSUM_BYTES, _NUMBER_BYTES = 16, 8
_KEPT_SHARE = 0.9  # of the limit, after a sweep


class EntryFolder:
    """An entry's time of modification says how long it should stay. The oldest go first."""

    def __init__(self, given: str, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0  # as of this process's last write
        self._path, self._is_failing = Path(given, _SUBFOLDER), False
        try:
            self._create()
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise SetupError(
                f"--kv-disk-path {given} cannot be used ({error.strerror}); "
                "name a folder of your own that you can write to"
            ) from None

    def has(self, key: bytes, size: int) -> bool:
        try:
            return self._file(key).stat().st_size == _CHECKSUM_BYTES + size
        except OSError:
            return False

    def touch(self, key: bytes, size: int, stamp_ns: int) -> bool:
        """Mark an entry as used, and return whether it is there."""
        with suppress(OSError):
            os.utime(self._file(key), ns=(stamp_ns, stamp_ns))
        return self.has(key, size)

    def read(self, key: bytes, target: memoryview) -> bool:
        """Fill `target`, and return whether it holds the entry. A spoiled entry is removed."""
        checksum = bytearray(_CHECKSUM_BYTES)
        with suppress(OSError), self._file(key).open("rb", buffering=0) as file:
            size = os.readv(file.fileno(), [checksum, target])
            if size == len(checksum) + len(target) and checksum == _checksum(key, target):
                return True
            self._file(key).unlink()
        return False

    def write(self, key: bytes, content: memoryview, stamp_ns: int) -> bool:
        """Add an entry, which appears whole or not at all, and return whether it did."""
        draft = self._path / f"{key.hex()}.{secrets.token_hex(8)}.tmp"
        try:
            self._create()
            with open(draft, "xb", opener=_private) as file:
                file.writelines((_checksum(key, content), content))
            os.utime(draft, ns=(stamp_ns, stamp_ns))
            self._add(draft, self._file(key), _CHECKSUM_BYTES + len(content))
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot write to %s (%s), so hits are lost", self._path, error.strerror)
            self._is_failing = True
            with suppress(OSError):
                draft.unlink()
            if error.errno in (ENOSPC, EDQUOT):  # so that new conversations still find room
                self.sweep(int(self.used_bytes * _KEPT_SHARE))
            return False
        return True

    def sweep(self, max_bytes: int) -> None:
        """Count the entries, and remove the oldest until the rest fit in so many bytes."""
        with suppress(OSError), self._number("usage") as usage:
            self.used_bytes = usage[0] = self._remove_oldest(max_bytes)

    def raise_epoch(self, epoch: int) -> int:
        """Record the prefix cache's epoch, unless a higher one is recorded. Return the highest."""
        with suppress(OSError), self._number("epoch") as recorded:
            epoch = recorded[0] = max(recorded[0], epoch)
        return epoch

    def _create(self) -> None:
        """Make the folder, also after a cleaner has removed it, and check that it is private."""
        if not self._path.parent.is_dir():
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self._path.parent.stat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        self._path.mkdir(0o700, exist_ok=True)
        if (found := self._path.lstat()).st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(0, f"its {_SUBFOLDER} is a link, or belongs to another user")
        if found.st_mode & 0o077:
            self._path.chmod(0o700)

    def _file(self, key: bytes) -> Path:
        return self._path / f"{key.hex()}.kv"

    def _add(self, draft: Path, file: Path, size: int) -> None:
        with self._number("usage") as usage:
            with suppress(FileNotFoundError):
                size -= file.stat().st_size
            draft.replace(file)
            usage[0] = max(0, usage[0] + size)
            if usage[0] > self.max_bytes:
                usage[0] = self._remove_oldest(int(self.max_bytes * _KEPT_SHARE))
            self.used_bytes = usage[0]

    def _remove_oldest(self, max_bytes: int) -> int:
        """Return the bytes of the entries that stay."""
        entries = []
        for file in self._path.iterdir():
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(file.name) and stat.S_ISREG((found := file.lstat()).st_mode):
                    entries.append((found.st_mtime_ns, found.st_size, file))
        total = sum(size for _, size, _ in entries)
        for _, size, file in sorted(entries):
            if total <= max_bytes:
                break
            file.unlink(missing_ok=True)
            total -= size
        return total

    @contextmanager
    def _number(self, name: str) -> Iterator[list[int]]:
        """Lock a file of one number, and yield that in a list to be changed. A spoiled one is 0."""
        with open(_private(self._path / name, os.O_RDWR | os.O_CREAT), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(_NUMBER_BYTES)
            number = [int.from_bytes(content) if checksum == _checksum(b"", content) else 0]
            yield number
            content = number[0].to_bytes(_NUMBER_BYTES)
            os.pwrite(file.fileno(), _checksum(b"", content) + content, 0)


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_CLOEXEC, 0o600)


def _checksum(key: bytes, content: bytes | memoryview) -> bytes:
    """The key is part of it, so that no entry can be taken for another."""
    (digest := xxhash.xxh3_128(key)).update(content)
    return digest.digest()
