"""The parts of scripts/bench/peers/compare.py that need no peer."""

import importlib
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdloop.bench.result import load
from tests.support import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    return importlib.import_module("peers.compare")


def test_a_target_is_judged_against_the_best_peer_and_never_hides_failures(script):
    saved = load(ROOT / "tests/compatibility/result-v1.json").summary
    chosen = [script.systems.pdloop("m")[0], *script.systems.llama(Path("s"), Path("g"))]
    board = script.Scoreboard(chosen)
    for system, rates in zip(chosen, [(3, 9, 1), (1, 1, 1), (2, 2, 2)], strict=True):
        for rate in rates:
            board.add(system.name, "azure", replace(saved, requests_per_s=rate, failures={}), "")
    assert "| 3.000 (1.000 to 9.000) |" in board.render(3)
    assert "| llama.cpp -fa off | 2.000 | 1.50 | at least 1.5 | met |" in board.render(3)

    board.add(chosen[1].name, "azure", replace(saved, requests_per_s=1), "a turn")
    assert "| at least 1.5 | met, but with failures |" in board.render(4)
    assert "- a turn, azure: 1 failed (HTTP 503)" in board.render(4)


def test_a_system_that_fails_to_start_is_reported_with_its_last_words(script, tmp_path):
    system = script.System("broken", "peer", [sys.executable, "-c", "exit('no such flag')"])
    comparison = script.Comparison([system], tmp_path)
    comparison.take_turn(system, 1, {})
    assert "broken, round 1: ended with status 1: no such flag" in comparison.board.render(1)
