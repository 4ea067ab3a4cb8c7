"""What routers learn of each other, against scripted workers."""

from collections import Counter
from functools import partial

import pytest

from router.errors import ApiError
from router.supervision import LoadTotals, WorkerState
from tests.support.serving.scripted import eventually, make


def test_a_router_avoids_the_worker_that_another_has_loaded_until_that_router_ends(run):
    @run
    async def _(stand):
        await stand.join("a"), await stand.join("b")
        fleet, other = stand.add_router("S")
        with other.run([theirs := make()]):
            loaded = stand.fleet.workers[theirs.pair.decode.id]
            await eventually(lambda: loaded.load.others.streams == 1)
            assert fleet.workers[loaded.id].load.others == LoadTotals()
            for _ in range(20):
                with stand.run() as outputs:
                    assert outputs.generations[0].pair.decode is not loaded
            stand.relay.remove("S")
            await eventually(lambda: loaded.load.others == LoadTotals())


def test_several_routers_break_ties_at_random(run):
    @run
    async def _(stand):
        await stand.join("a"), await stand.join("b")
        stand.add_router("S")
        chosen = Counter()
        for _ in range(60):
            with stand.run() as outputs:
                chosen[outputs.generations[0].pair.decode.id] += 1
        assert len(chosen) == 2


def test_the_limit_on_waiting_is_that_of_all_routers_and_a_dead_ones_share_is_freed(run):
    @partial(run, max_waiting=3)
    async def _(stand):
        await stand.join("w")
        _, other = stand.add_router("S")
        with other.run([make("a"), make("b")]), stand.run("c"):
            with pytest.raises(ApiError, match="3 sequences are waiting, and the limit is 3"):
                stand.dispatcher.limiter.check_room("")
            stand.counters.clear(1)
            stand.dispatcher.limiter.check_room("")


def test_a_worker_that_a_router_cannot_reach_is_replaced(run):
    @run
    async def _(stand):
        worker, member = await stand.join("w"), stand.members.workers["w"]
        with stand.run():
            await worker.next_request()
            worker.channel.close()
            stand.workers.remove(worker)
            await eventually(lambda: stand.fleet.check_links() or member.state is WorkerState.DOWN)
            assert "connection to R" in member.failure and stand.dispatcher.resumes == 1
