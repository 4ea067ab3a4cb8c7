"""Keeps the device's page tables equal to the scheduler's, by sending only what has changed."""

from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from stage.devices.base import Table, Write
from stage.scheduler.sequence import Sequence


class PageTables:
    def __init__(self, tables: Tensor) -> None:
        slots, self._max_pages = tables.shape
        self._sent: list[list[int]] = [[] for _ in range(slots)]

    def writes(self, sequences: Iterable[Sequence]) -> Iterator[Write]:
        """Yield what must be written before these sequences attend."""
        cells, pages = list[int](), list[int]()
        for sequence in sequences:
            slot, table = sequence.slot, sequence.page_table
            assert slot is not None
            if (sent := self._sent[slot]) != table:
                kept = len(sent) if table[: len(sent)] == sent else 0
                cells += range(slot * self._max_pages + kept, slot * self._max_pages + len(table))
                pages += table[kept:]
                self._sent[slot] = table.copy()
        if cells:
            yield Write(Table.PAGE_TABLES, np.array(cells), np.array(pages, np.int32))
