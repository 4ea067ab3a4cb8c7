"""A router's access to the stored responses, which the supervisor holds for all routers."""

import asyncio
import logging
from contextlib import suppress

from msgspec.json import encode

from router.errors import ApiError
from router.protocols.bodies.schemas import References
from router.protocols.input_processor import ParsedRequest
from router.protocols.responses.body import stored_output
from router.settings import RouterSettings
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
from router.text.conversation import Json
from transport.link import Link

log = logging.getLogger(__name__)

_TIMEOUT_S = 5
_MAX_QUERIES = 8  # at once, since each answer may be as large as a body


class StoredResponses:
    def __init__(self, supervisor: Link, settings: RouterSettings) -> None:
        self._supervisor, self._settings = supervisor, settings
        self._permits = asyncio.Semaphore(_MAX_QUERIES)

    def add(self, parsed: ParsedRequest, response: Json) -> None:
        """Send a response to the store. This never waits, and a query that misses waits instead."""
        assert parsed.items_to_store is not None
        if self._supervisor.unsent_bytes > self._settings.max_stored_bytes:
            log.warning("%s is not stored, since the supervisor is not reading", response["id"])
            return
        output, json = stored_output(response["output"]), encode(response)
        self._supervisor.send(
            StoreResponse(
                parsed.tenant, response["id"], json, input=parsed.items_to_store, output=output
            )
        )

    async def get(self, tenant: str, response_id: str) -> bytes:
        (response,) = await self._ask(FetchResponse(tenant, response_id))
        return response

    async def delete(self, tenant: str, response_id: str) -> None:
        await self._ask(DeleteResponse(tenant, response_id))

    async def items(self, tenant: str, references: References, body_bytes: int) -> list[bytes]:
        """Return the previous response's whole history, and then each item that is named."""
        room = self._settings.max_body_bytes - body_bytes
        query = FetchItems(tenant, references.previous_response_id, references.item_ids, room)
        return await self._ask(query, "previous_response_id")

    async def _ask(self, query: StoreQuery, param: str | None = None) -> list[bytes]:
        answer = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S), self._permits:
                answer = await self._supervisor.call(query)
        match answer:
            case Found(parts):
                return parts
            case NotFound(name, is_item):
                what = f"the {'item' if is_item else 'response'} {name[:200]!r} was not found"
                message = f"{what}; it has expired, was deleted, or was never stored"
                code = "previous_response_not_found" if param and not is_item else None
                raise ApiError(404, message, "input" if is_item else param, code)
            case TooLarge():
                problem = f"larger than the limit of {self._settings.max_body_bytes} bytes"
                raise ApiError(413, f"with the stored items that it names, the body is {problem}")
        problem = f"the supervisor, which holds stored responses, did not answer in {_TIMEOUT_S} s"
        raise ApiError(503, f"{problem}; send this again")
