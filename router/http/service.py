"""The state that all routes share: one model, served by one fleet."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fastapi import Request

from router.counters import SharedCounters
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError, unknown_model
from router.fleet.workers import Fleet
from router.http.body_reader import BodyReader
from router.http.responses import wait_for_disconnect
from router.http.stored_responses import StoredResponses
from router.images.prompt import Hold, ImagePrompt, UnreadImagesError
from router.images.store import ImageStore
from router.messages import WorkerInfo
from router.protocols.bodies.json_text import limit_values
from router.protocols.bodies.schemas import Body, References
from router.protocols.input_processor import InputProcessor, ParsedRequest
from router.protocols.prompts import PromptEncoder
from router.settings import RouterSettings
from router.text.prompt_cache import PromptCache
from router.text.tokenizer import Tokenizer
from transport.link import Link

BodyT = TypeVar("BodyT", bound=Body)
ResultT = TypeVar("ResultT")
ProcessFn = Callable[[InputProcessor, BodyT], ParsedRequest]  # a method of `InputProcessor`


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # of the base
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    defaults: Mapping[str, Any]  # default values for the fields of `SamplingFields`
    # This takes a `GrammarSpec` and a tenant, and may raise `ApiError`.
    build_grammar: Callable[[bytes, str], Awaitable[str]]
    served_since: float  # when the cluster started, by the wall clock
    default_adapter: str = ""  # for requests that name no model

    @property
    def name(self) -> str:
        """The name that metrics give, and replies to requests that name no model."""
        return self.default_adapter or self.names[0]

    def adapter_for(self, name: str | None) -> str:
        return self.default_adapter if name is None else "" if name in self.names else name


@dataclass(frozen=True)
class _Incomplete:
    """A body waits for what it needs as bytes, which take far less memory than its parsed form."""

    raw: bytes
    needs: References | Callable[[Hold], Awaitable[None]]  # stored items, or its images to be read


class Service:
    def __init__(
        self,
        model: ServedModel,
        fleet: Fleet,
        dispatcher: Dispatcher,
        settings: RouterSettings,
        counters: SharedCounters,
        supervisor: Link,
    ) -> None:
        self.model, self.fleet, self.dispatcher, self.settings = model, fleet, dispatcher, settings
        self.body_reader, self.supervisor = BodyReader(settings, counters), supervisor
        self.stored_responses = StoredResponses(supervisor, settings)
        self._prompts = PromptCache(settings.prompt_cache_bytes)
        self._images: ImageStore | None = None

    @property
    def worker_info(self) -> WorkerInfo:
        """Return the info of the most limited worker, so that what fits it fits every worker."""
        self.dispatcher.check_accepting()
        assert self.fleet.worker_info is not None
        return self.fleet.worker_info

    def encoder(self, tenant: str) -> PromptEncoder:
        """Return a new encoder, for one request."""
        info, tokenizer, images = self.worker_info, self.model.tokenizer, None
        if info.vision and tokenizer:
            self._images = self._images or ImageStore(info.vision, self.settings)
            images = ImagePrompt(self._images, tokenizer, tenant)
        return PromptEncoder(tokenizer, info.vocab, info.max_model_len, self._prompts, images)

    async def parse(
        self, http: Request, schema: type[BodyT], process: ProcessFn[BodyT]
    ) -> ParsedRequest:
        processor = InputProcessor(
            encoder=self.encoder(http.state.tenant),
            eos_token_ids=self.model.eos_token_ids,
            defaults=self.model.defaults,
            limits=self.worker_info.limits,
            settings=self.settings,
            arrived=time.monotonic(),
            log_id=http.state.request_id,
            tenant=http.state.tenant,
            cache_epoch=self.fleet.cache_epoch,
            short_context=self.worker_info.short_context,
            keeps_snapshots=bool(self.worker_info.state_pages),
            serving=self.fleet.serving,
            adapter_for=self.model.adapter_for,
        )
        parsed = await self.read(http, schema, lambda body: process(processor, body))
        # The router holds these until the reply has ended.
        if held := sum(map(len, parsed.items_to_store or ())) + parsed.image_bytes:
            _when_request_ends(self.body_reader.hold(held, parsed.tenant))
        if parsed.grammar_spec:
            grammar = await self._wait_for_grammar(http, parsed, parsed.grammar_spec)
            for generation in parsed.generations:
                generation.request = replace(generation.request, grammar=grammar)
        return parsed

    async def read(
        self, http: Request, schema: type[BodyT], process: Callable[[BodyT], ResultT]
    ) -> ResultT:
        """Read a body with its stored items and its images, and process it off the event loop."""

        def parse_and_process(
            raw: bytes | bytearray, stored: list[bytes] | None = None
        ) -> ResultT | _Incomplete | ApiError:
            try:
                with limit_values(self.settings.max_body_values):
                    body = schema.parse(raw)
                    self.check_name(body.model)
                    if stored is not None:
                        body.expand(stored)
                    elif references := body.references():
                        return _Incomplete(bytes(raw), references)
                    return process(body)
            except UnreadImagesError as unread:
                return _Incomplete(bytes(raw), unread.read)
            except ApiError as error:
                # The traceback would keep the parsed body alive until the next garbage collection.
                error.__context__ = None
                return error.with_traceback(None)

        reader, stored = self.body_reader, None
        async with reader.read(http) as raw:
            result = await asyncio.to_thread(parse_and_process, raw)
        with reader.growing(http.state.tenant) as hold:
            if isinstance(result, _Incomplete):
                hold(size := len(result.raw))
            while isinstance(result, _Incomplete):
                if isinstance(needs := result.needs, References):
                    stored = await self.stored_responses.items(http.state.tenant, needs, size)
                    hold(fetched := sum(map(len, stored)))
                    size += fetched  # they count as if the body had sent them
                else:
                    reading = asyncio.ensure_future(needs(hold))
                    if reading not in await _race_with_disconnect(http, reading):
                        raise ApiError(499, "the client left before its images were read")
                    reading.result()
                async with reader.permit(size, http.state.tenant):
                    result = await asyncio.to_thread(parse_and_process, result.raw, stored)
        if isinstance(result, ApiError):
            raise result
        return result

    async def _wait_for_grammar(self, http: Request, parsed: ParsedRequest, spec: bytes) -> str:
        """Admit a request and build its grammar, unless its client leaves or the cluster stops.

        The request keeps its place until it runs, or else until its HTTP request has ended.
        """
        dispatcher, generations = self.dispatcher, parsed.generations
        outputs = dispatcher.admit(generations, is_streamed=parsed.stream)
        _when_request_ends(lambda: dispatcher.withdraw(generations))
        building = asyncio.ensure_future(self.model.build_grammar(spec, parsed.tenant))
        failing = asyncio.create_task(outputs.get())  # nothing runs yet, so only an error can come
        done = await _race_with_disconnect(http, building, failing)
        if failing in done:
            failing.result()
        if building in done:
            return building.result()
        dispatcher.end(generations)
        raise ApiError(499, "the client left before its grammar was built")

    @property
    def model_names(self) -> list[str]:
        """The names of the base and of the adapters. The one that is the default comes first."""
        names = [*self.model.names, *self.fleet.serving.adapters]
        return sorted(names, key=lambda name: name != self.model.name)

    def check_name(self, name: str | None) -> None:
        if not (name is None or name in self.model.names or name in self.fleet.serving.adapters):
            raise unknown_model(name, self.model_names)


async def _race_with_disconnect(
    http: Request, *given: asyncio.Future[Any]
) -> set[asyncio.Future[Any]]:
    """Wait until a task ends or the client leaves. Return those that ended, and cancel the rest."""
    tasks = *given, asyncio.create_task(wait_for_disconnect(http.receive))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return done


def _when_request_ends(callback: Callable[[], None]) -> None:
    handler = asyncio.current_task()
    assert handler is not None
    handler.add_done_callback(lambda _: callback())
