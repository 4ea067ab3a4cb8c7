"""When a loop counts as stuck."""

from itertools import count, repeat

import pytest

from pd.worker.messages import HEARTBEAT_INTERVAL_S
from pd.worker.watchdog import WatchedLoop
from tests.support.engines.simulation import World, request


def condemned_after(turns, cpu_s, longest_s):
    loop = WatchedLoop("engine", turns.__next__, cpu_s.__next__, lambda: longest_s)
    checks = (n * HEARTBEAT_INTERVAL_S for n in range(1, 1000) if loop.check(timeout_s=8))
    return next(checks, None)


@pytest.mark.parametrize(
    ("turns", "cpu_s", "longest_s", "seconds"),
    [
        pytest.param(count(), count(), 0, None, id="turning"),
        pytest.param(repeat(0), count(), 600, None, id="a long honest step"),
        pytest.param(repeat(0), repeat(0), 600, 8, id="blocked in a long step"),
        pytest.param(repeat(0), count(), 1, 8, id="spinning in a short step"),
        pytest.param(repeat(0), count(), 60, 60.5, id="spinning in a long step"),
    ],
)
def test_a_loop_is_stuck_only_if_it_is_blocked_or_its_work_cannot_explain_the_time(
    turns, cpu_s, longest_s, seconds
):
    assert condemned_after(turns, cpu_s, longest_s) == seconds


def test_an_engine_expects_a_long_step_before_it_runs_one():
    world = World(policy="refill")
    node, expected = world.add_node("w"), []
    submit = node.device.submit
    node.device.submit = lambda batch: expected.append(node.engine.expected_step_s) or submit(batch)
    node.engine.add(request("a", 200))
    world.settle()
    assert expected[0] > 20 * max(expected[1:]) > 0


@pytest.mark.parametrize(("max_step_s", "stuck_after_s"), [(0, 4), (10, 10.5)])
def test_waiting_for_other_ranks_counts_as_computing_and_lets_the_router_name_a_frozen_one(
    max_step_s, stuck_after_s
):
    loop = WatchedLoop("engine", lambda: 0, lambda: 0.0, lambda: max_step_s, lambda: True)
    reason = next(filter(None, (loop.check(timeout_s=2) for _ in range(100))))
    assert reason == f"its engine loop has been in one step for {stuck_after_s:g} s"
