"""A router's process, which the supervisor starts with a `RouterSpec`."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path

import uvloop

from pd.grammars.builder_pool import BuilderSpec
from pd.grammars.builders import GrammarBuilders
from pd.host.child import receive_spec
from pd.logs import set_up_logging
from pd.router.spec import RouterSpec
from pd.worker.messages import HEARTBEAT_INTERVAL_S
from router import supervision
from router.app import create_app, create_loading_app
from router.counters import SharedCounters
from router.dispatch.dispatcher import Dispatcher
from router.fleet.workers import Fleet
from router.http.listener import Listener
from router.http.server import HttpServer
from router.http.service import ServedModel, Service
from router.monitoring.monitor import Monitor
from router.monitoring.request_log import RequestLog
from router.protocols.bodies.generation_body import SamplingFields
from router.supervision import Assignment
from router.text.tokenizer import TemplateOptions, Tokenizer
from stage.api import SetupError
from transport.link import Link
from transport.rpc import RpcReply


class RouterLoop:
    """This loop connects the parts of a router with each other, and with the supervisor."""

    def __init__(self, spec: RouterSpec, link: Link) -> None:
        self._spec, self._link = spec, link
        self._counters = SharedCounters(spec.counters, spec.slot, spec.settings.weights)
        self._assignment, self._request_log = asyncio.Future[Assignment](), RequestLog()
        self._is_updated = asyncio.Event()

    async def run(self) -> None:
        spec, link, request_log = self._spec, self._link, self._request_log
        settings = spec.settings
        serving = asyncio.create_task(link.serve(self._handle, self._answer))
        try:
            listener = Listener(settings, spec.listener)
            self._http = HttpServer(listener, settings, request_log.record_refusal, self._counters)
            if spec.is_first:  # a later one leaves connections to the others, or in the queue
                self._http.serve(create_loading_app(settings, request_log))
            assignment = await self._assignment
            model = await asyncio.to_thread(self._load_model, assignment)
            close_tracer = await asyncio.to_thread(self._start_tracing, model)
        except SetupError as error:
            link.send(supervision.FatalError(str(error)))
            await serving
        else:
            await self._serve(model, assignment, until=serving)
            await self._http.stop()
            close_tracer()

    async def _serve(
        self, model: ServedModel, assignment: Assignment, until: asyncio.Task[None]
    ) -> None:
        spec, link, request_log = self._spec, self._link, self._request_log
        self._fleet = fleet = Fleet(spec.name, assignment.keys, link.send, spec.routers > 1)
        self._dispatcher = dispatcher = Dispatcher(fleet, spec.settings, self._counters)
        service = Service(model, fleet, dispatcher, spec.settings, self._counters, link)
        self._monitor = Monitor(service, request_log)
        self._app = create_app(service, request_log, self._monitor)
        # Collect rarely and skip the libraries: a walk stalls streams, and tokens make no cycles.
        gc.freeze()
        gc.set_threshold(10_000, 10, 1)
        tokenizer = model.tokenizer
        summary = tokenizer.chats.summary if tokenizer and tokenizer.template.source else ""
        link.send(supervision.TextLoaded(summary))
        tasks = [asyncio.create_task(each) for each in (self._accept(), self._monitor.watch())]
        while not until.done():
            self._send_heartbeat()
            await asyncio.wait([until], timeout=HEARTBEAT_INTERVAL_S)
        for task in tasks:
            task.cancel()
        dispatcher.stop()  # first, so that streams get their error before the server stops
        fleet.close()

    async def _accept(self) -> None:
        """A request with an old epoch bypasses the caches, so a later router first learns them."""
        await self._is_updated.wait()
        await self._fleet.wait_for_caches()
        self._http.serve(self._app)

    def _load_model(self, given: Assignment) -> ServedModel:
        settings = self._spec.settings
        options = TemplateOptions(
            given.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        tokenizer = Tokenizer.load(
            Path(given.folder), optional=given.may_lack_tokenizer, options=options
        )
        grammars = GrammarBuilders(BuilderSpec(given.folder, settings.grammar_timeout_s))
        eos = given.eos_token_ids
        if tokenizer and (given.default_adapter or not eos):  # an adapter may have its own
            eos |= tokenizer.eos
        return ServedModel(
            names=given.names,
            eos_token_ids=eos,
            defaults=SamplingFields.defaults(given.generation_config),
            tokenizer=tokenizer,
            build_grammar=grammars.build,
            served_since=self._spec.began,
            default_adapter=given.default_adapter,
        )

    def _start_tracing(self, model: ServedModel) -> Callable[[], None]:
        """Return what sends the last spans."""
        if not (endpoint := self._spec.settings.otlp_traces_endpoint):
            return lambda: None
        try:
            from router.monitoring.tracing import Tracer
        except ImportError:
            problem = "--otlp-traces-endpoint needs OpenTelemetry"
            raise SetupError(f"{problem}; install it with pip install 'pdloop[otel]'") from None
        tracer = Tracer(endpoint, model.names[0])
        self._request_log.trace = tracer.record
        return tracer.close

    def _send_heartbeat(self) -> None:
        self._link.send(self._monitor.heartbeat())
        self._fleet.check_links()

    def _handle(self, message: object) -> None:
        match message:
            case Assignment():
                self._assignment.set_result(message)
            case supervision.ClusterUpdate():
                self._dispatcher.is_draining = message.is_draining
                self._fleet.apply(message)
                self._is_updated.set()
                if self._spec.is_first:  # it accepts already, and must be ready with the cluster
                    self._http.serve(self._app)
            case supervision.LoadUpdate():
                self._fleet.apply_load(message)

    async def _answer(self, question: object) -> RpcReply:
        match question:
            case supervision.GetActivity(records):
                self._send_heartbeat()
                return self._monitor.own_activity(records)
            case supervision.WaitUntilIdle():
                await self._dispatcher.wait_until_idle()
            case supervision.WaitUntilPaused():
                await self._dispatcher.wait_until_paused()
            case supervision.WaitUntilUnused(adapter):
                await self._dispatcher.wait_until_unused(adapter)
        return supervision.Done()


def main() -> None:
    spec = receive_spec(RouterSpec)
    set_up_logging(spec.logs)

    async def run() -> None:
        link = await Link.open(socket.socket(fileno=os.dup(0)), supervision.CODEC)
        await RouterLoop(spec, link).run()
        logging.shutdown()
        os._exit(0)  # the supervisor need not wait for threads, or for the libraries to unload

    uvloop.run(run())


if __name__ == "__main__":
    main()
