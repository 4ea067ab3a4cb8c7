"""Which generations may run while the cluster is paused, and which wait for it to resume."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from router.dispatch.generation import Generation
from router.supervision import PauseMode


class Stopped(NamedTuple):
    """These are the generations that a new pause takes off their workers."""

    aborted: list[Generation]
    held: list[Generation]


class Pause:
    """A request has *begun* once any of its choices has been sent to a worker."""

    def __init__(self) -> None:
        self.mode: PauseMode | None = None
        self.finishing: set[Generation] = set()  # that may run to their end
        self.kept: set[Generation] = set()  # that may go on with other weights
        self._held: dict[Generation, None] = {}  # that would run, if it were not for the pause

    def holds(self, generation: Generation) -> bool:
        """Tell whether a generation that is ready to run must wait. If so, it is remembered."""
        if must_wait := bool(self.mode) and generation not in self.finishing:
            self._held[generation] = None
        return must_wait

    def begin(self, mode: PauseMode, requests: Iterable[Sequence[Generation]]) -> Stopped:
        """Start a pause, or change its mode. What `keep` has stopped stays so under `wait`."""
        self.mode, self.finishing, stopped = mode, set(), Stopped([], [])
        for choices in requests:
            has_begun = any(each.attempts for each in choices)
            unfinished = [each for each in choices if not each.finish_reason]
            if has_begun and mode is PauseMode.ABORT:
                stopped.aborted.extend(unfinished)
            elif has_begun and mode is PauseMode.WAIT and self.kept.isdisjoint(unfinished):
                self.finishing.update(unfinished)
            else:
                stopped.held.extend(unfinished)
                self.kept.update(unfinished if has_begun else ())
        return stopped

    def end(self) -> list[Generation]:
        """Return the generations that have waited."""
        held, self._held = list(self._held), {}
        self.mode, self.finishing, self.kept = None, set(), set()
        return held

    def discard(self, generation: Generation) -> None:
        self._held.pop(generation, None)
        self.finishing.discard(generation)
        self.kept.discard(generation)
