"""The CPU kernels' cache on disk: shared between processes, and never the end of a start."""

import io
import os
import subprocess
import sys

import pytest

from stage.api import SetupError
from stage.kernels import disk_cache

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, pathlib, numba
from stage.kernels.cpu.primitives import cache
from stage.kernels.cpu.primitives.jit import entry

@entry
def double(x):
    return 2 * x

def start(values):
    barrier.wait()
    missing = {}
    for x in values:
        with cache.without_compiling(missing):
            double(x)
    cache.compile_all(missing, lambda *_: None)
    assert [double(x) for x in values] == [2 * x for x in values]
    return double.stats.cache_misses.total()

forks = multiprocessing.get_context("fork")
barrier = forks.Barrier(4)
for spoiled in ("none", "none", "nbc", "nbi", "none"):
    for path in pathlib.Path(numba.config.CACHE_DIR).rglob(f"*.{spoiled}"):
        path.write_bytes(path.read_bytes()[:99])
    with forks.Pool(4) as pool:
        print(sum(pool.map(start, [[1, 0.5], [0.5, 1]] * 2, 1)))
"""


def test_processes_compile_each_signature_once_and_again_if_its_file_is_corrupt(tmp_path):
    (tmp_path / "race.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "race.py"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.stdout.split() == ["2", "0", "2", "2", "0"], ended.stderr
    assert "is corrupt" in ended.stderr


def test_a_cache_that_cannot_be_written_is_copied_to_a_private_folder(
    tmp_path, monkeypatch, caplog
):
    def refuse(dir):
        if dir.name == "inner":
            raise OSError(30, "Read-only file system")
        return io.BytesIO()

    ((folder := tmp_path / "home" / "digest") / "inner").mkdir(parents=True)
    (folder / "kernel").write_text("compiled")
    monkeypatch.setattr(disk_cache.tempfile, "gettempdir", lambda: tmp_path)
    assert disk_cache.writable(folder) == folder and not caplog.text
    monkeypatch.setattr(disk_cache.tempfile, "TemporaryFile", refuse)
    stand_in = disk_cache.writable(folder)
    assert (stand_in / "kernel").read_text() == "compiled" and stand_in != folder
    assert "Read-only file system" in caplog.text
    stand_in.parent.chmod(0o777)
    with pytest.raises(SetupError, match=r"not private.*XDG_CACHE_HOME"):
        disk_cache.writable(folder)
