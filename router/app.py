"""The applications, which hold all routes and turn exceptions into error replies."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from router.errors import STARTING, ApiError
from router.http import control
from router.http.access import METHODS, KeyMiddleware, OriginMiddleware
from router.http.responses import error_response
from router.http.routes import generation_routes, model_routes, stored_response_routes
from router.http.service import Service
from router.monitoring import routes as monitoring
from router.monitoring.monitor import Monitor
from router.monitoring.request_log import RequestLog
from router.settings import RouterSettings


def create_app(service: Service, request_log: RequestLog, monitor: Monitor) -> ASGIApp:
    def cluster_status() -> dict[str, Any]:
        workers = {"workers": monitoring.describe_workers(service)}
        return {"version": monitoring.release(), **service.fleet.description, **workers}

    routers = [
        generation_routes(service),
        stored_response_routes(service),
        model_routes(service),
        monitoring.create_routes(service, monitor, cluster_status),
        monitoring.static_routes(),
        control.create_routes(service, cluster_status),
        control.adapter_routes(service),
        control.weight_routes(service),
    ]
    return _assemble(routers, service.settings, request_log)


def create_loading_app(settings: RouterSettings, request_log: RequestLog) -> ASGIApp:
    """Build the application that answers until the router has the model's files."""
    others = APIRouter()

    @others.api_route("/{path:path}", methods=METHODS, include_in_schema=False)
    @others.api_route("/health", methods=["GET", "HEAD"])
    @others.get("/metrics")
    async def refuse() -> Response:
        raise ApiError(503, STARTING)

    return _assemble([monitoring.static_routes(), others], settings, request_log)


def _assemble(
    routers: Sequence[APIRouter], settings: RouterSettings, request_log: RequestLog
) -> ASGIApp:
    """Wrap all of FastAPI in the middleware, so that it sees the reply to a crash too."""
    routed = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        routed.add_exception_handler(kind, _handle_error)
    for router in routers:
        routed.include_router(router)
    app: ASGIApp = KeyMiddleware(routed, settings, monitoring.OPEN_PATHS)
    if settings.allowed_origins:
        app = OriginMiddleware(app, settings.allowed_origins)
    routes = [route for router in routers for route in router.routes if isinstance(route, Route)]
    return request_log.wrap(app, [route for route in routes if route.include_in_schema])


async def _handle_error(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            api_error = error
        case HTTPException():
            message = f"{error.detail}: {http.method} {http.scope['path']}"
            api_error = ApiError(error.status_code, message, headers=error.headers)
        case ClientDisconnect():
            api_error = ApiError(499, "the client left before its body was complete")
        case _:
            api_error = ApiError(500, "an internal error; the server's log has the details")
    return error_response(api_error, http.scope["path"])
