"""Placing requests and letting workers in, against scripted workers."""

import asyncio
from dataclasses import replace

import pytest

from router.errors import ApiError
from router.messages import Abort, AddPeer, Submit, WorkerInfo
from router.supervision import Role, WorkerState
from stage.api import Phase, SetupError
from tests.support.engines import local
from tests.support.serving.scripted import INFO, make
from transport.codec import Codec


def test_prompts_travel_together_and_further_choices_follow_the_first_to_its_workers(run):
    @run
    async def _(stand):
        stand.add("p2", Role.PREFILL)
        decode = await stand.pair()
        followers = [make(name, is_follower=True) for name in ("a1", "a2", "a3")]
        with stand.dispatcher.run([make("a", followers=followers), *followers, make("b")]):
            await decode.expect(AddPeer)
            await decode.expect(AddPeer)
            a, b = (await decode.expect(Submit)).requests
            assert (a.id, b.id, a.source == b.source) == ("R/a.0", "R/b.0", False)
            decode.answer(a, token=5)
            assert [each.source for each in (await decode.expect(Submit)).requests] == [
                a.source
            ] * 3


def test_leaving_early_aborts_the_attempt(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        with stand.run():
            await decode.expect(AddPeer)
            request = await decode.next_request()
        assert await decode.expect(Abort) == Abort(request.id)


def test_a_request_runs_whole_once_the_other_role_has_nobody(run):
    @run
    async def _(stand):
        decode = await stand.pair()
        stand.members.mark_down("p", "a test")
        with stand.run():
            assert (await decode.next_request()).phase is Phase.WHOLE


@pytest.mark.parametrize(
    ("odd", "difference"),
    [
        (
            {"info": replace(INFO, signature={"dtype": "bfloat16"})},
            "dtype is bfloat16, but .* float32",
        ),
        (
            {"info": replace(INFO, signature={"dtype": "float32", "page layout": "other"})},
            "page layout is other",
        ),
        ({"codec": Codec(99, WorkerInfo)}, "protocol version 99"),
    ],
)
def test_a_worker_that_differs_is_a_start_up_error_that_names_the_difference(run, odd, difference):
    @run
    async def _(stand):
        stand.add("p", Role.PREFILL)
        stand.members.add("late", Role.DECODE)
        while stand.fleet.workers["p"].state is not WorkerState.READY:
            await asyncio.sleep(0.01)
        with pytest.raises(ApiError, match="still starting"):
            stand.dispatcher.check_accepting()
        stand.add("d", Role.DECODE, **odd)
        with pytest.raises(SetupError, match=f"d could not start: .*{difference}"):
            await stand.started()
        assert stand.fleet.workers["d"].state is WorkerState.DOWN


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"quantization": "fp8"}, "weight type is fp8, but .* is unquantised"),
        ({"kv_cache_dtype": "int8"}, "KV type is int8, but .* is auto"),
    ],
)
def test_workers_with_different_weight_or_kv_types_refuse_to_pair(run, tiny, settings, difference):
    usual, odd = (
        local.load(tiny, kernels="reference", **own).weights.signature for own in ({}, settings)
    )

    @run
    async def _(stand):
        stand.add("p", Role.PREFILL, replace(INFO, signature=usual))
        stand.members.add("late", Role.DECODE)
        while stand.fleet.workers["p"].state is not WorkerState.READY:
            await asyncio.sleep(0.01)
        stand.add("d", Role.DECODE, replace(INFO, signature=odd))
        with pytest.raises(SetupError, match=f"d could not start: its {difference}"):
            await stand.started()
