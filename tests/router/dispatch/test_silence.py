"""What happens when a worker falls silent, against scripted workers."""

import time
from functools import partial
from types import SimpleNamespace

import pytest

from pd.control import members
from router.dispatch import pending_queue
from router.errors import ApiError
from router.messages import Abort
from router.supervision import Heartbeat, Role, WorkerState
from stage.api import FinishReason
from tests.support.serving.scripted import eventually


@pytest.fixture
def run(run, monkeypatch):
    """Time passes fifty times as fast for the supervisor."""
    monkeypatch.setattr(members, "_TICK_S", 0.005)
    return partial(run, worker_silence_s=0.03)


def keep_busy(stand, *names):
    """Let these workers seem to use the CPU, so that they are not silent."""
    for name in names:
        stand.members.workers[name].cpu_s = lambda _: time.monotonic()


async def join(stand, name):
    worker = stand.add(name, Role.BOTH)
    keep_busy(stand, name)
    await eventually(lambda: stand.fleet.workers[name].info)
    return worker


async def freeze(stand, name):
    stand.members.workers[name].cpu_s = float
    await eventually(lambda: stand.fleet.workers[name].state is WorkerState.SILENT)


def test_streams_leave_a_silent_worker_which_is_used_again_when_it_wakes(run):
    @run
    async def _(stand):
        first = await join(stand, "first")
        with stand.run() as outputs:
            first.answer(request := await first.next_request(), 5)
            await outputs.get()
            second = await join(stand, "second")
            await freeze(stand, "first")
            assert await first.expect(Abort) == Abort(request.id)
            moved = await second.next_request()
            first.answer(request, 99)
            second.answer(moved, 6)
            assert (moved.outputs, (await outputs.get()).token.id) == ((5,), 6)
            (ended,) = outputs.generations[0].interruptions
            assert (ended.outputs, ended.cause) == (1, "first fell silent")
            with stand.run("new"):
                assert (await second.next_request()).id == "R/new.0"
            keep_busy(stand, "first")
            first.tell(Heartbeat())
            await eventually(lambda: len(stand.fleet.ready) == 2)
            with stand.run("later"):
                assert (await first.next_request()).id == "R/later.0"
        assert (stand.dispatcher.resumes, stand.members.num_failures) == (1, 0)


def test_the_only_worker_keeps_its_requests_and_gets_new_ones_until_another_is_ready(run):
    @run
    async def _(stand):
        only = await join(stand, "only")
        with stand.run("old"):
            await only.next_request()
            await freeze(stand, "only")
            with stand.run("new"):
                await only.next_request()
                assert not stand.dispatcher.resumes
                other = await join(stand, "other")
                other.answer(await other.next_request(), 5, FinishReason.LENGTH)
                assert (await other.next_request()).id == "R/new.1"


def test_a_worker_that_misses_its_beats_but_uses_the_cpu_keeps_its_streams(run):
    @run
    async def _(stand):
        await join(stand, "busy")
        with stand.run():
            await join(stand, "other")
            silences = stand.members.workers["busy"].silences
            await eventually(lambda: 0 in silences and silences[0].seconds > 0.2)
            assert len(stand.fleet.ready) == 2 and not stand.dispatcher.resumes


def test_a_request_under_which_every_worker_falls_silent_moves_once_and_does_not_fail(run):
    @run
    async def _(stand):
        await join(stand, "a")
        with stand.run() as outputs:
            second, _ = await join(stand, "b"), await join(stand, "c")
            await freeze(stand, "a")
            request = await second.next_request()
            await freeze(stand, "b")
            second.answer(request, 5)
            assert (await outputs.get()).token.id == 5 and stand.dispatcher.resumes == 1


@pytest.mark.parametrize("freezes", [False, True])
def test_requests_wait_for_a_successor_for_as_long_as_its_start_makes_progress(
    run, monkeypatch, freezes
):
    minutes = []  # one passes whenever the queue looks at the clock
    clock = SimpleNamespace(monotonic=lambda: minutes.append(1) or 60 * len(minutes))
    monkeypatch.setattr(pending_queue, "time", clock)
    monkeypatch.setattr(pending_queue, "_RECHECK_S", 0.001)

    @run
    async def _(stand):
        await join(stand, "only")
        stand.members.add("next", Role.BOTH).pids = [0]
        keep_busy(stand, "next")
        stand.members._handle("next", Heartbeat())
        await eventually(lambda: stand.fleet.is_loading)
        with stand.run() as outputs:
            stand.members.mark_down("only", "a test")
            await eventually(lambda: len(minutes) > 10 or outputs.unread)
            assert stand.dispatcher.expects_workers and not outputs.unread
            if freezes:
                stand.members.workers["next"].cpu_s = float
                with pytest.raises(ApiError, match="no worker is alive"):
                    await outputs.get()
            else:
                assert (await stand.connect("next").next_request()).id == "R/r.1"
