"""Faults inside real workers. Python runs this at start-up when its folder is on PYTHONPATH.

A request's seed chooses a fault. Files in the folder FAULTS steer them: with `broken`, workers
fail as they start, and with `stall`, reads never end. With `hold stream`, a request that waits
midway does so after 20 new tokens, and with `hold prompt` before that. With `hold read` any read
waits, and with `hold start` a new worker. Whatever waits makes the file `held`.
"""

import os
import sys
import time
from pathlib import Path

KILLS, HANGS_ONCE, WAITS_MIDWAY = 666_001, 666_002, 666_003


def _inject(folder):
    waiting = set()

    def hold(moment):
        if (file := folder / f"hold {moment}").exists():
            waiting.add(moment)
            (folder / "held").touch()
            while file.exists():
                time.sleep(0.01)
            waiting.remove(moment)

    hold("start")
    if (folder / "broken").exists():
        os._exit(3)

    from pd.worker.watchdog import WatchedLoop
    from stage.runner.model_runner import ModelRunner
    from transport.reader import NixlRead, NixlReader

    def check(self, timeout_s):
        """A loop that a test holds is not stuck, however long the test takes."""
        return None if waiting else real_check(self, timeout_s)

    def read(self, peer, region, *blocks):
        hold("read")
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
            hold("stream" if _is_midway(batch) else "prompt")
        return original(self, batch)

    original, ModelRunner.submit = ModelRunner.submit, submit
    real_read, NixlReader.read = NixlReader.read, read
    real_check, WatchedLoop.check = WatchedLoop.check, check


def _is_midway(batch):
    waiting = (each for each in batch.sequences if each.request.params.seed == WAITS_MIDWAY)
    return any(len(s.tokens) - s.prompt_len - len(s.request.outputs) >= 20 for s in waiting)


if "pd.worker.process" in sys.orig_argv:
    _inject(Path(os.environ["FAULTS"]))
