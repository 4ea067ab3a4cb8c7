"""Who may use a route. Every path needs a key unless listed as open, so new routes are guarded.

The middleware here is plain ASGI, because Starlette's own middleware class hides disconnects.
"""

import hashlib
from collections.abc import Collection
from ipaddress import IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from router.errors import ApiError
from router.http.responses import error_response
from router.settings import RouterSettings

METHODS = ["GET", "HEAD", "POST", "DELETE"]
# These affect every client, and some read paths.
CONTROL_PATHS = frozenset(
    {"/cluster/scale", "/reset_prefix_cache", "/update_weights_from_disk", "/pause", "/resume"}
    | {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
)
ADMIN_PATHS = CONTROL_PATHS | {"/debug/trace"}
_SIGNS_OF_OTHERS = {"origin", "forwarded", "via", "x-real-ip"}
_SIGNS_OF_OTHERS |= {"x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"}
_NOT_ADMIN = ApiError(403, "this route needs the admin key, and not an API key")
_NO_ADMIN = ApiError(
    403,
    "with several tenants, this route needs the admin key; "
    "start the server with --admin-key or PDLOOP_ADMIN_KEY",
)
_NOT_LOCAL = ApiError(
    403,
    "with no API key, this route answers only on loopback, and not to a web page or a proxy; "
    "start the server with --admin-key or --api-key",
)


class KeyMiddleware:
    """This sets a request's `state.tenant` and `state.is_admin` from its key, or refuses it.

    Clients with no known key are together the tenant "".
    """

    def __init__(self, app: ASGIApp, settings: RouterSettings, open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._tenants = {_digest(k.encode()): name for k, name in settings.tenant_by_key.items()}
        self._admin_key = _digest(settings.admin_key.encode()) if settings.admin_key else None
        self._needs_key = bool(settings.api_keys)
        self._has_several_tenants = len(set(self._tenants.values())) > 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        known = [key for key in _sent_keys(scope) if key in self._tenants] if self._tenants else []
        tenant, is_admin = self._tenants[known[0]] if known else "", self._admin_key in known
        scope.setdefault("state", {}).update(tenant=tenant, is_admin=is_admin)
        refusal = None if is_admin else self._check(scope, has_key=bool(known))
        await (error_response(refusal, scope["path"]) if refusal else self._app)(
            scope, receive, send
        )

    def _check(self, scope: Scope, has_key: bool) -> ApiError | None:
        if (path := scope["path"]) in self._open_paths:
            return None
        if self._admin_key and path in ADMIN_PATHS:
            return _NOT_ADMIN if has_key else _unauthorized("admin key")
        if has_key:
            return _NO_ADMIN if self._has_several_tenants and path in ADMIN_PATHS else None
        if self._needs_key:
            return _unauthorized("API key")
        return _NOT_LOCAL if path in CONTROL_PATHS and not _is_local(scope) else None


class OriginMiddleware(CORSMiddleware):
    """Pages from the listed origins may call the API. Other origins get no CORS header at all."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        exposed = ["X-Request-Id", "Retry-After"]
        super().__init__(app, origins, METHODS, ["*"], expose_headers=exposed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_listed = self.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (super().__call__ if is_listed else self.app)(scope, receive, send)


def _unauthorized(key: str) -> ApiError:
    message = f"the {key} is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    """Keys are looked up by their digests, so the time that it takes tells nothing of a key."""
    return hashlib.sha256(key.strip()).digest()


def _sent_keys(scope: Scope) -> tuple[bytes, bytes]:
    """Return the digests of the bearer token and of `x-api-key`."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token if scheme.lower() == b"bearer" else b""
    return _digest(bearer), _digest(headers.get(b"x-api-key", b""))


def _is_local(scope: Scope) -> bool:
    """Tell whether the client is on loopback, and shows no sign of being a web page or a proxy."""
    # nginx adds no header unless it is told to, but it then speaks HTTP/1.0.
    if scope["http_version"] == "1.0" or _SIGNS_OF_OTHERS.intersection(Headers(scope=scope)):
        return False
    try:
        client = ip_address(scope["client"][0] if scope.get("client") else "")
    except ValueError:  # a proxy may report a client that is not an IP address
        return False
    mapped = client.ipv4_mapped if isinstance(client, IPv6Address) else None
    return (mapped or client).is_loopback
