"""A disk's folder may lose any entry, and never misreads one."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from stage.api import SetupError
from stage.tiers.folder import EntryFolder

SIZE = 1000
ENTRY = 4096


def key(number):
    return bytes([number]) * 32


def write(folder, number):
    is_written = folder.write(key(number), memoryview(bytes([number]) * SIZE), number * 10**9)
    folder.publish()
    return is_written


def read(folder, number):
    is_there = folder.read(key(number), memoryview(target := bytearray(SIZE)))
    assert not is_there or target == bytes([number]) * SIZE
    return is_there


def entries(path):
    return sorted(path.rglob("*.kv"))


def test_entries_outlive_their_process_in_a_private_folder(tmp_path):
    assert write(EntryFolder(str(tmp_path / "new" / "kv"), 10**6), 1)
    assert read(later := EntryFolder(str(tmp_path / "new" / "kv"), 10**6), 1)
    assert not read(later, 2)
    assert not any(each.stat().st_mode & 0o077 for each in (tmp_path / "new").rglob("*"))


@pytest.mark.parametrize("spoil", ["cut", "empty", "flip", "another's"])
def test_a_spoiled_entry_is_a_miss_and_can_be_replaced(tmp_path, spoil):
    folder = EntryFolder(str(tmp_path), 10**6)
    assert write(folder, 1) and write(folder, 2)
    first, second = entries(tmp_path)
    good = first.read_bytes()
    spoiled = {"cut": good[:-1], "empty": b"", "flip": good[:-1] + b"\x03"}
    first.write_bytes(spoiled.get(spoil, second.read_bytes()))
    assert not read(folder, 1) and not folder.has(key(1), SIZE)
    assert write(folder, 1) and read(folder, 1)


def test_processes_keep_one_limit_and_remove_only_their_own_oldest_files(tmp_path):
    folders = [EntryFolder(str(tmp_path), 10 * ENTRY) for _ in range(2)]
    folders[0].check()
    others = [tmp_path / f"{key(0).hex()}.kv", tmp_path / "pdloop-kv" / "notes.kv"]
    for other in others:
        other.write_text("mine")
        os.utime(other, (0, 0))
    for number in range(1, 40):
        assert write(folders[number % 2], number)
        assert folders[0].touch(key(1), SIZE, stamp_ns=10**12)
        assert len(entries(tmp_path)) - len(others) <= 10
    assert all(other.read_text() == "mine" for other in others)
    assert all(read(folders[0], number) for number in (1, *range(32, 40)))
    assert folders[1].used_bytes == ENTRY * (len(entries(tmp_path)) - len(others))


def test_a_full_disk_drops_the_write_warns_once_and_makes_room(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = EntryFolder(str(tmp_path), 10**6)
    assert all(write(folder, number) for number in range(20))
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", refuse)
        assert not write(folder, 20) and not write(folder, 21)
    assert caplog.text.count("No space left") == 1 and not list(tmp_path.rglob("*.tmp"))
    assert not read(folder, 0) and read(folder, 19) and write(folder, 20)


def test_a_folder_that_was_removed_is_made_again(tmp_path):
    folder = EntryFolder(str(tmp_path / "kv"), 10**6)
    assert write(folder, 1)
    shutil.rmtree(tmp_path / "kv")
    assert not read(folder, 1) and write(folder, 1) and read(folder, 1)


def test_the_epoch_only_rises_and_a_spoiled_record_of_it_is_zero(tmp_path):
    folder = EntryFolder(str(tmp_path), 10**6)
    assert [folder.raise_epoch(each) for each in (0, 3, 1)] == [0, 3, 3]
    (tmp_path / "pdloop-kv" / "epoch").write_bytes(b"\xff" * 24)
    assert folder.raise_epoch(0) == 0


@pytest.mark.parametrize(
    ("case", "cause"),
    [("file", "File exists"), ("link", "is a link"), ("owner", "belongs to another user")],
)
def test_a_folder_that_is_not_ours_to_write_to_is_refused(tmp_path, monkeypatch, case, cause):
    path = Path(tmp_path, "kv")
    path.touch() if case == "file" else path.mkdir()
    if case == "link":
        (path / "pdloop-kv").symlink_to(tmp_path)
    if case == "owner":
        monkeypatch.setattr(os, "getuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(SetupError, match=f"--kv-disk-path {path} cannot be used .*{cause}"):
        EntryFolder(str(path), 10**6).check()
