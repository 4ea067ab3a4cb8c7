"""Estimates a worker's cache hit from the prefix hashes that it has reported."""

from bisect import bisect_left
from collections.abc import Callable, Container, Sequence

from stage.api import snapshot_name

_MIN_WINDOW_PAGES = 64  # a shorter run of cached pages is found for sure only at a prompt's start


def lacks_in(cached: Container[bytes]) -> Callable[[bytes], bool]:
    return lambda prefix: prefix not in cached


def hit_pages(prefixes: Sequence[bytes], lacks: Callable[[bytes], bool]) -> int:
    """Return the end of the last run of cached pages.

    If all of a model's layers have windows, that run need not start at the first page.
    """
    for start in reversed(range(0, len(prefixes), _MIN_WINDOW_PAGES)):
        if not lacks(prefixes[start]):
            return bisect_left(prefixes, True, start, key=lacks)
    return 0


def snapshot_pages(prefixes: Sequence[bytes], pages: int, cached: Container[bytes]) -> int:
    """Return the most of so many leading pages after which a cache has a recurrent state."""
    return next((n for n in range(pages, 0, -1) if snapshot_name(prefixes[n - 1]) in cached), 0)
