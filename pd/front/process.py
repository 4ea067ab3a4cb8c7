"""A router's process: `python -m pd.front.process`, with its spec on standard input."""

import asyncio
import gc
import logging
import os
import socket
import sys
from pathlib import Path

import msgspec
import uvloop

from pd.front.spec import RouterSpec
from pd.grammars.builders import GrammarBuilders
from pd.host.lifetime import die_with_parent
from pd.logs import set_up_logging
from pd.worker.messages import HEARTBEAT_INTERVAL_S
from router import supervision
from router.app import create_app
from router.dispatch.dispatcher import Dispatcher
from router.fleet.workers import Fleet
from router.front import Front
from router.http.listener import Listener
from router.http.service import ServedModel, Service
from router.monitoring.monitor import Monitor
from router.protocols.generation_body import SamplingFields
from router.supervision import Assignment
from router.text.tokenizer import ChatOptions, Tokenizer
from router.usage import Usage
from stage.api import SetupError
from transport.link import Link


class RouterLoop:
    """Connects the parts of a router with each other, and with the supervisor."""

    def __init__(self, spec: RouterSpec, link: Link) -> None:
        self._spec, self._link, self._usage = spec, link, Usage(spec.usage, spec.slot)
        self._assignment = asyncio.Future[Assignment]()

    async def run(self) -> None:
        spec, link = self._spec, self._link
        serving = asyncio.create_task(link.serve(self._handle, self._answer))
        try:
            self._front = Front(spec.settings, Listener(spec.settings, spec.listener), self._usage)
            if spec.is_first:  # a later one leaves connections to the others, or in the queue
                self._front.start()
            assignment = await self._assignment
            model = await asyncio.to_thread(self._load_model, assignment)
        except SetupError as error:
            link.send(supervision.CannotStart(str(error)))
            await serving
        else:
            await self._serve(model, assignment, until=serving)
            await self._front.stop()

    async def _serve(
        self, model: ServedModel, assignment: Assignment, until: asyncio.Task[None]
    ) -> None:
        spec, link, request_log = self._spec, self._link, self._front.request_log
        self._fleet = fleet = Fleet(spec.name, assignment.keys, link.send, spec.routers > 1)
        self._dispatcher = dispatcher = Dispatcher(fleet, spec.settings, self._usage)
        service = Service(model, fleet, dispatcher, spec.settings, self._usage, link)
        self._monitor = Monitor(service, request_log)
        self._app = create_app(service, request_log, self._monitor)
        # Collect rarely and skip the libraries: a walk stalls streams, and tokens make no cycles.
        gc.freeze()
        gc.set_threshold(10_000)
        chats = (
            model.tokenizer.chats if model.tokenizer and model.tokenizer.template.source else None
        )
        link.send(supervision.Loaded(chats.summary if chats else ""))
        while not until.done():
            self._beat()
            await asyncio.wait([until], timeout=HEARTBEAT_INTERVAL_S)
        dispatcher.stop()  # first, so that streams get their error before the server stops
        fleet.close()

    def _load_model(self, given: Assignment) -> ServedModel:
        settings = self._spec.settings
        options = ChatOptions(
            given.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        tokenizer = Tokenizer.load(
            Path(given.folder), optional=given.may_lack_tokenizer, options=options
        )
        return ServedModel(
            names=settings.served_model_names or (given.model,),
            eos_token_ids=given.eos_token_ids or (tokenizer.eos if tokenizer else frozenset()),
            defaults=SamplingFields.defaults(given.generation_config),
            tokenizer=tokenizer,
            build_grammar=GrammarBuilders(Path(given.folder), settings.grammar_timeout_s).build,
            served_since=self._spec.began,
        )

    def _beat(self) -> None:
        self._link.send(self._monitor.beat())
        self._fleet.check_links()

    def _handle(self, message: object) -> None:
        match message:
            case Assignment():
                self._assignment.set_result(message)
            case supervision.ClusterUpdate():
                self._dispatcher.is_draining = message.is_draining
                self._fleet.apply(message)
                self._front.start(self._app)
            case supervision.LoadUpdate():
                self._fleet.apply_load(message)
            case supervision.Stop():
                self._link.close()

    async def _answer(self, question: object) -> object:
        if isinstance(question, supervision.Survey):
            self._beat()
            return self._monitor.own_activity(question.records)
        if isinstance(question, supervision.WaitUntilIdle):
            await self._dispatcher.wait_until_idle()
        return supervision.Done()


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.read(), type=RouterSpec)
    die_with_parent(spec.supervisor)
    set_up_logging(spec.logs)

    async def run() -> None:
        link = await Link.open(socket.socket(fileno=spec.link), supervision.CODEC)
        await RouterLoop(spec, link).run()
        logging.shutdown()
        os._exit(0)  # the supervisor need not wait for threads, or for the libraries to unload

    uvloop.run(run())


if __name__ == "__main__":
    main()
