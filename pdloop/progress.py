"""Showing a start-up: a line for each step and, on a terminal, a spinner with the time."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


class StartupProgress:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._spinner = Progress(
            SpinnerColumn(),
            "starting",
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._spinner.add_task("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.live.stop()

    def step(self, text: str) -> None:
        self._spinner.start()  # Not earlier, since a download draws its own bar.
        self._say(text)

    def ready(self, url: str) -> None:
        self._spinner.live.stop()
        self._say(f"ready at {url}")

    def precompiled(self) -> None:
        self._spinner.live.stop()
        self._say("the kernels are compiled and cached")

    def _say(self, text: str) -> None:
        self._console.print(f"[{time.monotonic() - self._began:5.1f} s] {text}")
