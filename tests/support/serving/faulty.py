"""A cluster whose workers fail or wait where a test wants, as `faults/sitecustomize.py` says."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.support.serving.cluster import serve, until
from tests.support.serving.faults import sitecustomize

MIDWAY = {"seed": sitecustomize.WAITS_MIDWAY}  # the field of a request that can be held


@contextmanager
def faulty(folder, files, *options, wait=True, **settings):
    """`files` is an empty folder, for the cluster's sockets and the files that steer its faults."""
    paths = filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(paths), "FAULTS": str(files), "TMPDIR": str(files)}
    options = "--dtype", "float32", "--kv-tokens", 8192, *options
    options += tuple(f"--set={key}={value}" for key, value in settings.items())
    with serve(folder, *options, wait=wait, variables=environment) as server:
        server.files = files
        yield server


@contextmanager
def holding(server, moment):
    """Keep workers from passing that moment. Yield a function that waits until one more is there.

    So a fault meets the same moment of a request, however fast or slow the machine is.
    """
    hold, held = server.files / f"hold {moment}", server.files / "held"

    def wait_until_held():
        until(held.exists, seconds=60)
        held.unlink()

    held.unlink(missing_ok=True)
    hold.touch()
    try:
        yield wait_until_held
    finally:
        hold.unlink()
