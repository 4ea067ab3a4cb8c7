"""What is called short for a measured load, and which ratio of roles is chosen for it."""

import asyncio
from types import SimpleNamespace

import pytest

from pd.control.balance import auto_roles
from pd.control.balance.auto_roles import AutoRoles, best_prefill_count
from pd.control.balance.explanation import explain
from pd.control.balance.pressure import Period, RoleLoad
from router.supervision import Role, WorkerState


def period(prefill=None, decode=None, workers=(1, 1), behind_s=0):
    loads = {Role.BOTH: RoleLoad()}
    for role, fields, n in zip(Role, (prefill, decode), workers, strict=False):
        loads[role] = RoleLoad(n, **fields or {})
    return Period(10, loads, {"queue": (4, 2.0), "decode": (0, 0)}, behind_s, 10)


@pytest.mark.parametrize(
    ("measured", "short", "advice"),
    [
        (period({"behind_prompts": 0.2}, {"reading": 0.1}, behind_s=2), None, ""),
        (period({"behind_prompts": 5}, {"behind_streams": 2}), "prefill", "--prefill 2"),
        (period({"behind_prompts": 1}, {"behind_streams": 9}), "decode", "--decode 2"),
        (
            period({"behind_prompts": 3, "behind_importers": 9}, {"lacking_slots": 1}),
            "decode",
            "--max-num-seqs",
        ),
        (period({"behind_importers": 9}, {"lacking_pages": 2}), "memory", "--kv-tokens"),
        (period({"behind_importers": 3}), "memory", "--kv-tokens"),
        (period({"behind_importers": 3}, {"reading": 2, "lacking_pages": 1}), "link", "interface"),
        (period({"behind_prompts": 5}, behind_s=9), "router", "--routers 4"),
    ],
)
def test_the_verdict_names_what_most_sequences_wait_for(measured, short, advice):
    found = explain(measured, routers=2)
    assert found.short == short and advice in found.advice
    assert (found.requests, found.mean_seconds) == (4, {"queue": 0.5})


def saturated(workers, sequences):
    return {"used": workers, "sequences": sequences, "unhindered": workers}


def easy(used):
    return {"used": used, "sequences": used, "unhindered": used}


@pytest.mark.parametrize(
    ("measured", "prefills"),
    [
        (period(workers=(4, 4)), 4),
        (period(easy(0.9), easy(0.1), (1, 7)), 1),  # one client, who waits for nobody
        (period(saturated(4, 90), easy(0.1), (4, 4)), 7),
        (period(saturated(2, 90), easy(2), (2, 6)), 4),
        (period(easy(0.1), saturated(4, 300), (4, 4)), 1),
        (period(saturated(4, 90), saturated(4, 90), (4, 4)), 4),
        (period(saturated(1, 90), easy(0), (1, 1)), 1),
        (period(easy(1) | {"sequences": 90, "behind_importers": 89}, saturated(4, 9), (4, 4)), 2),
    ],
)
def test_the_ratio_is_that_which_serves_the_same_sequences_fastest(measured, prefills):
    assert best_prefill_count(measured) == prefills


def moves_for(wishes, monkeypatch, state=WorkerState.READY):
    """Return the window and the count of each move, given the count that each window calls for."""
    windows, moves, counts = [], [], {Role.PREFILL: 2, Role.DECODE: 2}

    async def sleep(_):
        windows.append(wishes[len(windows)])

    async def make(change):
        counts.update(change.counts)
        moves.append((len(windows), counts[Role.PREFILL]))

    monkeypatch.setattr(auto_roles, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(auto_roles, "best_prefill_count", int)
    members = SimpleNamespace(workers={"w": SimpleNamespace(id="w", role="", state=state)})
    pressure = SimpleNamespace(period=lambda _: windows[-1])
    scaler = SimpleNamespace(counts=counts, is_busy=False)
    with pytest.raises(IndexError):
        asyncio.run(AutoRoles(members, pressure, scaler, make).run())
    return moves


def test_only_a_lasting_shift_moves_workers_and_undoing_one_takes_longer(monkeypatch):
    assert moves_for([3, 3, 3, 2, 3, 3, 1, 3, 1, 1, 1] * 3, monkeypatch) == []
    assert moves_for([3] * 4 + [1] * 9 + [3] + [1] * 10, monkeypatch) == [(4, 3), (24, 1)]
    assert moves_for([3] * 20, monkeypatch, WorkerState.STARTING) == []
