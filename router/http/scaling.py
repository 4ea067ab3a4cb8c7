"""The route that scales the cluster. The scaling itself is done outside the router."""

from collections.abc import Awaitable, Callable, Mapping
from ipaddress import IPv6Address, ip_address
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from router.errors import ApiError
from router.fleet.workers import Role
from router.http.responses import json_response
from router.http.service import Service
from stage.api import SetupError

# It returns once scaled, and raises `ValueError` for bad counts or `SetupError` for lack of room.
Scale = Callable[[Mapping[Role, int]], Awaitable[None]]

_Count = Annotated[int, msgspec.Meta(ge=0, le=1024)] | None


class _ScaleBody(msgspec.Struct, forbid_unknown_fields=True):
    prefill: _Count = None
    decode: _Count = None
    both: _Count = None


def create_routes(service: Service, scale: Scale, status: Callable[[], object]) -> APIRouter:
    routes = APIRouter()

    @routes.post("/cluster/scale")
    async def scale_cluster(http: Request) -> Response:
        if not (service.settings.api_key or _is_local(http)):
            message = "with no API key, scaling answers only on loopback, and not to a web page"
            raise ApiError(403, f"{message}; start the server with --api-key")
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

    return routes


def _is_local(http: Request) -> bool:
    """Tell if the client is on loopback and is no web page, which would have to send Origin."""
    try:
        client = ip_address(http.client.host if http.client else "")
    except ValueError:  # a proxy may report a client that is not an IP address
        return False
    mapped = client.ipv4_mapped if isinstance(client, IPv6Address) else None
    return (mapped or client).is_loopback and "origin" not in http.headers


def _parse_counts(raw: bytearray) -> dict[Role, int]:
    example = 'send counts, such as {"prefill": 2, "decode": 2}'
    try:
        body = msgspec.json.decode(raw, type=_ScaleBody)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"{str(error)[:200]}; {example}") from None
    changes = {role: count for role in Role if (count := getattr(body, role)) is not None}
    if not changes:
        raise ApiError(400, f"no count was given; {example}")
    return changes
