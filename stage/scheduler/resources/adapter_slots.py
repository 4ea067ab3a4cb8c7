"""Which adapter is in each of the device's slots for adapters. The id 0 stands for the base."""

from collections import Counter
from collections.abc import Iterable


class AdapterSlots:
    """An adapter keeps its slot while a sequence uses it, and then until another needs it."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[int, int] = {}  # by adapter, the one that was last taken last
        self.users = Counter[int]()  # only of adapters that have any

    @property
    def resident(self) -> dict[int, int]:
        """The adapters that are in slots, each with the number of its users."""
        return {adapter: self.users[adapter] for adapter in self._slots}

    def has_room(self, adapter: int, leaving: Iterable[int] = ()) -> bool:
        """Tell whether an adapter can have a slot, once users of these adapters have left."""
        if not adapter or adapter in self.users:
            return True
        return len(self.users - Counter(leaving) if leaving else self.users) < self._count

    def take(self, adapter: int) -> int | None:
        if not adapter:
            return None
        slots = self._slots
        if adapter in slots or len(slots) == self._count:
            unused = (each for each in slots if each not in self.users)
            slots[adapter] = slots.pop(adapter if adapter in slots else next(unused))
        else:
            slots[adapter] = len(slots)
        self.users[adapter] += 1
        return slots[adapter]

    def release(self, adapter: int) -> None:
        if adapter:
            self.users -= Counter([adapter])
