"""What every source of pages offers, and how long it is expected to take."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence

from stage.cache.page_pool import PageName
from stage.scheduler import sequence as sequences

LoadId = int | str  # the number of a copy, or the name of a lease

_LEARNING_RATE = 0.5
_MAX_RATIO = 4  # between a measured and a predicted time
_HALF_LIFE_S = 60  # of what has been learned, so that a source that was slow is tried again


class LoadCost:
    """A load takes a fixed time, and a time for each page. Both are learned from loads."""

    def __init__(self, fixed_s: float, page_s: float) -> None:
        self._guess = self._learned = fixed_s, page_s
        self._learned_at = 0.0

    def predict(self, pages: int, now: float) -> float:
        fixed_s, page_s = self._current(now)
        return fixed_s + pages * page_s

    def observe(self, pages: int, seconds: float, now: float) -> None:
        """Correct each part in proportion to its share of the predicted time."""
        (fixed_s, page_s), predicted = self._current(now), self.predict(pages, now)
        step = min(max(seconds / predicted, 1 / _MAX_RATIO), _MAX_RATIO) ** _LEARNING_RATE
        share = fixed_s / predicted
        self._learned, self._learned_at = (fixed_s * step**share, page_s * step ** (1 - share)), now

    def _current(self, now: float) -> tuple[float, float]:
        trust = 0.5 ** ((now - self._learned_at) / _HALF_LIFE_S)
        pairs = zip(self._guess, self._learned, strict=True)
        fixed_s, page_s = (guess * (learned / guess) ** trust for guess, learned in pairs)
        return fixed_s, page_s


class PageSource(ABC):
    """A source loads named pages into the pool. It may turn out to lack any of them."""

    name: str  # as in `LoadedTokens`
    cost: LoadCost

    @abstractmethod
    def claims(self, sequence: sequences.Sequence) -> Sequence[Container[bytes]] | None:
        """Return the hashes that it is believed to have in each cache group, if any."""

    @abstractmethod
    def load(self, sequence: sequences.Sequence, names: list[PageName], pages: list[int]) -> LoadId:
        """Start a load, which may write to the pages until it has ended."""

    @abstractmethod
    def cancel(self, load_id: LoadId) -> None: ...
