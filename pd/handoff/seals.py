"""The cells of host memory in which an exporter shows its seals, and an importer checks them."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

# Each export, import and load has a page of its own, and an engine has at most one loan for each.
SEALS_PER_PAGE = 2


class SealAllocator:
    """The cell that has been free longest is taken first, so a late read seldom finds it reused."""

    def __init__(self, cells: NDArray[np.int64]) -> None:
        self.cells = cells  # registered, so that peers can read them; 0 means no seal
        self._free = deque(range(len(cells)))

    def allocate(self, seal: int = 0) -> int:
        """Return a cell. They never run out, as `SEALS_PER_PAGE` explains."""
        self.cells[cell := self._free.popleft()] = seal
        return cell

    def free(self, cell: int, leaving: int = 0) -> None:
        self.cells[cell] = leaving
        self._free.append(cell)
