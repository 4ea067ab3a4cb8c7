"""Faults inside real workers. Python runs this at start-up when its folder is on PYTHONPATH.

A request's seed chooses a fault. Files in the folder FAULTS steer them: with `broken`, workers
fail as they start; with `stall`, reads never end; and with `hold`, a request that waits midway
does so after 20 new tokens. With `hold prompt` it waits in its prompt, and with `hold read` any
read waits. Whatever waits makes the file `held`.
"""

import os
import sys
import time
from pathlib import Path

KILLS, HANGS_ONCE, WAITS_MIDWAY = 666_001, 666_002, 666_003


def _inject(folder):
    if (folder / "broken").exists():
        os._exit(3)

    from stage.runner.model_runner import ModelRunner
    from transport.reader import NixlRead, NixlReader

    def hold(name):
        if (folder / name).exists():
            (folder / "held").touch()
        while (folder / name).exists():
            time.sleep(0.01)

    def read(self, peer, region, *blocks):
        hold("hold read")
        is_stalled = (folder / "stall").exists()
        return NixlRead(peer) if is_stalled else real_read(self, peer, region, *blocks)

    def submit(self, batch):
        seeds = {sequence.request.params.seed for sequence in batch.sequences}
        if KILLS in seeds:
            os._exit(4)
        if HANGS_ONCE in seeds and not (folder / "hung").exists():
            (folder / "hung").touch()
            time.sleep(3600)
        if WAITS_MIDWAY in seeds:
            hold("hold" if _is_midway(batch) else "hold prompt")
        return original(self, batch)

    original, ModelRunner.submit = ModelRunner.submit, submit
    real_read, NixlReader.read = NixlReader.read, read


def _is_midway(batch):
    return any(len(each.depths) - len(each.request.depths) >= 20 for each in batch.sequences)


if "pd.worker.process" in sys.orig_argv:
    _inject(Path(os.environ["FAULTS"]))
