"""What every comparison does around its loads: the cores, the folder, the log and the report."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pdloop import checks
from pdloop.bench.runner import run
from pdloop.bench.workload import fixed
from stage.api import SetupError

from lib.launching import Launched, LaunchError, launch
from peers import machine
from peers.scoreboard import Scoreboard
from peers.systems import CORES, System

_Turn = TypeVar("_Turn")


class Journal:
    """A journal starts a run's servers, and keeps their logs and the report in one folder."""

    def __init__(self, board: Scoreboard, folder: Path, notes: list[str]) -> None:
        self.board = board
        self.folder = folder
        self._notes = notes
        self._taken = self._planned = 0
        self._began = time.monotonic()

    def take_all(self, turns: Sequence[_Turn], take: Callable[[_Turn, str], None]) -> None:
        """Call `take` with each turn and the stem of its files' names, then print the report."""
        self._planned = len(turns)
        for self._taken, turn in enumerate(turns):
            self.save_unfinished()
            try:
                take(turn, re.sub(r"\W+", "-", f"{self._taken + 1:02} {turn}").lower())
            except (LaunchError, SetupError) as error:
                self.board.problems.append(f"{turn}: {error}")
                self.say(f"{turn}: {error}")
            except KeyboardInterrupt:
                self.board.problems.append(f"The run was interrupted in the turn of {turn}.")
                break
        print(self._save(), end="")

    @contextmanager
    def serve(self, system: System, turn: object, stem: str) -> Iterator[Launched]:
        """Start a system, and send it one request as a warm-up."""
        self.say(f"{turn}: starting")
        with launch(system.command, self.folder / f"{stem}.log", system.environment) as server:
            self.say(f"{turn}: ready after {server.ready_s:.1f} s")
            summary = run(server.url, fixed(128, 16, 1)).summary
            if summary.unfinished:
                raise KeyboardInterrupt
            if causes := ", ".join(summary.failures):
                self.board.problems.append(f"{turn}: the warm-up failed ({causes})")
            yield server

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:6.0f} s] {text}", file=sys.stderr)

    def save_unfinished(self) -> None:
        """Write the report as it stands, so that a killed run leaves one."""
        self._save(f"The run is unfinished: {self._taken} of {self._planned} turns were taken.")

    def _save(self, *warnings: str) -> str:
        text = "\n\n".join([*warnings, *self._notes, self.board.render()]) + "\n"
        (self.folder / "report.md").write_text(text)
        return text


def begin(board: Scoreboard, folder: Path, model: str, avx2: bool, remarks: list[str]) -> Journal:
    """Take the cores and the folder, and print the notes with which the report will begin."""
    if not os.sched_getaffinity(0) >= CORES:
        raise SetupError("the comparison needs cores 0 and 1")
    os.sched_setaffinity(0, CORES)  # every server inherits it
    if avx2:
        os.environ.update(machine.AVX2_SETTINGS)
    _make_folder(folder)
    notes = [f"The model is {model}. {machine.describe(Path('/proc/cpuinfo').read_text(), avx2)}"]
    if remarks:
        notes.append("\n".join(f"- {remark}" for remark in remarks))
    print(*notes, sep="\n", file=sys.stderr)

    # The servers have sessions of their own, so only this script's clean-up ends them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return Journal(board, folder, notes)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make {folder}: {error.strerror}") from None
    if any(folder.iterdir()):
        raise SetupError(f"{folder} is not empty, and figures of two runs must not be mixed")
    checks.writable(folder / "report.md")
