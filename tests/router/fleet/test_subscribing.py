"""What a new router learns from the workers before it serves."""

import asyncio

from router.fleet import workers
from router.messages import Answer, StepReport
from tests.support.serving.scripted import eventually, play


def test_a_router_waits_until_each_worker_has_reported_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SUBSCRIBE_TIMEOUT_S", 300)

    async def scenario(stand):
        await stand.pair()
        waiting = asyncio.create_task(stand.fleet.wait_for_caches())
        await eventually(lambda: all(worker.subscriptions for worker in stand.workers))
        for epoch, worker in enumerate(stand.workers, 1):
            worker.channel.send("R", StepReport([], epoch=epoch))
            await eventually(lambda epoch=epoch: stand.fleet.cache_epoch == epoch)
            assert not waiting.done()
            worker.channel.send("R", Answer().to(worker.subscriptions["R"]))
        await waiting

    play(scenario, tmp_path)


def test_a_worker_that_never_answers_does_not_keep_a_router_from_serving(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SUBSCRIBE_TIMEOUT_S", 0.01)

    async def scenario(stand):
        await stand.pair()
        await stand.fleet.wait_for_caches()
        assert not any(worker.failure for worker in stand.fleet.workers.values())

    play(scenario, tmp_path)
