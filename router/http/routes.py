"""The routes that generate text, list the model and expose its tokenizer."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from router.http.responses import ReplyResponse, json_response
from router.http.service import Service, SomeBody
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


def generation_routes(service: Service) -> APIRouter:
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


def model_routes(service: Service) -> APIRouter:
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
