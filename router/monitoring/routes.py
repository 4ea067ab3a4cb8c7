"""The routes for health, metrics, traces and the status page."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, TypeAdapter, ValidationError

from router.errors import ApiError
from router.fleet.handle import WorkerHandle
from router.http.openapi import describe_api
from router.http.responses import json_response
from router.http.service import Service
from router.messages import GetSteps
from router.monitoring import history, metrics, scrape
from router.monitoring.monitor import Monitor
from router.monitoring.trace import trace
from router.supervision import MAX_PERIOD_S, WorkerState

_SCRIPTS = "page", "server", "dom", "workers", "losses", "cache", "plots", "timeline", "playground"
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/static/page.css": ("page.css", "text/css"),
    **{f"/static/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PERIOD = TypeAdapter[float](Annotated[float, Field(ge=1, le=MAX_PERIOD_S)])
_USUAL_PERIOD_S = 60
_PROBES = "/health", "/health/live", "/version", "/openapi.json", "/metrics"
OPEN_PATHS = frozenset({*_PROBES, *_PAGE_FILES})  # these need no API key


@cache
def release() -> str:
    return version("pdloop")


def static_routes() -> APIRouter:
    """Return the routes that need no model, and so answer from the start."""
    routes = APIRouter()

    @routes.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "ok"})

    @routes.get("/version")
    async def get_version() -> Response:
        return json_response({"version": release()})

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(describe_api, release()))

    async def page(http: Request) -> Response:
        name, kind = _PAGE_FILES[http.scope["path"]]
        content = files("router.monitoring").joinpath("page", name).read_bytes()
        return Response(content, media_type=kind, headers=_PAGE_HEADERS)

    for path in _PAGE_FILES:
        routes.get(path)(page)
    return routes


def create_routes(
    service: Service, monitor: Monitor, cluster_status: Callable[[], object]
) -> APIRouter:
    routes, fleet, dispatcher = APIRouter(), service.fleet, service.dispatcher

    def find_problem() -> str | None:
        """Return why no request can be served now, if that is so."""
        try:
            dispatcher.check_accepting()
        except ApiError as error:
            return str(error)
        return None if dispatcher.has_workers else "no worker is alive"

    @routes.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if problem := find_problem():
            raise ApiError(503, problem)
        return json_response({"status": "ok"})

    @routes.get("/metrics")
    async def prometheus(http: Request) -> Response:
        text = await monitor.render_metrics(shows_tenants=http.state.is_admin)
        return Response(text, media_type=scrape.CONTENT_TYPE)

    @routes.get("/cluster/explain")
    async def explain(http: Request) -> Response:
        try:
            seconds = _PERIOD.validate_python(http.query_params.get("seconds", _USUAL_PERIOD_S))
        except ValidationError:
            raise ApiError(400, f"seconds should be from 1 to {MAX_PERIOD_S}", "seconds") from None
        return json_response(await monitor.explain(seconds))

    @routes.get("/cluster")
    async def cluster() -> Response:
        return json_response(cluster_status())

    @routes.get("/debug/trace")
    async def recent_steps() -> Response:
        answers = await fleet.ask(GetSteps())
        steps = {name: list(answer.steps) for name, answer in answers.items() if answer}
        records = history.merge((await monitor.activity(history.MAX_RECORDS)).histories)
        events = await asyncio.to_thread(trace, steps, records)
        return json_response(events)

    @routes.get("/internal/status")
    async def status(http: Request) -> Response:
        tokenizer, info = service.model.tokenizer, fleet.worker_info
        activity = await monitor.activity(history.PAGE_RECORDS)
        tenant = None if http.state.is_admin else http.state.tenant
        losses = activity.losses
        if tenant is not None and set(service.settings.tenant_by_key.values()) - {tenant}:
            # A reason may be the text of any exception, and so may quote another tenant's request.
            losses = [replace(loss, reason="") for loss in losses]
        return json_response(
            {
                "model": service.model.name,
                "has_tokenizer": tokenizer is not None,
                "has_chat": bool(tokenizer and tokenizer.template.source),
                "has_images": bool(info and info.vision),
                "limits": info and info.limits,
                "problem": find_problem(),
                "now": time.monotonic(),
                "waiting": activity.waiting,
                "running": activity.running,
                "workers": describe_workers(service),
                "routers": fleet.description["routers"],
                "losses": losses,
                "explanation": await monitor.explain(_USUAL_PERIOD_S),
                "prompt_tokens": metrics.prompt_tokens_by_origin(activity.totals),
                "seconds": history.series(activity.seconds),
                "requests": history.merge(activity.histories, history.PAGE_RECORDS, tenant),
            }
        )

    return routes


def describe_workers(service: Service) -> list[dict[str, Any]]:
    return [_describe(w, service.dispatcher.is_draining) for w in service.fleet.workers.values()]


def _describe(worker: WorkerHandle, is_draining: bool) -> dict[str, Any]:
    return {
        "id": worker.id,
        "role": worker.role,
        "host": worker.host,
        "pid": worker.pids[0] if worker.pids else None,
        "pids": worker.pids,
        "state": "draining" if is_draining and worker.state is WorkerState.READY else worker.state,
        "requests": worker.stats.requests,
        "pages_used": worker.stats.pages_used,
        "pages_total": worker.pages,
        "leases": worker.stats.leases,
        "tiers": {name: usage._asdict() for name, usage in worker.stats.tiers.items()},
    }
