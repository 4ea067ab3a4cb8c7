"""The API key check. Every path needs the key unless listed as open, so new routes are guarded."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from router.errors import ApiError
from router.http.responses import error_response

_UNAUTHORIZED = ApiError(
    401,
    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)


class ApiKeyMiddleware:
    """This middleware is plain ASGI, because Starlette's own middleware class hides disconnects."""

    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = (path := scope["path"]) in self._open_paths or self._has_key(scope)
        app = self._app if is_allowed else error_response(_UNAUTHORIZED, path)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_bearer = scheme.lower() == b"bearer" and self._is_right(token)
        return is_bearer or self._is_right(headers.get(b"x-api-key", b""))

    def _is_right(self, key: bytes) -> bool:
        """Check a key by its digest, which takes the same time for a key of any length."""
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
