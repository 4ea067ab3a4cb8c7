"""The routes that change a running cluster. The scaling itself is done by the supervisor."""

import time
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from router.errors import ApiError
from router.http.responses import json_response
from router.http.service import Service
from router.messages import ResetPrefixCache
from router.protocols.json_text import limit_values
from router.protocols.schemas import Object
from router.supervision import Done, Role, Scale

_Count = Annotated[int, Field(ge=0, le=1024)] | None
_MAX_VALUES = 64
_EXAMPLE = 'send counts, such as {"prefill": 2, "decode": 2}'


class ScaleBody(Object):
    model_config = ConfigDict(extra="forbid")

    prefill: _Count = None
    decode: _Count = None
    both: _Count = None


def create_routes(service: Service, status: Callable[[], object]) -> APIRouter:
    routes = APIRouter()

    @routes.post("/cluster/scale")
    async def scale_cluster(http: Request) -> Response:
        service.dispatcher.check_accepting()
        async with service.body_reader.read(http) as raw:
            changes = _parse_counts(raw)
        done: Done = await service.supervisor.call(Scale(changes)) or Done(
            "the cluster is stopping"
        )
        if done.is_callers_fault:
            raise ApiError(400, done.error)
        if done.error:
            raise ApiError(503, f"the cluster keeps its shape, since {done.error}")
        return json_response(status())

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.dispatcher.check_accepting()
        # By the clock, so that no earlier cluster has left pages of this epoch on a disk.
        service.fleet.cache_epoch = max(service.fleet.cache_epoch + 1, time.time_ns() // 1000)
        answers = await service.fleet.ask(ResetPrefixCache(service.fleet.cache_epoch))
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
