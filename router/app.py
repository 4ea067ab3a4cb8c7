"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router import metrics
from router.dispatcher import Dispatcher
from router.errors import ApiError
from router.fleet import Fleet, Worker
from router.intake import Intake
from router.replies import ChatReply, CompletionReply, Reply
from router.responses import ReplyResponse, json_response
from router.schemas import Body, ChatBody, CompletionBody
from router.settings import RouterSettings
from router.text import Tokenizer
from stage import api

SomeBody = TypeVar("SomeBody", bound=Body)


@dataclass(frozen=True)
class Service:
    """What the routes serve."""

    name: str
    version: str
    settings: RouterSettings
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    fleet: Fleet
    dispatcher: Dispatcher
    describe: Callable[[], dict[str, Any]]  # the whole cluster's settings

    async def generate(
        self,
        http: Request,
        schema: type[SomeBody],
        prepare: Callable[[Intake, SomeBody], api.Request],
        shape: type[Reply],
    ) -> Response:
        body = await asyncio.to_thread(schema.parse, await self._read(http))
        if body.model not in (None, self.name):
            message = f"the model {body.model!r} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        request = await asyncio.to_thread(prepare, self.intake(), body)
        prefixes = await asyncio.to_thread(api.prefix_hashes, request.prompt)

        @contextmanager
        def running() -> Iterator[Reply]:
            with self.dispatcher.run(request, prefixes) as generation:
                yield shape(generation, body, self.name, self.tokenizer)

        return ReplyResponse(running, body.stream)

    def intake(self) -> Intake:
        self.dispatcher.check_serving()
        model = self.fleet.tightest
        assert model is not None
        return Intake(
            self.tokenizer, self.eos_token_ids, model.vocab, model.max_model_len, model.limits
        )

    async def _read(self, http: Request) -> bytes:
        limit, body = self.settings.max_body_bytes, bytearray()
        async for part in http.stream():
            body += part
            if len(body) > limit:
                raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
        return bytes(body)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    created = int(time.time())
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await service.generate(http, CompletionBody, Intake.completion, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await service.generate(http, ChatBody, Intake.chat, ChatReply)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": service.name, "object": "model", "created": created, "owned_by": "pdloop"}
        model["max_model_len"] = service.intake().max_model_len
        return json_response({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        service.dispatcher.check_serving()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(service.dispatcher.metrics.render(), media_type=metrics.CONTENT_TYPE)

    @app.get("/cluster")
    async def cluster() -> Response:
        workers = [_describe(worker) for worker in service.fleet.workers.values()]
        return json_response(
            {"version": service.version, "settings": service.describe(), "workers": workers}
        )

    return app


def _describe(worker: Worker) -> dict[str, Any]:
    identity = {"id": worker.id, "role": worker.role, "pid": worker.pid, "state": worker.state}
    pages = worker.joined.pages if worker.joined else 0
    return identity | asdict(worker.load) | {"pages_total": pages}


async def _error_response(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case HTTPException():
            refusal = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        case ClientDisconnect():
            refusal = ApiError(400, "the client left before its body was complete")
        case _:
            refusal = ApiError(500, "an internal error; the server's log has the details")
    return json_response(refusal.body, refusal.status)
