"""When a loop counts as stuck."""

from itertools import count, repeat

import pytest

from pd.worker.watchdog import WatchedLoop
from router.messages import HEARTBEAT_INTERVAL_S
from tests.support.simulation import World, request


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
