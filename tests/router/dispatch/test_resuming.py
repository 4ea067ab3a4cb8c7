"""What the router does about each fault, against scripted workers."""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from router.dispatch.attempts import Attempts
from router.errors import ApiError
from router.messages import Abort, Started, StepReport, Submit
from router.supervision import Heartbeat, Role, WorkerState
from stage.api import FinishReason, Output, Phase, PrefillStats, Token
from tests.support.serving.scripted import INFO, eventually, make


async def tokens(outputs, count):
    return [(await outputs.get()).token.id for _ in range(count)]


def test_a_lost_workers_stream_goes_on_from_its_outputs_and_its_late_words_do_no_harm(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        prefill = stand.workers[0]
        with stand.run() as outputs:
            first = await decode.next_request()
            decode.answer(first, 5)
            decode.answer(first, 6)
            assert await tokens(outputs, 2) == [5, 6]
            stand.members.mark_down("d", "a test")
            second = await prefill.next_request()
            assert (second.phase, second.outputs, second.depths) == (Phase.WHOLE, (5, 6), (2, 3))
            # Its link is closed by now, so deliver what could have been on the way.
            late = [Output(attempt.id, Token(99, 1, 0.0)) for attempt in (first, second)]
            stand.fleet._handle("d", StepReport(late))
            stand.members._handle("d", decode.info)
            stand.relay.flush()
            prefill.answer(second, 7, FinishReason.LENGTH)
            assert await tokens(outputs, 1) == [7]
            assert outputs.generations[0].resumes == stand.dispatcher.resumes == 1
            assert stand.fleet.workers["d"].state is WorkerState.DOWN


def test_a_lost_prefill_worker_costs_only_the_requests_that_still_need_it(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        with stand.run("streaming") as outputs, stand.run("waiting"):
            decode.answer(await decode.next_request(), 5)
            waiting = await decode.next_request()
            await outputs.get()
            stand.members.mark_down("p", "a test")
            assert await decode.expect(Abort) == Abort(waiting.id)
            assert (await decode.next_request()).id == "R/waiting.1"
            assert stand.dispatcher.resumes == 1


def test_a_failed_link_is_avoided_then_tried_by_one_request_and_then_used_again(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        stand.members.workers["p"].lends_cores = stand.fleet.workers["p"].lends_cores = (
            True  # so that whole requests go to decode
        )
        avoided_until = stand.fleet.workers["d"].avoided_until
        with ExitStack() as clients:

            async def place(name):
                return clients.enter_context(stand.run(name)), await decode.next_request()

            failed, first = await place("a")
            decode.answer(first, finish=FinishReason.HANDOFF_FAILED)
            assert (await decode.next_request()).phase is (await place("b"))[1].phase is Phase.WHOLE
            (ended,) = failed.generations[0].interruptions
            assert (ended.prefill, ended.decode, ended.cause) == ("p", "d", "the hand-off failed")
            avoided_until["p"] = 0
            (outputs, probe), (_, beside) = await place("c"), await place("d")
            assert (probe.phase, beside.phase) == (Phase.IMPORT, Phase.WHOLE)
            decode.answer(probe, 5)
            await outputs.get()
            assert [(await place(name))[1].phase for name in "ef"] == [Phase.IMPORT] * 2
            assert stand.dispatcher.failed_handoffs == stand.dispatcher.resumes == 1


def test_a_request_whose_handoffs_keep_failing_runs_whole(run):
    @partial(run, avoid_link_s=0)
    async def _(stand):
        decode = await stand.pair()
        stand.members.workers["p"].lends_cores = stand.fleet.workers["p"].lends_cores = True
        with stand.run():
            for _ in range(2):
                request = await decode.next_request()
                assert request.phase is Phase.IMPORT
                decode.answer(request, finish=FinishReason.HANDOFF_FAILED)
            assert (await decode.next_request()).phase is Phase.WHOLE


def test_a_request_that_kills_workers_gets_a_500_and_its_batch_mates_do_not(run):
    @run
    async def _(stand):
        worker = await stand.join("w0")
        with ExitStack() as clients:
            inboxes = {name: clients.enter_context(stand.run(name)) for name in ("a", "bad", "z")}
            stand.members.mark_down("w0", "a test")
            worker = await stand.join("w1")
            for name in ("R/a.1", "R/bad.1", "R/bad.2", "R/z.1"):  # one at a time
                request = await worker.next_request()
                assert request.id == name
                if "bad" in name:
                    stand.members.mark_down(worker.name, "it crashed")
                    worker = await stand.join(f"after {name[2:]}")
                else:
                    worker.answer(request, 5, FinishReason.LENGTH)
            assert await tokens(inboxes["a"], 1) == await tokens(inboxes["z"], 1) == [5]
            with pytest.raises(ApiError, match=r"3 workers in a row .* it crashed") as caught:
                await inboxes["bad"].get()
            assert caught.value.status == 500


def test_with_more_workers_than_tries_the_rest_keep_serving_and_a_last_chance_runs_alone(run):
    @run
    async def _(stand):
        workers = {name: stand.add(name, Role.BOTH) for name in "wxyz"}
        await stand.started()
        with stand.run("bad") as outputs:
            (bad,) = outputs.generations
            for attempt in range(3):
                await eventually(lambda attempt=attempt: bad.attempts > attempt)
                with stand.dispatcher.run(others := [make(f"n{n}") for n in range(8)]):
                    assert any(each.pair == bad.pair for each in others) == (attempt < 2)
                stand.members.mark_down(workers.pop(bad.pair.decode.id).name, "it crashed")
            with pytest.raises(ApiError, match="3 workers in a row"):
                await outputs.get()
        with stand.run() as outputs:
            assert [outputs.generations[0].pair.decode.id] == list(workers)


def test_a_suspect_is_not_tried_on_a_worker_that_may_have_failed_too(run):
    @run
    async def _(stand):
        await stand.join("lost")
        with stand.run() as outputs:
            (await stand.join("frozen")).is_frozen = True
            stand.members.mark_down("lost", "a test")
            assert (await (await stand.join("well")).next_request()).id == "R/r.1"
            assert outputs.generations[0].suspicion.crashes == 1


def test_a_suspect_that_its_priority_keeps_waiting_holds_up_no_higher_one(run):
    @run
    async def _(stand):
        await stand.join("w0")
        low = make("low")
        low.request = replace(low.request, priority=10)
        with stand.dispatcher.run([low]), stand.run("usual"):
            stand.members.mark_down("w0", "a test")
            assert (await (await stand.join("w1")).next_request()).id == "R/usual.1"


@pytest.mark.parametrize(
    ("says_started", "failures", "is_served"),
    [(False, 10, True), (False, 11, False), (True, 3, False)],
)
def test_eight_failures_do_not_count_against_a_request_that_is_queued_behind_a_higher_priority(
    run, says_started, failures, is_served
):
    @run
    async def _(stand):
        await stand.join("w0")
        high, low = make("high"), make("low")
        low.request = replace(low.request, priority=10, log_id="the low one")
        with stand.dispatcher.run([high]) as outputs, stand.dispatcher.run([low]):
            for number in range(failures):
                assert not low.finish_reason
                stand.members.mark_down(f"w{number}", "a test")
                worker = await stand.join(f"w{number + 1}")
                request = await worker.next_request()
                for _ in range(256):
                    worker.answer(request, 5)
                await tokens(outputs, 256)
                worker.channel.send("R", Started(["the low one" if says_started else "another"]))
                worker.answer(request, 5)
                await outputs.get()
            if is_served:
                worker.answer(await worker.next_request(), 7, FinishReason.LENGTH)
                await eventually(lambda: low.finish_reason)
            assert low.finish_reason is (FinishReason.LENGTH if is_served else FinishReason.ERROR)


def test_a_request_that_a_worker_fails_is_logged_with_that_worker_and_the_cause(run, caplog):
    @run
    async def _(stand):
        worker = await stand.join("w0")
        with stand.run():
            worker.answer(await worker.next_request(), finish=FinishReason.ERROR)
            await eventually(lambda: not stand.dispatcher.unfinished)
        assert "failed on w0: a reason" in caplog.text


def test_the_other_choices_of_a_request_that_kills_workers_get_no_turn(run):
    @run
    async def _(stand):
        await stand.join("w0")
        with stand.dispatcher.run([make("a"), make("b")]):
            for number in range(3):
                stand.members.mark_down(f"w{number}", "it crashed")
                await stand.join(f"w{number + 1}")
            assert not stand.dispatcher.unfinished


def test_a_stream_that_keeps_making_tokens_outlives_any_number_of_workers(run):
    @run
    async def _(stand):
        worker = await stand.join("w0")
        with stand.run() as outputs:
            for token in range(1, 9):
                request = await worker.next_request()
                for _ in range(256):
                    worker.answer(request, token)
                assert await tokens(outputs, 256) == [token] * 256
                stand.members.mark_down(worker.name, "a test")
                worker = await stand.join(f"w{token}")


def test_with_nobody_alive_requests_wait_and_then_get_a_503(run):
    @partial(run, worker_wait_s=0.05)
    async def _(stand):
        await stand.join("w")
        with stand.run("old") as old:
            stand.members.mark_down("w", "a test")
            await asyncio.sleep(0.04)
            arrived = time.monotonic()
            with stand.run("new") as new:
                for outputs in (old, new):
                    with pytest.raises(ApiError, match="no worker is alive") as caught:
                        await outputs.get()
                    assert caught.value.status == 503
                assert time.monotonic() - arrived >= 0.05  # each has a wait of its own


@pytest.mark.slow
def test_a_silent_worker_is_given_up_and_one_that_beats_is_not(run):
    @partial(run, worker_timeout_s=1)
    async def _(stand):
        decode = await stand.pair()
        while stand.fleet.workers["p"].state is WorkerState.READY:
            decode.tell(Heartbeat())
            await asyncio.sleep(0.05)
        assert "frozen" in stand.fleet.workers["p"].failure
        assert stand.fleet.workers["d"].state is WorkerState.READY


def test_a_replacement_that_differs_never_counts_as_ready(run):
    @run
    async def _(stand):
        await stand.pair()
        stand.add("new", Role.DECODE, replace(INFO, signature={"dtype": "float16"}))
        await eventually(lambda: stand.fleet.workers["new"].failure)
        assert "dtype is float16" in stand.fleet.workers["new"].failure
        assert [worker.id for worker in stand.fleet.ready] == ["p", "d"]


def test_a_stream_too_far_ahead_of_its_client_pauses_until_that_has_caught_up(run):
    @partial(run, max_unread_tokens=3)
    async def _(stand):
        worker = await stand.join("w")
        with stand.run() as outputs:
            first = await worker.next_request()
            for token in range(1, 10):
                worker.answer(first, token)
            assert await worker.expect(Abort) == Abort(first.id)
            assert await tokens(outputs, 3) == [1, 2, 3]
            waiting = asyncio.create_task(tokens(outputs, 1))
            second = await worker.next_request()
            assert second.outputs == (1, 2, 3)
            worker.answer(second, 4)
            assert await waiting == [4]
            assert outputs.generations[0].resumes == 0


@pytest.mark.slow
def test_load_returns_to_zero_after_hundreds_of_failures_so_a_new_worker_gets_its_share(run):
    @run
    async def _(stand):
        old = await stand.join("old")
        for number in range(300):
            with stand.run(f"r{number}") as outputs:
                request = await old.next_request()
                if number % 3:
                    old.answer(request, 5)
                    await outputs.get()
                if number % 2:
                    old.answer(request, finish=FinishReason.ERROR)
                    await eventually(lambda: not stand.dispatcher.unfinished)
            if not number % 2:
                await old.expect(Abort)
        new = await stand.join("new")
        with stand.dispatcher.run([replace(make(f"n{n}"), prefixes=()) for n in range(20)]):
            shares = Counter({w: len((await w.expect(Submit)).requests) for w in (old, new)})
        assert set(shares.values()) == {10}


@pytest.mark.parametrize("survives", [1, 10, 100])
def test_a_request_that_kills_its_worker_after_some_tokens_gets_a_500_alone(run, survives):
    @partial(run, max_unread_tokens=10**6)
    async def _(stand):
        """Each worker steps all its requests together, and each bystander needs 400 tokens."""
        with ExitStack() as clients:
            await stand.join("w0")
            names = "a", "b", "bad", "y", "z"
            bad, *others = sorted(
                (clients.enter_context(stand.run(name)).generations[0] for name in names),
                key=lambda each: each.request.id != "bad",
            )
            made, kills = Counter(), 0
            while stand.dispatcher.unfinished:
                worker = stand.fleet.workers[f"w{kills}"]
                for each in stand.dispatcher._attempts.running_on(worker):
                    if each is bad and made[each.attempt] == survives:
                        stand.members.mark_down(worker.id, "it crashed")
                        await stand.join(f"w{(kills := kills + 1)}")
                        break
                    stats = None if made[each.attempt] else PrefillStats()
                    made[each.attempt] += 1
                    finish = (
                        FinishReason.LENGTH if each.num_outputs == 399 and each is not bad else None
                    )
                    notify = stand.fleet.on_outputs
                    notify([Output(each.attempt, Token(5, 1, 0.0), finish, "", stats)])
            assert bad.finish_reason is FinishReason.ERROR
            assert kills == {1: 6, 10: 7, 100: 9}[survives]
            assert {each.finish_reason for each in others} == {FinishReason.LENGTH}


def test_resuming_thousands_of_distinct_priorities_looks_at_each_a_few_times(run, monkeypatch):
    looks, eligible = [], Attempts._eligibility
    monkeypatch.setattr(Attempts, "_eligibility", lambda *a: looks.append(1) or eligible(*a))

    @run
    async def _(stand):
        await stand.join("lost")
        generations = [make(f"r{number}") for number in range(2000)]
        with ExitStack() as clients:
            for number, each in enumerate(generations):
                each.request = replace(each.request, priority=number)
                clients.enter_context(stand.dispatcher.run([each]))
            stand.members.mark_down("lost", "a test")
            worker = await stand.join("new")
            for each in generations:
                request = await worker.next_request()
                assert request.id == f"R/{each.request.id}.1"
                worker.answer(request, 5, FinishReason.LENGTH)
        assert len(looks) < 5 * len(generations)
