"""The routes that change a running cluster. The scaling itself is done outside the router."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from router.errors import ApiError
from router.fleet.workers import Role
from router.http.responses import json_response
from router.http.service import Service
from router.messages import ResetPrefixCache
from router.protocols.json_text import limit_values
from router.protocols.schemas import Object
from stage.api import SetupError

# It returns once scaled, and raises `ValueError` for bad counts or `SetupError` for lack of room.
Scale = Callable[[Mapping[Role, int]], Awaitable[None]]

_Count = Annotated[int, Field(ge=0, le=1024)] | None
_MAX_VALUES = 64
_EXAMPLE = 'send counts, such as {"prefill": 2, "decode": 2}'


class ScaleBody(Object):
    model_config = ConfigDict(extra="forbid")

    prefill: _Count = None
    decode: _Count = None
    both: _Count = None


def create_routes(service: Service, scale: Scale, status: Callable[[], object]) -> APIRouter:
    routes = APIRouter()

    @routes.post("/cluster/scale")
    async def scale_cluster(http: Request) -> Response:
        service.dispatcher.check_accepting()
        async with service.body_reader.read(http) as raw:
            changes = _parse_counts(raw)
        try:
            await scale(changes)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except SetupError as error:
            raise ApiError(503, f"the cluster keeps its shape, since {error}") from None
        return json_response(status())

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.dispatcher.check_accepting()
        answers = await service.fleet.ask(ResetPrefixCache())
        if silent := [name for name, answer in answers.items() if answer is None]:
            raise ApiError(503, f"{', '.join(silent)} did not answer in time; send this again")
        return json_response({"success": True})

    return routes


def _parse_counts(raw: bytearray) -> dict[Role, int]:
    try:
        with limit_values(_MAX_VALUES):
            body = ScaleBody.parse(raw)
    except ApiError as error:
        raise ApiError(400, f"{str(error)[:200]}; {_EXAMPLE}") from None
    changes = {role: count for role in Role if (count := getattr(body, role)) is not None}
    if not changes:
        raise ApiError(400, f"no count was given; {_EXAMPLE}")
    return changes
