"""A sequence's page tables, one for each cache group."""

from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import NamedTuple

from stage.api import PAGE_TOKENS

NO_PAGE = -1  # in an entry that no token will use again

Cell = tuple[int, int]  # an entry, and the group whose table has it


class TableUpdate(NamedTuple):
    """New pages for consecutive entries of one table."""

    group: int
    first_entry: int
    pages: list[int]


class PageTables:
    """The tables record what changes in them, so that only that has to be sent to the device."""

    def __init__(self, paged: int = 1, has_state: bool = False) -> None:
        self.by_group: list[list[int]] = [[] for _ in range(paged + has_state)]
        self._paged = paged
        self.capacity = 0  # the tokens up to which every paged group's table reaches
        self.updates: list[TableUpdate] = []  # that the device has not been sent

    def __getitem__(self, cell: Cell) -> int:
        entry, group = cell
        table = self.by_group[group]
        return table[entry] if entry < len(table) else NO_PAGE

    @property
    def pages(self) -> list[int]:
        """All the pages that the tables hold, in the order of their tokens, and then any states."""
        paged, states = self.by_group[: self._paged], self.by_group[self._paged :]
        in_order = chain(chain.from_iterable(zip_longest(*paged, fillvalue=NO_PAGE)), *states)
        return [page for page in in_order if page != NO_PAGE]

    def cells(self, entries: Iterable[int]) -> dict[Cell, int]:
        """Return the pages that these entries have in the table of any paged group."""
        cells = ((entry, group) for entry in entries for group in range(self._paged))
        return {cell: page for cell in cells if (page := self[cell]) != NO_PAGE}

    def state_row(self, prompt_len: int) -> int:
        """Return the row that keeps a prompt's last hidden state.

        Rows are numbered like pages, and a prompt uses that of its last page. So a row is reserved,
        leased and quarantined with its page, and rows never run out.
        """
        return self.by_group[0][(prompt_len - 1) // PAGE_TOKENS]

    def write(self, group: int, pages: Mapping[int, int]) -> None:
        """Give entries their pages. Any that this adds to the table besides have no page."""
        if pages:
            table = self.by_group[group]
            first, stop = min(len(table), *pages), max(pages) + 1
            table += [NO_PAGE] * (stop - len(table))
            for entry, page in pages.items():
                table[entry] = page
            self.updates.append(TableUpdate(group, first, table[first:stop]))
            self.capacity = min(map(len, self.by_group[: self._paged])) * PAGE_TOKENS

    def clear(self) -> None:
        self.by_group, self.capacity, self.updates = [[] for _ in self.by_group], 0, []
