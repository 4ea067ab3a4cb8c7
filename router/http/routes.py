"""The routes that generate text, keep responses, list the model and expose its tokenizer."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from router.errors import ApiError
from router.http.responses import ReplyResponse, json_response
from router.http.service import BodyT, ProcessFn, Service
from router.protocols.chat.body import ChatBody
from router.protocols.chat.reply import ChatReply
from router.protocols.completions.body import CompletionBody
from router.protocols.completions.reply import CompletionReply
from router.protocols.input_processor import InputProcessor
from router.protocols.messages.body import CountTokensBody, MessagesBody
from router.protocols.messages.reply import MessagesReply
from router.protocols.native import NativeChatBody, NativeCompletionBody, NativeReply
from router.protocols.reply import Reply
from router.protocols.responses.body import ResponsesBody
from router.protocols.responses.reply import ResponsesReply
from router.protocols.tokenizing import DetokenizeBody, TokenizeBody, Tokenizing
from router.text.conversation import Json
from router.text.prompt_cache import salt_of


def generation_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    def add(
        path: str, schema: type[BodyT], process: ProcessFn[BodyT], reply_type: Callable[..., Reply]
    ) -> None:
        @routes.post(path)
        async def generate(http: Request) -> Response:
            # Refuse before reading the body.
            service.dispatcher.limiter.check_room(http.state.tenant)
            http.state.parsed = parsed = await service.parse(http, schema, process)  # for the log
            name = parsed.generations[0].adapter_name or service.model.names[0]
            reply = reply_type(parsed, name, service.model.tokenizer)
            return ReplyResponse(reply, service.dispatcher, service.settings.sse_keep_alive_s)

        if reply_type is NativeReply:

            @routes.post(f"{path}/check")
            async def check(http: Request) -> Response:
                await service.parse(http, schema, process)
                return json_response({})

    add("/v1/completions", CompletionBody, InputProcessor.completion, CompletionReply)
    add("/v1/chat/completions", ChatBody, InputProcessor.chat, ChatReply)
    storing_reply = partial(ResponsesReply, store=service.stored_responses.add)
    add("/v1/responses", ResponsesBody, InputProcessor.chat, storing_reply)
    add("/v1/messages", MessagesBody, InputProcessor.chat, MessagesReply)
    add("/internal/generate", NativeCompletionBody, InputProcessor.completion, NativeReply)
    add("/internal/chat", NativeChatBody, InputProcessor.chat, NativeReply)
    return routes


def stored_response_routes(service: Service) -> APIRouter:
    routes, stored = APIRouter(), service.stored_responses

    @routes.get("/v1/responses/{id}")
    async def get_response(http: Request, id: str) -> Response:
        if http.query_params.get("stream", "false").lower() != "false":
            raise ApiError(400, "stream is not supported for a stored response", "stream")
        return Response(await stored.get(http.state.tenant, id), media_type="application/json")

    @routes.delete("/v1/responses/{id}")
    async def delete_response(http: Request, id: str) -> Response:
        await stored.delete(http.state.tenant, id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})

    return routes


def model_routes(service: Service) -> APIRouter:
    routes, created = APIRouter(), int(service.model.served_since)

    def model_card(name: str) -> Json:
        info = service.worker_info
        card = {"id": name, "object": "model", "created": created, "owned_by": "pdloop"}
        loops = {"loops": info.limits.loops, "has_exit_gate": info.limits.has_gate}
        card["weight_version"] = (serving := service.fleet.serving).weight_version
        if adapter := serving.adapters.get(name):
            card |= {"parent": service.model.names[0], "adapter_hash": f"{adapter:016x}"}
        return card | {"max_model_len": info.max_model_len} | loops

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(model_card, service.model_names))})

    @routes.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        service.check_name(model)
        return json_response(model_card(model))

    def add(path: str, schema: type[BodyT], method: Callable[[Tokenizing, BodyT], Json]) -> None:
        @routes.post(path)
        async def answer(http: Request) -> Response:
            salt = salt_of(service.settings.cache_owner(http.state.tenant), None)
            process = partial(method, Tokenizing(service.encoder(http.state.tenant), salt))
            return json_response(await service.read(http, schema, process))

    add("/tokenize", TokenizeBody, Tokenizing.tokenize)
    add("/v1/messages/count_tokens", CountTokensBody, Tokenizing.count)
    add("/detokenize", DetokenizeBody, Tokenizing.detokenize)

    @routes.get("/tokenizer_info")
    async def tokenizer_info(http: Request) -> Response:
        return json_response(service.encoder(http.state.tenant).require_tokenizer(None).info)

    return routes
