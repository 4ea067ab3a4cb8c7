"""The route that reshapes the cluster. How that is done is not the router's business."""

from collections.abc import Awaitable, Callable, Mapping
from ipaddress import IPv6Address, ip_address
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from router.errors import ApiError
from router.fleet.workers import Role
from router.http.responses import json_response
from router.http.service import Service
from stage.api import SetupError

# Returns in the new shape. Raises `ValueError` for a bad shape, and `SetupError` for no room.
Scale = Callable[[Mapping[Role, int]], Awaitable[None]]

_Count = Annotated[int, msgspec.Meta(ge=0, le=1024)] | None


class _Shape(msgspec.Struct, forbid_unknown_fields=True):
    prefill: _Count = None
    decode: _Count = None
    both: _Count = None


def create_routes(service: Service, scale: Scale, show: Callable[[], dict[str, Any]]) -> APIRouter:
    routes = APIRouter()

    @routes.post("/cluster/scale")
    async def reshape(http: Request) -> Response:
        if not (service.settings.api_key or _is_local(http)):
            message = "with no API key, scaling answers only on loopback, and not to a web page"
            raise ApiError(403, f"{message}; start the server with --api-key")
        service.dispatcher.check_accepting()
        async with service.body_reader.read(http) as raw:
            changes = _read(raw)
        try:
            await scale(changes)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except SetupError as error:
            raise ApiError(503, f"the cluster keeps its shape, since {error}") from None
        return json_response(show())

    return routes


def _is_local(http: Request) -> bool:
    """Any site could have a browser on this host post here, but it could not leave out Origin."""
    try:
        client = ip_address(http.client.host if http.client else "")
    except ValueError:  # a proxy's word for its client
        return False
    mapped = client.ipv4_mapped if isinstance(client, IPv6Address) else None
    return (mapped or client).is_loopback and "origin" not in http.headers


def _read(raw: bytearray) -> dict[Role, int]:
    example = 'send counts, such as {"prefill": 2, "decode": 2}'
    try:
        shape = msgspec.json.decode(raw, type=_Shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"{str(error)[:200]}; {example}") from None
    changes = {role: count for role in Role if (count := getattr(shape, role)) is not None}
    if not changes:
        raise ApiError(400, f"no count was given; {example}")
    return changes
