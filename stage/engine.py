"""The step loop. One class serves every role, since each request says where it starts and ends."""

from collections import deque
from itertools import count
from typing import Protocol

from stage.api import Finish, Leg, Output, Request, Token
from stage.connector import Connector, Event, Failed, Offered, Received, Released, Requested
from stage.scheduler.batch import Batch, Span
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import RequestStatus, Sequence, WorkKey

RUN_AHEAD = 2  # batches that may stay on the device while the next one is prepared


class Ticket(Protocol):
    """A submitted batch. A device finishes batches in the order of their submission."""

    def done(self) -> bool: ...

    def collect(self) -> list[Token | None]:
        """Wait for the batch. A coda gives each span's token, or None for non-finite logits."""


class Runner(Protocol):
    def submit(self, batch: Batch) -> Ticket: ...


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, connector: Connector, max_model_len: int
    ) -> None:
        self.scheduler = scheduler
        self.requests: dict[str, Sequence] = {}  # those not finished
        self.leases: dict[str, Sequence] = {}
        self.idle = True  # whether the last step left nothing to do until something arrives
        self._runner = runner
        self._connector = connector
        self._max_model_len = max_model_len
        self._in_flight: deque[tuple[Batch, Ticket]] = deque()
        self._outputs: list[Output] = []
        self._arrivals = count()

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise ValueError(f"request {request.id} is already running")
        self._enter(Sequence(request, next(self._arrivals)))

    def abort(self, request_id: str) -> None:
        if sequence := self.requests.get(request_id):
            self._finish(sequence, "the request was aborted")

    def step(self) -> list[Output]:
        for event in self._connector.poll():
            self._accept(event)
        for sequence in self.scheduler.admit():
            assert sequence.lease is not None
            self._connector.receive(sequence.lease, sequence.prompt_pages)
        if batch := self.scheduler.schedule():
            self._in_flight.append((batch, self._runner.submit(batch)))
        self.idle = not self._in_flight
        if self.idle and not self.leases:
            self._check_empty()
        self._collect(keep=RUN_AHEAD if batch else 0)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _enter(self, sequence: Sequence) -> None:
        request = sequence.request
        self.requests[request.id] = sequence
        if not request.prompt or request.params.max_tokens < 1:
            self._fail(sequence, Finish.ERROR, "a request needs a prompt and at least one output")
        elif sequence.prompt_len + request.params.max_tokens > self._max_model_len:
            self._fail(sequence, Finish.ERROR, f"more than {self._max_model_len} tokens never fit")
        elif request.leg is Leg.IMPORT:
            # It joins the queue at its first offer: until then it would only block others.
            sequence.lease = self._connector.open(request)
            self.leases[sequence.lease] = sequence
        else:
            self.scheduler.enqueue(sequence)

    def _accept(self, event: Event) -> None:
        if isinstance(event, Requested):
            sequence = Sequence(event.request, next(self._arrivals), lease=event.lease)
            self.leases[event.lease] = sequence
            self._enter(sequence)
            return
        sequence = self.leases[event.lease]
        if isinstance(event, Received | Released):
            del self.leases[event.lease]
            sequence.lease = None
        match event:
            case _ if sequence.status is RequestStatus.FINISHED:
                self.scheduler.release(sequence)
            case Offered():
                self.scheduler.enqueue(sequence)
            case Received():
                self.scheduler.enqueue_received(sequence)
            case Failed(reason=reason):
                self._fail(sequence, Finish.HANDOFF_FAILED, reason)
            case Released():
                self._finish(sequence)

    def _collect(self, keep: int) -> None:
        """Apply every batch that is done, and wait for more until only `keep` are in flight."""
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][1].done()):
            batch, ticket = self._in_flight.popleft()
            tokens = ticket.collect()
            for index, span in enumerate(batch.spans):
                sequence = span.sequence
                sequence.tickets -= 1
                if sequence.status is not RequestStatus.FINISHED:
                    if batch.work is WorkKey.DECODE_CODA:
                        self._emit(span, tokens[index])
                    elif sequence.lease is not None:
                        self._connector.offer(sequence.lease, sequence.pages, span.stop)
                self.scheduler.release(sequence)

    def _emit(self, span: Span, token: Token | None) -> None:
        sequence = span.sequence
        if token is None:
            self._fail(sequence, Finish.ERROR, "the model's logits are not finite")
            return
        finish = None
        if token.id in sequence.request.params.stop_token_ids:
            finish = Finish.STOP
        elif span.stop == sequence.final_len:
            finish = Finish.LENGTH
        self._outputs.append(Output(sequence.request.id, token, finish))
        if finish:
            self._finish(sequence)

    def _fail(self, sequence: Sequence, finish: Finish, reason: str) -> None:
        if sequence.request.leg is not Leg.EXPORT:  # an export answers to its importer alone
            self._outputs.append(Output(sequence.request.id, finish=finish, error=reason))
        self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: str = "") -> None:
        del self.requests[sequence.request.id]
        if sequence.lease is not None:
            self._connector.cancel(sequence.lease, reason)
        self.scheduler.finish(sequence)

    def _check_empty(self) -> None:
        """With nothing to run and nothing to wait for, whatever is left would stay for ever."""
        pages, slots = self.scheduler.pages.used, self.scheduler.slots.used
        if self.requests or pages or slots:
            raise RuntimeError(
                f"the engine is stuck with {len(self.requests)} requests, "
                f"{pages} pages and {slots} slots"
            )
