"""Sending a workload, in a closed loop or at set times."""

import asyncio
import random
import resource
import signal
import threading
import time
from collections.abc import Coroutine
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import accumulate, pairwise

import msgspec
import uvloop

from pdloop import checks
from pdloop.bench.completions import complete, encode, first_model
from pdloop.bench.progress import RunProgress
from pdloop.bench.result import Failure, Record, Result, Settings, TurnRecord
from pdloop.bench.stream import StreamedReply
from pdloop.bench.summary import summarise
from pdloop.bench.transcript import Transcript
from pdloop.bench.workload import Workload, WorkloadRequest
from pdloop.client.address import base_url, clean_key
from pdloop.client.http import HttpClient
from stage.api import SetupError

_NOT_SENT = Failure("an earlier turn failed")


def run(
    url: str,
    workload: Workload,
    *,
    clients: int | None = None,
    rate: float | None = None,
    speed: float | None = None,
    model: str | None = None,
    api_key: str | None = None,
    max_ttft_ms: float | None = None,
    max_gap_ms: float | None = None,
    timeout: float = 600,
    label: str | None = None,
    progress: bool = False,
) -> Result:
    """Run a workload. A client or an arrival is one request, or one whole conversation.

    With no pace given, a trace keeps its times, a fixed shape has one client, and conversations
    all begin at once.

    Ctrl-C ends the run and returns what finished; `summary.unfinished` counts the rest.
    """
    if len(paces := checks.flags_given(clients=clients, rate=rate, speed=speed)) > 1:
        raise SetupError(f"{' and '.join(paces)} each set when requests are sent; give only one")
    checks.at_least(1, clients=clients)
    checks.positive(rate=rate, speed=speed, timeout=timeout)
    checks.positive(max_ttft_ms=max_ttft_ms, max_gap_ms=max_gap_ms)
    if speed and not workload.source.trace:
        raise SetupError("--speed needs --trace")
    if conversations := workload.source.conversations:
        if speed:
            raise SetupError("--speed does not go with conversations, whose pauses --shrink sets")
        clients = clients if paces else len(conversations)
    elif not paces:
        clients, speed = (None, 1) if workload.source.trace else (1, None)
    root = base_url(url)

    async def measure() -> Result:
        async with aclosing(HttpClient(root, clean_key(api_key), timeout, is_timed=True)) as client:
            settings = Settings(
                url=root,
                model=model or await first_model(client),
                workload=workload.source,
                clients=clients,
                rate=rate,
                speed=speed,
                max_ttft_ms=max_ttft_ms,
                max_gap_ms=max_gap_ms,
                timeout_s=timeout,
            )
            started = datetime.now(UTC).isoformat(timespec="seconds")
            with RunProgress(len(workload.requests), progress) as shown:
                records = await _Run(client, workload, settings, shown).records()
        return Result(
            label=label or root,
            started=started,
            settings=settings,
            summary=summarise(records, settings),
            requests=records,
        )

    _allow_many_connections()
    return uvloop.run(measure())


def arrivals(workload: Workload, settings: Settings) -> list[float]:
    """Return when each request or conversation is due, in seconds from the start."""
    firsts = [workload.requests[chain.start] for chain in workload.chains()]
    if settings.rate:
        draw = random.Random(workload.source.seed).expovariate
        return list(accumulate((draw(settings.rate) for _ in firsts[1:]), initial=0.0))
    return [request.time_s / (settings.speed or 1) for request in firsts]


class _Run:
    def __init__(
        self, client: HttpClient, workload: Workload, settings: Settings, progress: RunProgress
    ) -> None:
        self._client = client
        self._workload = workload
        self._clients = settings.clients
        self._model = settings.model
        self._progress = progress
        self._chains = workload.chains()
        self._bodies = [encode(each, settings.model) for each in workload.requests if not each.turn]
        self._schedule = sorted((due, n) for n, due in enumerate(arrivals(workload, settings)))
        self._records: list[Record] = []
        self._origin = time.perf_counter()

    async def records(self) -> list[Record]:
        await _until_ctrl_c(self._closed_loop(self._clients) if self._clients else self._timed())
        return sorted(self._records, key=lambda record: record.index)

    async def _closed_loop(self, clients: int) -> None:
        waiting = iter(range(len(self._chains)))

        async def one_client() -> None:
            for chain in waiting:
                await self._begin(chain, time.perf_counter())

        async with asyncio.TaskGroup() as group:
            for _ in range(min(clients, len(self._chains))):
                group.create_task(one_client())

    async def _timed(self) -> None:
        async with asyncio.TaskGroup() as group:
            for due_s, chain in self._schedule:
                await _sleep_until(due := self._origin + due_s)
                group.create_task(self._begin(chain, due))

    async def _begin(self, chain: int, start: float) -> None:
        if self._workload.source.conversations:
            await self._converse(chain, start)
        else:
            request = self._workload.requests[chain]
            self._add(self._record(chain, request, start, *await self._send(self._bodies[chain])))

    async def _converse(self, conversation: int, start: float) -> None:
        """Send a conversation's turns. Those after a failed one fail too, for want of its reply."""
        indices, requests = self._chains[conversation], self._workload.requests
        turns = [turn for index in indices if (turn := requests[index].turn)]
        transcript, ended = Transcript(turns), start
        for index, turn in zip(indices, turns, strict=True):
            prompt, ideal_tokens = transcript.next_prompt(turn, requests[index].prompt)
            request = replace(requests[index], prompt=prompt)
            body = encode(request, self._model)
            if turn.number:
                await _sleep_until(ended + turn.pause_s)
                start = time.perf_counter()
            stream, failure = await self._send(body)
            record, reply = self._record(index, request, start, stream, failure), stream.token_ids()
            ended = self._origin + record.end_s
            about = TurnRecord(
                conversation=conversation,
                number=turn.number,
                ideal_tokens=ideal_tokens,
                has_token_ids=reply is not None,
            )
            self._add(msgspec.structs.replace(record, turn=about))
            if failure:
                self._give_up(range(index + 1, indices.stop))
                return
            transcript.add(turn, prompt, reply, record.output_tokens)

    def _give_up(self, indices: range) -> None:
        for index in indices:
            self._progress.sent()
            request, now = self._workload.requests[index], time.perf_counter()
            self._add(self._record(index, request, now, StreamedReply(), _NOT_SENT))

    async def _send(self, body: bytes) -> tuple[StreamedReply, Failure | None]:
        self._progress.sent()
        stream = StreamedReply()
        return stream, await complete(self._client, body, stream)

    def _record(
        self,
        index: int,
        request: WorkloadRequest,
        start: float,
        stream: StreamedReply,
        failure: Failure | None,
    ) -> Record:
        end, times = time.perf_counter(), stream.token_times(request.output_len)
        return Record(
            index=index,
            input_len=len(request.prompt),
            output_len=request.output_len,
            start_s=round(start - self._origin, 6),
            end_s=round(end - self._origin, 6),
            ttft_ms=_ms(times[0] - start) if times else None,
            gaps_ms=[_ms(later - earlier) for earlier, later in pairwise(times)],
            output_tokens=len(times) if stream.output_tokens is None else stream.output_tokens,
            has_usage=stream.output_tokens is not None,
            cached_tokens=stream.cached_tokens,
            failure=failure,
        )

    def _add(self, record: Record) -> None:
        self._records.append(record)
        self._progress.ended(failed=record.failure is not None)


async def _sleep_until(due: float) -> None:
    # Timers count whole milliseconds and may wake early.
    while (early := due - time.perf_counter()) > 0:
        await asyncio.sleep(max(early, 0.001))


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


async def _until_ctrl_c(work: Coroutine[None, None, None]) -> None:
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()
    with ExitStack() as cleanup, suppress(asyncio.CancelledError):
        if threading.current_thread() is threading.main_thread():
            old = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
            cleanup.callback(signal.signal, signal.SIGINT, old)
        await task


def _allow_many_connections() -> None:
    """Raise the limit on open files, since a server that falls behind soon holds over 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # some systems refuse their own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
