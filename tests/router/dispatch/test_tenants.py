"""Each tenant's limits, and who is refused at the server's, with two routers."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from router.counters import Resource, SharedCounters
from router.errors import ApiError
from router.http.body_reader import BodyReader
from router.settings import RouterSettings, Tenant
from stage.api import FinishReason
from tests.support.serving.scripted import eventually, make


def tenants(**fields):
    return {"a": Tenant(("ka",), **fields), "b": Tenant(("kb",))}


def fill(dispatcher, held, tenant):
    """Return how many requests of a tenant are admitted before the first 429."""
    for number in range(20):
        try:
            held.enter_context(dispatcher.run([make(f"{tenant}{number}", tenant)]))
        except ApiError as error:
            assert error.status == 429
            return number
    return None


@pytest.mark.parametrize(("weight", "room_for_b"), [(1, 6), (3, 2), (0.5, 6)])
def test_the_waiting_limit_refuses_only_the_tenant_that_holds_the_most(run, weight, room_for_b):
    @partial(run, tenants=tenants(weight=weight), max_waiting=6)
    async def _(stand):
        await stand.join("w")
        _, other = stand.add_router("S")
        with ExitStack() as held:
            assert fill(stand.dispatcher, held, "a") == 6
            assert fill(other, held, "b") == room_for_b
            assert fill(other, held, "a") == 0


def test_tenants_that_overtake_each_other_in_turn_are_each_held_to_the_limit():
    counters = SharedCounters.create(1, {"a": 1, "b": 1})
    for tenant, amount in [("a", 1), *[("a", 10), ("b", 10)] * 50]:
        counters.add(Resource.SEQUENCES, amount, tenant)
        if counters.refuses(Resource.SEQUENCES, 40, tenant, amount):
            counters.add(Resource.SEQUENCES, -amount, tenant)
    assert 40 < counters.total(Resource.SEQUENCES) <= 80


def test_a_tenants_own_waiting_limit_holds_over_all_routers(run):
    @partial(run, tenants=tenants(max_waiting=3))
    async def _(stand):
        await stand.join("w")
        _, other = stand.add_router("S")
        with ExitStack() as held:
            held.enter_context(other.run([make("first", "a")]))
            assert fill(stand.dispatcher, held, "a") == 2
            assert fill(stand.dispatcher, held, "b") is None


def test_routers_give_a_tenants_places_to_its_requests_by_priority_and_then_arrival(run):
    @partial(run, tenants=tenants(max_running=1))
    async def _(stand):
        worker = await stand.join("w")
        routers = stand.dispatcher, stand.add_router("S")[1]
        with ExitStack() as held:
            for number, router in enumerate([0, 1, 0, 0, 1]):
                generation = make(f"a{number}", "a")
                generation.request = replace(generation.request, own_priority=-(number == 3))
                held.enter_context(routers[router].run([generation]))
            for number in 0, 3, 1, 2, 4:
                request = await worker.next_request()
                assert f"/a{number}." in request.id
                with routers[0].run([make(f"b{number}", "b")]) as outputs:  # which nothing holds up
                    worker.answer(await worker.next_request(), 5, FinishReason.LENGTH)
                    await outputs.get()
                assert stand.counters.total(Resource.RUNNING, "a") == 1
                worker.answer(request, 5, FinishReason.LENGTH)
            await eventually(lambda: not any(each.unfinished for each in routers))
        assert not any(stand.counters.total(each, "a") for each in Resource)


def test_a_stream_that_has_lost_its_worker_gets_its_tenants_next_place(run):
    @partial(run, tenants=tenants(max_running=1))
    async def _(stand):
        first = await stand.join("w")
        with stand.dispatcher.run([make("old", "a")]), stand.dispatcher.run([make("new", "a")]):
            await first.next_request()
            second = await stand.join("x")
            stand.members.mark_down("w", "it died")
            assert "/old.1" in (await second.next_request()).id


def test_a_flood_of_large_bodies_neither_refuses_nor_long_delays_another_tenants():
    async def main():
        settings = RouterSettings(tenants=tenants(), max_body_bytes=2**20, max_upload_bytes=2**20)
        reader, order = BodyReader(settings, SharedCounters.create(1, settings.weights)), []
        reader.hold(2**20, "a")
        with pytest.raises(ApiError, match="over the limit"):
            reader.hold(2**19, "a")
        reader.hold(2**19, "b")

        async def parse(tenant):
            async with reader.permit(2**20, tenant):
                order.append(tenant)
                await asyncio.sleep(0)

        await asyncio.gather(*map(parse, "a" * 20 + "b"))
        assert order.index("b") == 2

    asyncio.run(main())
