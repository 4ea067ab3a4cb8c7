"""Seeing requests through: placing them, trying again, and routing their outputs back."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from router.errors import ApiError
from router.fleet import Fleet
from router.ledger import Booking
from router.messages import Abort, Submit
from router.metrics import Metrics
from router.placement import Quote, Route
from router.settings import RouterSettings
from stage.api import Finish, Leg, Output, PromptReport, Request

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Generation:
    """A request's truth. Workers hold only attempts at it, each under an id of its own."""

    request: Request
    prefixes: Sequence[bytes]
    began: float = field(default_factory=time.monotonic)
    route: Route = field(init=False)
    booking: Booking = field(init=False)
    resumes: int = 0
    inbox: asyncio.Queue[Output | ApiError] = field(default_factory=asyncio.Queue)

    @property
    def attempt(self) -> str:
        return f"{self.request.id}.{self.resumes}"

    async def next(self) -> Output:
        """The next token. The last one carries the finish."""
        if isinstance(item := await self.inbox.get(), ApiError):
            raise item
        return item


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet = fleet
        self.metrics = Metrics(fleet)
        self._max_attempts = settings.max_attempts
        self._is_adaptive = settings.placement == "adaptive"
        self._attempts: dict[str, Generation] = {}
        fleet.on_output.append(self._deliver)
        fleet.on_loss.append(self._fail_streams_of)

    def check_serving(self) -> None:
        if not self._fleet.started.done():
            raise ApiError(503, "the cluster is still starting")
        if not self._fleet.ready:
            raise ApiError(503, "no worker is alive")

    @contextmanager
    def run(self, request: Request, prefixes: Sequence[bytes]) -> Iterator[Generation]:
        """Start a request, and abort it everywhere if it has not ended when the block does."""
        generation = Generation(request, prefixes)
        self._begin(generation)
        try:
            yield generation
        finally:
            if generation.attempt in self._attempts:
                self._fleet.send(generation.route.decode, Abort(generation.attempt))
                self._end(generation)

    def _begin(self, generation: Generation) -> None:
        """The decode worker alone is told, so nothing about the request can overtake it."""
        self.check_serving()
        now = time.monotonic()
        quote = Quote(generation.request, generation.prefixes, self._fleet.ready, now)
        route = generation.route = quote.cheapest(self._is_adaptive)
        booking = generation.booking = quote.booking(route)
        request = replace(generation.request, id=generation.attempt)
        if route.is_split:
            self._fleet.introduce(route.prefill, route.decode)
            request = replace(request, leg=Leg.IMPORT, source=route.prefill.id)
        self._fleet.send(route.decode, Submit([request]))
        self._attempts[request.id] = generation
        route.prefill.ledger.add_prompt(booking, now)
        route.decode.ledger.add_stream(booking)

    def _end(self, generation: Generation) -> None:
        del self._attempts[generation.attempt]
        generation.route.prefill.ledger.end_prompt(generation.booking, time.monotonic())
        generation.route.decode.ledger.end_stream(generation.booking)

    def _deliver(self, output: Output) -> None:
        if (generation := self._attempts.get(output.request_id)) is None:
            return  # from an attempt that is over
        if output.prompt:
            self._prompt_done(generation, output.prompt)
        generation.route.decode.ledger.count_token(generation.booking)
        if output.finish:
            self._end(generation)
        if output.finish is Finish.HANDOFF_FAILED:
            self._try_again(generation, output.error)
        elif output.finish is Finish.ERROR:
            generation.inbox.put_nowait(ApiError(500, output.error))
        else:
            generation.inbox.put_nowait(output)

    def _prompt_done(self, generation: Generation, report: PromptReport) -> None:
        now = time.monotonic()
        generation.route.prefill.ledger.end_prompt(generation.booking, now)
        self.metrics.first_token.observe(now - generation.began)
        if generation.route.is_split:
            self.metrics.handoff.observe(max(0.0, time.time() - report.computed_at))

    def _try_again(self, generation: Generation, reason: str) -> None:
        """A hand-off comes before the first token, so there is no output to take back."""
        log.warning("the hand-off of %s failed: %s", generation.attempt, reason)
        generation.resumes += 1
        if generation.resumes < self._max_attempts:
            self._begin(generation)
        else:
            message = f"the hand-off failed {generation.resumes} times, lastly because {reason}"
            generation.inbox.put_nowait(ApiError(503, message))

    def _fail_streams_of(self, name: str, reason: str) -> None:
        """Only its streams: imports from a lost worker are failed by their importers."""
        for generation in list(self._attempts.values()):
            if generation.route.decode.id == name:
                self._end(generation)
                generation.inbox.put_nowait(ApiError(503, f"the worker {name} is down: {reason}"))
