"""What the routes serve: one model, on one fleet."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request

from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError
from router.fleet.workers import Fleet
from router.http.body_reader import BodyReader
from router.messages import WorkerInfo
from router.protocols.input_processor import InputProcessor, ParsedRequest
from router.protocols.prompts import PromptEncoder
from router.protocols.schemas import Body
from router.settings import RouterSettings
from router.text.tokenizer import Tokenizer

SomeBody = TypeVar("SomeBody", bound=Body)
Made = TypeVar("Made")


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    defaults: Mapping[str, Any]  # for the fields of `SamplingFields`


class Service:
    def __init__(
        self, model: ServedModel, fleet: Fleet, dispatcher: Dispatcher, settings: RouterSettings
    ) -> None:
        self.model, self.fleet, self.dispatcher, self.settings = model, fleet, dispatcher, settings
        self.body_reader = BodyReader(settings)

    @property
    def worker_info(self) -> WorkerInfo:
        """What every worker can take."""
        self.dispatcher.check_accepting()
        assert self.fleet.worker_info is not None
        return self.fleet.worker_info

    @property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(
            self.model.tokenizer, self.worker_info.vocab, self.worker_info.max_model_len
        )

    async def parse(
        self,
        http: Request,
        schema: type[SomeBody],
        take: Callable[[InputProcessor, SomeBody], ParsedRequest],
    ) -> ParsedRequest:
        model, now = self.model, time.monotonic()
        processor = InputProcessor(
            self.encoder,
            model.eos_token_ids,
            model.defaults,
            self.worker_info.limits,
            self.settings,
            now,
        )
        return await self.read(http, schema, lambda body: take(processor, body))

    async def read(
        self, http: Request, schema: type[SomeBody], use: Callable[[SomeBody], Made]
    ) -> Made:
        """Parse a body and use it, both off the event loop."""

        def work(raw: bytearray) -> Made | ApiError:
            try:
                body = schema.parse(raw)
                self.check_name(body.model)
                return use(body)
            except ApiError as error:
                # Its frames would keep the parsed body alive until the next collection of cycles.
                error.__context__ = None
                return error.with_traceback(None)

        async with self.body_reader.read(http) as raw:
            made = await asyncio.to_thread(work, raw)
            raw.clear()
        if isinstance(made, ApiError):
            raise made
        return made

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.model.name:
            message = (
                f"the model {name[:200]!r} does not exist; this server has {self.model.name!r}"
            )
            raise ApiError(404, message, "model", "model_not_found")
