"""Divides a model's layers into cache groups, whose pages all have one size and share one pool."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, Self

from stage.cache.kinds import CacheKind, Full, Recurrent

_MAX_PADDING = 0.1  # the share by which unused layers may enlarge the pages of a kind


class LayerPlace(NamedTuple):
    group: int
    layer: int  # within the group's pages, from the first of its part


@dataclass(frozen=True)
class CacheGroups:
    """A group is some layers of one kind. A sequence has a page table for each group.

    A kind with more layers than fit in a page has several groups. Those that keep every token come
    first, since routers are told only what the first group has cached. All recurrent layers
    form one group, which comes last.
    """

    kinds: tuple[CacheKind, ...] = (Full(),)  # of each group
    layers_per_page: int = 1  # of the loop
    places: tuple[LayerPlace, ...] = (LayerPlace(0, 0),)  # of each layer, from the prelude's on
    prelude_per_page: int = 0
    coda_per_page: int = 0

    @classmethod
    def of(
        cls,
        loop: Sequence[CacheKind],
        prelude: Sequence[CacheKind] = (),
        coda: Sequence[CacheKind] = (),
    ) -> Self:
        """Group the loop's layers, given each one's kind, in the largest pages that waste little.

        The layers of the prelude and of the coda are then shared out among their kind's groups.
        """
        counts = Counter(loop)
        size = max(
            size
            for size in range(1, min(counts.values()) + 1)
            if all(-count % size < _MAX_PADDING * count for count in counts.values())
        )
        present = sorted(dict.fromkeys([*loop, *prelude, *coda]), key=lambda kind: kind != Full())
        kinds = tuple(kind for kind in present for _ in range(0, counts[kind] or 1, size))

        def room(part: Sequence[CacheKind]) -> int:
            return max(-(-part.count(kind) // kinds.count(kind)) for kind in kinds)

        places = []
        for part, per_page in (prelude, room(prelude)), (loop, size), (coda, room(coda)):
            for index, kind in enumerate(part):
                group, layer = divmod(part[:index].count(kind), per_page)
                places.append(LayerPlace(kinds.index(kind) + group, layer))
        return cls(kinds, size, tuple(places), room(prelude), room(coda))

    def __len__(self) -> int:
        return len(self.kinds)

    @cached_property
    def state(self) -> Recurrent | None:
        return last if isinstance(last := self.kinds[-1], Recurrent) else None

    @cached_property
    def paged(self) -> Self:
        """These groups without that of the recurrent state."""
        return replace(self, kinds=self.kinds[:-1]) if self.state else self

    @property
    def state_pages(self) -> int:
        return self.state.pages if self.state else 0

    def with_state(self, pages: int) -> Self:
        return replace(self, kinds=(*self.kinds, Recurrent(pages))) if pages else self

    def longest_hit(self, hashes: Sequence[bytes], cached: Sequence[Container[bytes]]) -> int:
        """Return the longest prefix, in pages, that every group accepts."""
        pages, offered = len(hashes), None
        while pages != offered:
            offered = pages
            for kind, own in zip(self.kinds, cached, strict=False):
                pages = kind.longest_hit(hashes, own, pages)
        return pages

    def pages_to_move(self, prompt_len: int) -> tuple[int, ...]:
        return tuple(len(kind.entries_to_move(prompt_len)) for kind in self.kinds)

    def cells_to_move(self, prompt_len: int) -> list[tuple[int, int]]:
        """Return the (entry, group) of each page that a hand-off moves, in the order of writing."""
        entries = (kind.entries_to_move(prompt_len) for kind in self.kinds)
        return sorted(chain(*(zip(own, repeat(group)) for group, own in enumerate(entries))))
