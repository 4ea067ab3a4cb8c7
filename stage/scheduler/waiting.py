"""The one queue through which every request enters."""

from bisect import bisect_left, insort
from operator import attrgetter

from stage.scheduler.sequence import Sequence

_sort_key = attrgetter("sort_key")


class WaitingQueue:
    """Sequences by (priority, arrival), with an index of those that already hold pages."""

    def __init__(self) -> None:
        self._all: list[Sequence] = []
        self._with_pages: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._all)

    def add(self, sequence: Sequence) -> None:
        insort(self._all, sequence, key=_sort_key)
        if sequence.page_table:
            insort(self._with_pages, sequence, key=_sort_key)

    def discard(self, sequence: Sequence) -> None:
        for line in (self._all, self._with_pages):
            index = bisect_left(line, sequence.sort_key, key=_sort_key)
            if index < len(line) and line[index] is sequence:
                del line[index]

    def first(self) -> Sequence | None:
        return self._all[0] if self._all else None

    def front(self, count: int) -> list[Sequence]:
        return self._all[:count]

    def first_with_pages(self) -> Sequence | None:
        return self._with_pages[0] if self._with_pages else None
