"""Showing a start-up: a line for each step and, on a terminal, a bar with the time."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

from pd.logs import Formatter, LogFormat


class StartupProgress:
    def __init__(self, log_format: LogFormat) -> None:
        self._began, self._share = time.monotonic(), -1.0
        self._json = Formatter(log_format) if log_format == "json" else None
        self._console = Console(
            stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            SpinnerColumn(),
            "{task.description}",
            BarColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=bool(self._json) or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def step(self, text: str, share: float | None = None) -> None:
        """Show a step. One with the `share` of the compiling that is done moves the bar."""
        self._bar.start()  # Not earlier, since a download draws its own bar.
        if share is None:
            self._say(text)
        elif share > self._share:  # the workers share the work, and each reports all of it
            self._share = share
            self._bar.update(self._task, description=text, total=1.0, completed=share)
            if self._bar.disable:
                self._say(text)

    def ready(self, url: str) -> None:
        self._bar.live.stop()
        self._say(f"ready at {url}")

    def precompiled(self) -> None:
        self._bar.live.stop()
        self._say("the kernels are compiled and cached")

    def _say(self, text: str) -> None:
        """Write a line at any log level, since scripts wait for the last one."""
        if self._json:
            line = self._json.format(logging.makeLogRecord({"levelname": "INFO", "msg": text}))
        else:
            line = f"[{time.monotonic() - self._began:5.1f} s] {text}"
        self._console.print(line)
