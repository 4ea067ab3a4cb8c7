"""The stored responses of all routers, in a bounded part of the supervisor's memory."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from router.supervision import (
    DeleteResponse,
    FetchItems,
    FetchResponse,
    Found,
    NotFound,
    StoreQuery,
    StoreResponse,
    TooLarge,
)

# What Python needs beside the JSON itself, rounded up.
_ITEM_BYTES, _OUTPUT_BYTES, _RESPONSE_BYTES = 300, 300, 600


@dataclass(eq=False, slots=True)
class _Item:
    """An item stands for the history that ends with it, so histories share their beginnings."""

    previous: "_Item | None"
    json: bytes
    holders: int = 0  # the items that follow it, and the responses that end with it


@dataclass(slots=True)
class _Response:
    json: bytes
    last: _Item | None
    output: dict[str, bytes]


def _response_bytes(json: bytes, output: dict[str, bytes]) -> int:
    return _RESPONSE_BYTES + len(json) + _OUTPUT_BYTES * len(output)


class _TenantResponses:
    def __init__(self) -> None:
        self.size = 0
        self.responses = OrderedDict[str, _Response]()  # the least recently used comes first
        self._items: dict[tuple[_Item | None, bytes], _Item] = {}
        self._response_ids: dict[str, str] = {}  # by the id of an item of their output

    def add(self, new: StoreResponse) -> None:
        last, output = None, {}
        for json in new.input:
            last = self._follow(last, json)
        for item_id, json in new.output.items():
            last = self._follow(last, json)
            output[item_id], self._response_ids[item_id] = last.json, new.id
        if last:
            last.holders += 1
        self.responses[new.id] = _Response(new.json, last, output)
        self.size += _response_bytes(new.json, output)

    def remove(self, response_id: str) -> None:
        response = self.responses.pop(response_id)
        self.size -= _response_bytes(response.json, response.output)
        for item_id in response.output:
            del self._response_ids[item_id]
        item = response.last
        while item:
            item.holders -= 1
            if item.holders:
                break
            del self._items[item.previous, item.json]
            self.size -= _ITEM_BYTES + len(item.json)
            item = item.previous

    def use(self, response_id: str) -> _Response:
        self.responses.move_to_end(response_id)
        return self.responses[response_id]

    def fetch(self, query: FetchItems) -> Found | NotFound | TooLarge:
        items: list[bytes] = []
        if (previous := query.previous_response_id) is not None:
            if previous not in self.responses:
                return NotFound(previous)
            item = self.use(previous).last
            while item:
                items.append(item.json)
                item = item.previous
            items.reverse()
        for item_id in query.item_ids:
            if item_id not in self._response_ids:
                return NotFound(item_id, is_item=True)
            items.append(self.use(self._response_ids[item_id]).output[item_id])
        return TooLarge() if sum(map(len, items)) > query.max_bytes else Found(items)

    def _follow(self, previous: _Item | None, json: bytes) -> _Item:
        if not (item := self._items.get((previous, json))):
            item = self._items[previous, json] = _Item(previous, json)
            self.size += _ITEM_BYTES + len(json)
            if previous:
                previous.holders += 1
        return item


class ResponseStore:
    """A full store drops the least recently used response of the tenant that holds the most."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tenants = defaultdict[str, _TenantResponses](_TenantResponses)

    @property
    def size(self) -> int:
        return sum(tenant.size for tenant in self._tenants.values())

    def add(self, new: StoreResponse) -> None:
        items = [*new.input, *new.output.values()]
        alone = _response_bytes(new.json, new.output) + sum(_ITEM_BYTES + len(i) for i in items)
        if alone > self._max_bytes:  # it would push out others, and then go itself
            return
        self._tenants[new.tenant].add(new)
        while self.size > self._max_bytes:
            largest = max(self._tenants.values(), key=lambda tenant: tenant.size)
            largest.remove(next(iter(largest.responses)))

    def answer(self, query: StoreQuery) -> Found | NotFound | TooLarge:
        tenant = self._tenants[query.tenant]
        match query:
            case FetchItems():
                return tenant.fetch(query)
            case _ if query.id not in tenant.responses:
                return NotFound(query.id)
            case FetchResponse():
                return Found([tenant.use(query.id).json])
            case DeleteResponse():
                tenant.remove(query.id)
                return Found([])
