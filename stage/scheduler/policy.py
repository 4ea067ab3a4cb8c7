"""Policies name the work queue that runs next. They change speed, never output."""

from collections.abc import Callable, Mapping, Sized
from itertools import cycle, islice
from typing import Protocol

from stage.scheduler.sequence import WorkKey


class Policy(Protocol):
    def choose(self, queues: Mapping[WorkKey, Sized]) -> WorkKey | None:
        """A queue that has work, or None if none has."""


class Refill:
    """Before each loop, tokens that are done leave through the coda and their successors join.

    Prompts get one batch for each token's worth of loops, so neither side can starve the other.
    """

    def __init__(self, loops: int) -> None:
        one_loop = [WorkKey.DECODE_CODA, WorkKey.DECODE_PRELUDE, WorkKey.DECODE_RECURRENT]
        self._round = [WorkKey.PROMPT_ATOMIC, *one_loop * loops]
        self._turns = cycle(self._round)

    def choose(self, queues: Mapping[WorkKey, Sized]) -> WorkKey | None:
        return next((work for work in islice(self._turns, len(self._round)) if queues[work]), None)


POLICIES: dict[str, Callable[[int], Policy]] = {"refill": Refill}
