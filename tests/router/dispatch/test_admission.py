"""What a request counts against before it runs and until it is sent, with scripted workers."""

import asyncio
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from router.counters import Resource
from router.dispatch import admission_limiter, dispatcher
from router.errors import ApiError
from router.http.service import Service
from stage.api import FinishReason, SamplingParams
from tests.support.serving.scripted import INFO, REQUEST, eventually, make

NUMBERS = count()


def choices(n, **params):
    generations = [make(f"r{next(NUMBERS)}") for _ in range(n)]
    for each in generations:
        each.request = replace(each.request, params=SamplingParams(**params))
    return generations


def refusal(stand, generations):
    with pytest.raises(ApiError, match="log-probs") as caught:
        stand.dispatcher.admit(generations, is_streamed=False)
    return caught.value.status


def test_the_logprobs_of_a_reply_that_is_not_streamed_are_reserved_until_it_is_sent(run):
    @partial(run, max_prompt_logprobs=4200)
    async def _(stand):
        await stand.join("w")
        sized = partial(choices, max_tokens=100, logprobs=20)
        assert refusal(stand, sized(3)) == 400
        with stand.dispatcher.run(sized(2), is_streamed=False), stand.dispatcher.run(sized(3)):
            assert refusal(stand, sized(1)) == 429
            with stand.dispatcher.run(choices(50, max_tokens=100), is_streamed=False):
                assert stand.counters.total(Resource.LOGPROBS) == 4200
        assert stand.counters.total(Resource.LOGPROBS) == 0


def test_a_reply_that_only_the_context_limits_does_not_reserve_all_of_that(run, monkeypatch):
    monkeypatch.setattr(admission_limiter, "_OPEN_ENDED_TOKENS", 10)

    @run
    async def _(stand):
        await stand.join("w")
        room = INFO.max_model_len - len(REQUEST.prompt)
        with stand.dispatcher.run(choices(1, max_tokens=room, logprobs=1), is_streamed=False):
            assert stand.counters.total(Resource.LOGPROBS) == 20


@pytest.mark.parametrize(("lengths", "status"), [([11, 1], 400), ([9, 6, 6], 429)])
def test_replies_count_as_they_grow_and_one_that_holds_too_much_ends(
    run, monkeypatch, lengths, status
):
    monkeypatch.setattr(dispatcher, "_RECOUNT_S", 0.001)

    @partial(run, max_prompt_logprobs=10)
    async def _(stand):
        await stand.join("w")
        generations = choices(len(lengths), max_tokens=100)
        queues = [stand.dispatcher.admit([each], is_streamed=False) for each in generations]
        for each, length in zip(generations, lengths, strict=True):
            each.tokens += [5] * length
        await eventually(lambda: any(queue.unread for queue in queues))
        assert [error.status for queue in queues for error in queue.unread] == [status]
        for each in generations:
            stand.dispatcher.end([each])
        assert stand.counters.total(Resource.LOGPROBS) == 0


class GrammarWaiter:
    """A request that waits for its grammar, and then runs until it is answered."""

    def __init__(self, stand):
        self.generation, self._dispatcher = make(), stand.dispatcher
        self.grammar, self.message = asyncio.Future(), asyncio.Future()
        model = SimpleNamespace(build_grammar=lambda *_: self.grammar)
        self._service = Service(
            model, stand.fleet, stand.dispatcher, stand.settings, stand.counters, None
        )
        self.task = asyncio.create_task(self._handle())

    async def _handle(self):
        parsed = SimpleNamespace(generations=[self.generation], stream=False, tenant="")
        http = SimpleNamespace(receive=lambda: self.message)
        await self._service._wait_for_grammar(http, parsed, b"spec")
        with self._dispatcher.run(parsed.generations) as outputs:
            return (await outputs.get()).token.id

    async def status(self):
        with pytest.raises(ApiError) as caught:
            await self.task
        return caught.value.status


def test_a_request_that_waits_for_its_grammar_is_counted_and_a_drain_serves_it(run):
    @partial(run, max_waiting=1)
    async def _(stand):
        worker = await stand.join("w")
        first = GrammarWaiter(stand)
        assert await GrammarWaiter(stand).status() == 429
        assert len(stand.dispatcher.limiter) == len(stand.dispatcher.unfinished) == 1
        stand.dispatcher.is_draining = True
        drained = asyncio.create_task(stand.dispatcher.wait_until_idle())
        first.grammar.set_result("a grammar")
        request = await worker.next_request()
        assert not drained.done()
        worker.answer(request, 5, FinishReason.LENGTH)
        assert await first.task == 5
        await drained


@pytest.mark.parametrize("status", [400, 499, 503])
def test_a_refusal_a_client_that_leaves_or_a_stop_ends_the_wait_for_a_grammar(run, status):
    @run
    async def _(stand):
        await stand.join("w")
        waiter = GrammarWaiter(stand)
        await eventually(lambda: stand.dispatcher.unfinished)
        {
            400: lambda: waiter.grammar.set_exception(ApiError(400, "a bad schema")),
            499: lambda: waiter.message.set_result({"type": "http.disconnect"}),
            503: stand.dispatcher.stop,
        }[status]()
        assert await waiter.status() == status
        assert waiter.grammar.cancelled() == (status != 400)
        await stand.dispatcher.wait_until_idle()
