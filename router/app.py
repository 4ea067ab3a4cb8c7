"""The FastAPI application, which holds all routes and turns exceptions into error replies."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router.errors import ApiError
from router.http import scaling
from router.http.access import ApiKeyMiddleware
from router.http.responses import error_response
from router.http.routes import generation_routes, model_routes
from router.http.service import Service
from router.monitoring import routes as monitoring


def create_app(
    service: Service, describe: Callable[[], dict[str, Any]], scale: scaling.Scale
) -> FastAPI:
    """Build the application. `describe` returns the cluster's version and settings."""
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    if key := service.settings.api_key:
        app.add_middleware(ApiKeyMiddleware, key=key, open_paths=monitoring.OPEN_PATHS)
    app.include_router(generation_routes(service))
    app.include_router(model_routes(service))

    def cluster_status() -> dict[str, Any]:
        return describe() | {"workers": monitoring.describe_workers(service)}

    app.include_router(monitoring.create_routes(service, cluster_status))
    app.include_router(scaling.create_routes(service, scale, cluster_status))
    return app


async def _handle_error(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            api_error = error
        case HTTPException():
            message = f"{error.detail}: {http.method} {http.scope['path']}"
            api_error = ApiError(error.status_code, message, headers=error.headers)
        case ClientDisconnect():
            api_error = ApiError(400, "the client left before its body was complete")
        case _:
            api_error = ApiError(500, "an internal error; the server's log has the details")
    return error_response(api_error, http.scope["path"])
