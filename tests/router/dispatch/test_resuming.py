"""What the router does about each fault, against scripted workers."""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from router.errors import ApiError
from router.fleet.workers import Role, State
from router.messages import ROUTER, Abort, Beat, Submit
from stage.api import Finish, Leg
from tests.support.scripted import JOIN, eventually, make


async def tokens(inbox, count):
    return [(await inbox.get()).token.id for _ in range(count)]


def test_a_lost_workers_stream_goes_on_from_its_outputs_and_its_late_words_do_no_harm(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        prefill = stand.workers[0]
        with stand.run() as inbox:
            first = await decode.next_request()
            decode.answer(first, 5)
            decode.answer(first, 6)
            assert await tokens(inbox, 2) == [5, 6]
            stand.fleet.lose("d", "a test")
            second = await prefill.next_request()
            assert (second.leg, second.outputs, second.depths) == (Leg.WHOLE, (5, 6), (2, 3))
            decode.answer(first, 99)
            decode.answer(second, 99)
            decode.channel.send(ROUTER, JOIN)
            await asyncio.sleep(0.05)
            prefill.answer(second, 7, Finish.LENGTH)
            assert await tokens(inbox, 1) == [7]
            assert inbox.generations[0].resumes == stand.dispatcher.resumes == 1
            assert stand.fleet.workers["d"].state is State.DOWN


def test_a_lost_prefill_worker_costs_only_the_requests_that_still_need_it(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        with stand.run("streaming") as inbox, stand.run("waiting"):
            decode.answer(await decode.next_request(), 5)
            waiting = await decode.next_request()
            await inbox.get()
            stand.fleet.lose("p", "a test")
            assert await decode.expect(Abort) == Abort(waiting.id)
            assert (await decode.next_request()).id == "waiting.1"
            assert stand.dispatcher.resumes == 1


def test_a_failed_link_is_avoided_then_tried_by_one_request_and_then_used_again(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        stand.fleet.workers["p"].lends = True  # so that whole requests go to decode
        avoided = stand.fleet.workers["d"].avoided
        with ExitStack() as clients:

            async def place(name):
                return clients.enter_context(stand.run(name)), await decode.next_request()

            _, first = await place("a")
            decode.answer(first, finish=Finish.HANDOFF_FAILED)
            assert (await decode.next_request()).leg is (await place("b"))[1].leg is Leg.WHOLE
            avoided["p"] = 0
            (inbox, probe), (_, beside) = await place("c"), await place("d")
            assert (probe.leg, beside.leg) == (Leg.IMPORT, Leg.WHOLE)
            decode.answer(probe, 5)
            await inbox.get()
            assert [(await place(name))[1].leg for name in "ef"] == [Leg.IMPORT] * 2
            assert stand.dispatcher.failed_handoffs == stand.dispatcher.resumes == 1


def test_a_request_whose_handoffs_keep_failing_runs_whole(run):
    @partial(run, avoid_link_s=0)
    async def _(stand):
        decode = await stand.pair()
        stand.fleet.workers["p"].lends = True
        with stand.run():
            for _ in range(2):
                request = await decode.next_request()
                assert request.leg is Leg.IMPORT
                decode.answer(request, finish=Finish.HANDOFF_FAILED)
            assert (await decode.next_request()).leg is Leg.WHOLE


def test_a_request_that_kills_workers_gets_a_500_and_its_batch_mates_do_not(run):
    @run
    async def _(stand):
        worker = await stand.join("w0")
        with ExitStack() as clients:
            inboxes = {name: clients.enter_context(stand.run(name)) for name in ("a", "bad", "z")}
            stand.fleet.lose("w0", "a test")
            worker = await stand.join("w1")
            for name in ("a.1", "bad.1", "bad.2", "z.1"):  # one at a time
                request = await worker.next_request()
                assert request.id == name
                if name.startswith("bad"):
                    stand.fleet.lose(worker.name, "it crashed")
                    worker = await stand.join(f"after {name}")
                else:
                    worker.answer(request, 5, Finish.LENGTH)
            assert await tokens(inboxes["a"], 1) == await tokens(inboxes["z"], 1) == [5]
            with pytest.raises(ApiError, match=r"3 workers in a row .* it crashed") as caught:
                await inboxes["bad"].get()
            assert caught.value.status == 500


def test_with_more_workers_than_tries_the_rest_keep_serving_and_a_last_chance_runs_alone(run):
    @run
    async def _(stand):
        workers = {name: stand.add(name, Role.BOTH) for name in "wxyz"}
        await stand.fleet.started
        with stand.run("bad") as inbox:
            (bad,) = inbox.generations
            for attempt in range(3):
                await eventually(lambda attempt=attempt: bad.attempts > attempt)
                with stand.dispatcher.run(others := [make(f"n{n}") for n in range(8)]):
                    assert any(each.route == bad.route for each in others) == (attempt < 2)
                stand.fleet.lose(workers.pop(bad.route.decode.id).name, "it crashed")
            with pytest.raises(ApiError, match="3 workers in a row"):
                await inbox.get()
        with stand.run() as inbox:
            assert [inbox.generations[0].route.decode.id] == list(workers)


def test_a_suspect_is_not_tried_on_a_worker_that_may_have_failed_too(run):
    @run
    async def _(stand):
        await stand.join("lost")
        with stand.run() as inbox:
            (await stand.join("frozen")).is_frozen = True
            stand.fleet.lose("lost", "a test")
            assert (await (await stand.join("well")).next_request()).id == "r.1"
            assert inbox.generations[0].crashes == 1


def test_a_suspect_that_its_priority_keeps_waiting_holds_up_no_higher_one(run):
    @run
    async def _(stand):
        await stand.join("w0")
        low = make("low")
        low.request = replace(low.request, priority=10)
        with stand.dispatcher.run([low]), stand.run("usual"):
            stand.fleet.lose("w0", "a test")
            assert (await (await stand.join("w1")).next_request()).id == "usual.1"


def test_the_other_choices_of_a_request_that_kills_workers_get_no_turn(run):
    @run
    async def _(stand):
        await stand.join("w0")
        with stand.dispatcher.run([make("a"), make("b")]):
            for number in range(3):
                stand.fleet.lose(f"w{number}", "it crashed")
                await stand.join(f"w{number + 1}")
            assert not stand.dispatcher.open


def test_a_stream_that_keeps_making_tokens_outlives_any_number_of_workers(run):
    @run
    async def _(stand):
        worker = await stand.join("w0")
        with stand.run() as inbox:
            for token in range(1, 9):
                worker.answer(await worker.next_request(), token)
                assert await tokens(inbox, 1) == [token]
                stand.fleet.lose(worker.name, "a test")
                worker = await stand.join(f"w{token}")


def test_with_nobody_alive_requests_wait_and_then_get_a_503(run):
    @partial(run, worker_wait_s=0.05)
    async def _(stand):
        await stand.join("w")
        with stand.run("old") as old:
            stand.fleet.lose("w", "a test")
            await asyncio.sleep(0.04)
            arrived = time.monotonic()
            with stand.run("new") as new:
                for inbox in (old, new):
                    with pytest.raises(ApiError, match="no worker is alive") as caught:
                        await inbox.get()
                    assert caught.value.status == 503
                assert time.monotonic() - arrived >= 0.05  # each has a wait of its own


def test_a_silent_worker_is_given_up_and_one_that_beats_is_not(run):
    @partial(run, worker_timeout_s=1)
    async def _(stand):
        decode = await stand.pair()
        while stand.fleet.workers["p"].state is State.READY:
            decode.channel.send(ROUTER, Beat())
            await asyncio.sleep(0.05)
        assert "frozen" in stand.fleet.workers["p"].failure
        assert stand.fleet.workers["d"].state is State.READY


def test_a_replacement_that_differs_never_counts_as_ready(run):
    @run
    async def _(stand):
        await stand.pair()
        stand.add("new", Role.DECODE, replace(JOIN, signature={"dtype": "float16"}))
        await eventually(lambda: stand.fleet.workers["new"].failure)
        assert "dtype is float16" in stand.fleet.workers["new"].failure
        assert [worker.id for worker in stand.fleet.ready] == ["p", "d"]


def test_a_stream_too_far_ahead_of_its_client_pauses_until_that_has_caught_up(run):
    @partial(run, max_unread_tokens=3)
    async def _(stand):
        worker = await stand.join("w")
        with stand.run() as inbox:
            first = await worker.next_request()
            for token in range(1, 10):
                worker.answer(first, token)
            assert await worker.expect(Abort) == Abort(first.id)
            assert await tokens(inbox, 3) == [1, 2, 3]
            waiting = asyncio.create_task(tokens(inbox, 1))
            second = await worker.next_request()
            assert second.outputs == (1, 2, 3)
            worker.answer(second, 4)
            assert await waiting == [4]
            assert inbox.generations[0].resumes == 0


def test_load_returns_to_zero_after_hundreds_of_failures_so_a_new_worker_gets_its_share(run):
    @run
    async def _(stand):
        old = await stand.join("old")
        for number in range(300):
            with stand.run(f"r{number}") as inbox:
                request = await old.next_request()
                if number % 3:
                    old.answer(request, 5)
                    await inbox.get()
                if number % 2:
                    old.answer(request, finish=Finish.ERROR)
                    await eventually(lambda: not stand.dispatcher.open)
            if not number % 2:
                await old.expect(Abort)
        new = await stand.join("new")
        with stand.dispatcher.run([replace(make(f"n{n}"), prefixes=()) for n in range(20)]):
            shares = Counter({w: len((await w.expect(Submit)).requests) for w in (old, new)})
        assert set(shares.values()) == {10}
