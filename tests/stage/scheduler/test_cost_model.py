"""Learning costs from batch times, and keeping streams to their gap target."""

import random

import pytest

from stage.api import Costs
from stage.scheduler.batch import Batch, CodaPurpose, Operation, Pass, Span
from stage.scheduler.batching.cost_model import CostModel
from tests.support.engines.simulation import World, request

TRUE = Costs(coda=2e-3, loop=9e-3, row=1e-3, kv_read=1e-6, attention=3e-7)


def loop(*spans):
    return Batch(
        (), [Pass(Operation.RECURRENT, [Span(None, *each, 0) for each in spans])], set(), {}
    )


CODA = Batch((), [Pass(Operation.CODA, [], CodaPurpose.OUTPUT)], set(), {})


def seconds(spans):
    return TRUE.loop + sum(
        TRUE.prompt(1, start, stop) + stop * TRUE.kv_read for start, stop in spans
    )


@pytest.mark.parametrize("error", [0.02, 20])
def test_a_wrong_guess_comes_to_predict_steps_and_prompts(error):
    meter, rng, now = CostModel(Costs(*(cost * error for cost in TRUE))), random.Random(0), 0
    for _ in range(300):
        start = rng.randrange(1000)
        for spans in ([(start, start + 1)] * rng.randint(1, 8), [(start, start + 256)]):
            meter.observe(loop(*spans), now, now := now + seconds(spans))
        meter.observe(CODA, now, now := now + TRUE.coda)
    assert meter.costs.step(1, 4, 2000) == pytest.approx(TRUE.step(1, 4, 2000), rel=0.1)
    assert meter.costs.prompt(1, 0, 1000) == pytest.approx(TRUE.prompt(1, 0, 1000), rel=0.1)


def test_neither_a_stall_nor_a_wait_behind_another_batch_counts_as_cost():
    meter = CostModel(TRUE)
    meter.observe(CODA, 0, 60)
    assert meter.costs.coda <= 1.2 * TRUE.coda
    learned = meter.costs
    meter.observe(CODA, 0, 60 + learned.coda)
    assert meter.costs == pytest.approx(learned)


@pytest.mark.parametrize("policy", ["mixed", "refill"])
@pytest.mark.parametrize("target", [1.01, 2, 4])
def test_chunks_keep_streams_to_their_gap_target_and_are_whole_with_no_stream(policy, target):
    world = World(2, policy=policy, gap_target=target)
    node = world.add_node("w", pages=128)
    node.scheduler.cost_model.costs = TRUE
    node.engine.add(stream := request("a", 300, 40))
    world.run_until(lambda: world.tokens("a"))
    node.engine.add(prompt := request("b", 400, 2))
    world.settle()
    world.assert_right(stream, prompt)

    passes = [each for batch in node.device.history for each in batch.passes]
    chunks = [span for each in passes if each.purpose is CodaPurpose.CHUNK for span in each.spans]
    assert [(span.start, span.stop) for span in chunks[:2]] == [(0, 256), (256, 300)]
    room = (target - 1) * TRUE.step(2, 1, 300)
    for span in chunks[2:6]:
        took = TRUE.prompt(2, span.start, span.stop)
        assert span.stop == span.start + 1 if target < 2 else 0.8 * room < took < 1.05 * room
