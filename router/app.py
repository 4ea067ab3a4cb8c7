"""The HTTP routes of the API, and the application that holds all routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router.errors import ApiError
from router.http import scaling
from router.http.access import ApiKeyMiddleware
from router.http.responses import ReplyResponse, error_response, json_response
from router.http.service import Service, SomeBody
from router.monitoring import routes as monitoring
from router.protocols.chat import ChatReply
from router.protocols.completions import CompletionReply
from router.protocols.input_processor import InputProcessor, ParsedRequest
from router.protocols.native import NativeReply
from router.protocols.reply import Reply
from router.protocols.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    NativeCompletionBody,
    TokenizeBody,
)


def create_app(
    service: Service, describe: Callable[[], dict[str, Any]], scale: scaling.Scale
) -> FastAPI:
    """`describe` gives the whole cluster's version and settings."""
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    if key := service.settings.api_key:
        app.add_middleware(ApiKeyMiddleware, key=key, open_paths=monitoring.OPEN_PATHS)
    app.include_router(_generating(service))
    app.include_router(_informing(service))

    def show() -> dict[str, Any]:
        return describe() | {"workers": monitoring.describe_workers(service)}

    app.include_router(monitoring.create_routes(service, show))
    app.include_router(scaling.create_routes(service, scale, show))
    return app


def _generating(service: Service) -> APIRouter:
    routes = APIRouter()

    def add(
        path: str,
        schema: type[SomeBody],
        take: Callable[[InputProcessor, SomeBody], ParsedRequest],
        reply_type: type[Reply],
    ) -> None:
        @routes.post(path)
        async def generate(http: Request) -> Response:
            service.dispatcher.limiter.check_room()  # before any work goes into the body
            parsed = await service.parse(http, schema, take)
            reply = reply_type(parsed, service.model.name, service.model.tokenizer)
            return ReplyResponse(reply, service.dispatcher)

        if reply_type is NativeReply:

            @routes.post(f"{path}/check")
            async def check(http: Request) -> Response:
                await service.parse(http, schema, take)
                return json_response({})

    add("/v1/completions", CompletionBody, InputProcessor.completion, CompletionReply)
    add("/v1/chat/completions", ChatBody, InputProcessor.chat, ChatReply)
    add("/internal/generate", NativeCompletionBody, InputProcessor.completion, NativeReply)
    add("/internal/chat", ChatBody, InputProcessor.chat, NativeReply)
    return routes


def _informing(service: Service) -> APIRouter:
    routes, created = APIRouter(), int(time.time())

    def card() -> dict[str, Any]:
        known = {"id": service.model.name, "object": "model", "created": created}
        return known | {"owned_by": "pdloop", "max_model_len": service.worker_info.max_model_len}

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return json_response(card())

    @routes.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return json_response(await service.read(http, TokenizeBody, service.encoder.tokenize))

    @routes.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return json_response(await service.read(http, DetokenizeBody, service.encoder.detokenize))

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(service.encoder.require_tokenizer(None).info)

    return routes


async def _explain(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case HTTPException():
            message = f"{error.detail}: {http.method} {http.scope['path']}"
            refusal = ApiError(error.status_code, message, headers=error.headers)
        case ClientDisconnect():
            refusal = ApiError(400, "the client left before its body was complete")
        case _:
            refusal = ApiError(500, "an internal error; the server's log has the details")
    return error_response(refusal)
