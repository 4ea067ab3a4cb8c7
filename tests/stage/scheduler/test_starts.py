"""Finding when resumed attempts leave the queue, with simulated engines."""

from dataclasses import replace

import pytest

from tests.support.engines.simulation import World, request


@pytest.mark.parametrize("source", [None, "prefill"])
def test_each_worker_finds_a_resumed_attempt_once_and_not_while_it_is_queued(source):
    world = World(max_num_seqs=1)
    nodes = [world.add_node(name) for name in filter(None, ["decode", source])]
    found = [node.scheduler.started for node in nodes]
    nodes[0].engine.add(replace(request("high", 5, max_tokens=20), log_id="high"))
    low = request("low", 5, source=source, priority=10)
    nodes[0].engine.add(replace(low, is_resumed=True, log_id="low"))

    world.run_until(lambda: len(world.tokens("high")) == 15)
    assert not found[0]
    world.run_until(lambda: world.is_empty())
    assert found == [["low"]] * len(nodes)
