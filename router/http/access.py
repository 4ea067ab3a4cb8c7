"""Who may use a route. Every path needs a key unless listed as open, so new routes are guarded.

The middleware here is plain ASGI, because Starlette's own middleware class hides disconnects.
"""

import hashlib
import hmac
from collections.abc import Collection
from ipaddress import IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from router.errors import ApiError
from router.http.responses import error_response
from router.settings import RouterSettings

CONTROL_PATHS = frozenset({"/cluster/scale", "/reset_prefix_cache"})  # they affect every client
ADMIN_PATHS = CONTROL_PATHS | {"/debug/trace"}
_NOT_ADMIN = ApiError(403, "this route needs the admin key, and not an API key")
_NOT_LOCAL = ApiError(
    403,
    "with no API key, this route answers only on loopback, and not to a web page; "
    "start the server with --admin-key or --api-key",
)


class KeyMiddleware:
    def __init__(self, app: ASGIApp, settings: RouterSettings, open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._api_keys = [_digest(key.encode()) for key in settings.api_keys]
        self._admin_keys = [_digest(settings.admin_key.encode())] if settings.admin_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope)
        scope.setdefault("state", {})["tenant"] = ""
        await (error_response(refusal, scope["path"]) if refusal else self._app)(
            scope, receive, send
        )

    def _check(self, scope: Scope) -> ApiError | None:
        if (path := scope["path"]) in self._open_paths or _has_key(scope, self._admin_keys):
            return None
        if self._admin_keys and path in ADMIN_PATHS:
            return _NOT_ADMIN if _has_key(scope, self._api_keys) else _unauthorized("admin key")
        if self._api_keys:
            return None if _has_key(scope, self._api_keys) else _unauthorized("API key")
        return _NOT_LOCAL if path in CONTROL_PATHS and not _is_local(scope) else None


class OriginMiddleware(CORSMiddleware):
    """Pages from the listed origins may call the API. Other origins get no CORS header at all."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        exposed = ["X-Request-Id", "Retry-After"]
        super().__init__(app, origins, ["GET", "HEAD", "POST"], ["*"], expose_headers=exposed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_listed = self.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (super().__call__ if is_listed else self.app)(scope, receive, send)


def _unauthorized(key: str) -> ApiError:
    message = f"the {key} is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    """Keys are compared by their digests, which takes the same time for a key of any length."""
    return hashlib.sha256(key.strip()).digest()


def _has_key(scope: Scope, digests: list[bytes]) -> bool:
    if not digests:
        return False
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    sent = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return any(hmac.compare_digest(key, known) for key in map(_digest, sent) for known in digests)


def _is_local(scope: Scope) -> bool:
    """Tell if the client is on loopback and is no web page, which would have to send Origin."""
    try:
        client = ip_address(scope["client"][0] if scope.get("client") else "")
    except ValueError:  # a proxy may report a client that is not an IP address
        return False
    mapped = client.ipv4_mapped if isinstance(client, IPv6Address) else None
    return (mapped or client).is_loopback and "origin" not in Headers(scope=scope)
