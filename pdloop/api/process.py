"""The cluster's own process, from the side of the one that uses it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BOOTSTRAP = str(Path(__file__).parents[2] / "pd" / "bootstrap.py")
_STOP_S = 20


class Child:
    """It ends when its standard input does, so it cannot outlive this process."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        order = json.dumps(settings, default=str).encode() + b"\n"
        answers, answering = os.pipe()
        with os.fdopen(answers, "rb") as answer:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", BOOTSTRAP, "pdloop.api.server", str(answering)],
                    stdin=subprocess.PIPE,
                    pass_fds=[answering],
                    start_new_session=True,  # Ctrl-C interrupts a call, and leaves the cluster
                )
            finally:
                os.close(answering)
            try:
                assert self._process.stdin is not None
                self._process.stdin.write(order)
                self._process.stdin.flush()
                self.url, self.api_key = _started(answer.readline())
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        with self._process:
            self._process.send_signal(signal.SIGINT)  # SIGTERM would wait for open streams
            try:
                self._process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                self._process.kill()


def _started(answer: bytes) -> tuple[str, str | None]:
    if not answer:
        raise RuntimeError("the cluster ended while it was starting; standard error has the cause")
    news = json.loads(answer)
    if "error" in news:
        raise ValueError(news["error"])
    return news["url"], news["api_key"]
