"""Showing a run: a bar on a terminal, and elsewhere a line now and then."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

_LINE_EVERY_S = 10


class RunProgress:
    def __init__(self, total: int, is_shown: bool) -> None:
        self._total = total
        self._sent = self._ended = self._failed = 0
        self._began = self._last_line = time.monotonic()
        self._console = Console(stderr=True, highlight=False, quiet=not is_shown)
        self._bar = Progress(
            BarColumn(),
            "{task.description}",
            TimeElapsedColumn(),
            console=self._console,
            refresh_per_second=2,  # the client may share its cores with the server
            transient=True,
            disable=not (is_shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def sent(self) -> None:
        self._sent += 1
        self._show()

    def ended(self, failed: bool) -> None:
        self._ended += 1
        self._failed += failed
        self._show()

    def _show(self) -> None:
        running, now = self._sent - self._ended, time.monotonic()
        text = f"{self._ended} of {self._total} ended, {self._failed} failed, {running} running"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._ended, description=text)
        elif now - self._last_line >= _LINE_EVERY_S:
            self._last_line = now
            self._console.print(f"[{now - self._began:5.1f} s] {text}", markup=False)
