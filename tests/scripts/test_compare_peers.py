"""The parts of scripts/bench/peers/ that need no peer."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdloop.bench.plot import points
from pdloop.bench.result import load
from stage.api import SetupError
from tests.support import ROOT
from tests.support.serving.fake_server import fake_server

sys.path.append(str(ROOT / "scripts/bench"))
from lib.launching import Launched
from peers import compare, loads, machine, schedule, systems
from peers.scoreboard import Scoreboard

SAVED = load(ROOT / "tests/compatibility/result-v1.json").summary  # of which one request failed
SPLIT, DEFAULTS, SMALL = "pdloop split", "vLLM defaults", "vLLM 48-token batches"
POISSON = ("poisson-50", "poisson-90")


@pytest.fixture
def found(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libiomp5.so").touch()
    monkeypatch.setattr(systems, "find_library", str)
    vllm = systems.vllm(tmp_path / "bin/python", "model", "bfloat16")
    llama = systems.llama(Path("server"), Path("gguf"), systems.LLAMA_Q8)
    return [*systems.pdloop("model"), *vllm, *llama]


@pytest.fixture
def trace(tmp_path):
    """A trace whose prompts are a token longer after every hundred rows."""
    rows = (f"2023-11-16 18:00:00,{8 + row // 100},2\n" for row in range(1400))
    path = tmp_path / "trace.csv"
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    return path


def plan(found, *options):
    return compare.plan(found, compare.parse(["--trace", "t", "--output", "o", *options]))


def board_of(found, rates):
    board = Scoreboard(found, rounds=3)
    for name, values in rates.items():
        for number, rate in enumerate(values, 1):
            board.add(name, number, "azure", replace(SAVED, requests_per_s=rate, failures={}))
    return board


def throughput_row(board):
    start = f"| Azure: requests/s | {SPLIT} |"
    return next(line for line in board.render().splitlines() if line.startswith(start))


def test_each_round_is_judged_against_its_own_best_peer_setting(found):
    row = throughput_row(board_of(found, {SPLIT: [4, 9], DEFAULTS: [2, 1], SMALL: [1, 3]}))
    assert f"| 2.00 (4.000 / 2.000, {DEFAULTS}) | 3.00 (9.000 / 3.000, {SMALL}) |" in row


@pytest.mark.parametrize(
    ("ours", "small", "verdict"),
    [
        ([2, 2, 2], [1, 1, 1], "met"),
        ([9, 1.9, 9], [1, 1, 1], "missed"),
        ([2, 2], [1, 1, 1], "holds on the 2 of 3 stretches measured"),
        ([2, 2, 2], [1, 1], "met, but a peer setting is missing"),
        ([], [1, 1, 1], "not measured"),
    ],
)
def test_a_target_is_met_only_if_it_is_met_on_every_stretch(found, ours, small, verdict):
    board = board_of(found, {SPLIT: ours, DEFAULTS: [1, 1, 1], SMALL: small})
    assert throughput_row(board).endswith(f"| {verdict} |")


def test_a_verdict_never_hides_a_peers_failures(found):
    board = board_of(found, {SPLIT: [2, 2, 2], DEFAULTS: [1, 1, 1], SMALL: [1, 1]})
    board.add(SMALL, 3, "azure", replace(SAVED, requests_per_s=1))
    assert throughput_row(board).endswith("| met, but with failures |")
    assert f"- {SMALL}, round 3, azure: 1 failed (HTTP 503)" in board.render()


@pytest.mark.parametrize("options", [[], ["--targets-only"]])
@pytest.mark.parametrize("number", [1, 2])
def test_both_vllm_closed_loops_come_before_any_poisson_load(found, options, number):
    turns = [turn for turn in plan(found, *options) if turn.round == number]
    runs = [(turn.system.name, each) for turn in turns for each in turn.loads]
    first = next(at for at, (_, each) in enumerate(runs) if each in POISSON)
    assert {(DEFAULTS, "azure"), (SMALL, "azure")} <= set(runs[:first])
    assert len(set(runs)) == len(runs)


def test_only_a_filter_leaves_anything_out(found):
    assert not list(schedule.left_out(found, plan(found), 3))
    turns = plan(found, "--systems", "split", "vllm", "--poisson-rounds", "1")
    notes = list(schedule.left_out(found, turns, 3))
    assert f"{SPLIT} leaves out poisson-50 after round 1, poisson-90 after round 1." in notes
    assert "pdloop adaptive is left out." in notes


def test_targets_only_launches_each_system_once_for_what_targets_need(found):
    turns = plan(found, "--targets-only", "--rounds", "1")
    assert [(turn.system.name, turn.loads) for turn in turns] == [
        (SMALL, ("azure",)),
        (DEFAULTS, ("azure", "long", *POISSON)),
        (SPLIT, ("azure", "short", "long", *POISSON)),
        ("pdloop split int8", ("azure", "short", "long", *POISSON)),
        ("llama.cpp Q8_0 -fa on", ("short",)),
        ("llama.cpp Q8_0 -fa off", ("short",)),
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--systems", "sglang"], "'sglang'"), (["--loads", "poisson-50"], "need vLLM's azure load")],
)
def test_a_filter_that_selects_nothing_is_refused(found, options, words):
    with pytest.raises(SetupError, match=words):
        plan(found, *options)


def test_systems_share_a_rounds_prompts_and_arrivals_at_a_share_of_vllms_best_rate(
    found, trace, tmp_path, monkeypatch
):
    folder, reports, prompts = tmp_path / "results", [], []

    @contextmanager
    def launch(*_):
        reports.append((folder / "report.md").read_text())
        with fake_server() as server:
            yield Launched(server.url, 0, 1.0)
        prompts.append(sorted(tuple(body["prompt"]) for body in server.bodies))

    monkeypatch.setattr(compare, "launch", launch)
    folder.mkdir()
    chosen = ["--systems", "int8", "vllm", "--loads", "azure", "poisson-50"]
    turns = plan(found, *chosen, "--targets-only", "--rounds", "2", "--poisson-rounds", "1")
    board = Scoreboard(found, 2)
    compare.Comparison(board, folder, []).run(turns, {n: loads.make(trace, n) for n in (1, 2)})

    assert not board.problems
    assert prompts[1] == prompts[2]
    assert len(set(prompts[1])) == 1 + 24 + 24
    assert [{len(prompt) for prompt in prompts[at]} for at in (0, 3)] == [{18, 128}, {21, 128}]
    best = max(load(path).summary.requests_per_s for path in folder.glob("*vllm*1-azure.json"))
    theirs, ours = ([r.start_s for r in load(p).requests] for p in folder.glob("*poisson-50.json"))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert 23 / ours[-1] == pytest.approx(best / 2, rel=1e-3)
    assert "unfinished: 1 of 6 turns" in reports[1]
    assert f"| {SMALL} |" in reports[1]
    assert "unfinished" not in (folder / "report.md").read_text()
    azure = [load(path) for path in folder.glob("*azure.json")]
    assert [len(point.rates) for point in points(compare.as_rounds_of_one_load(azure))] == [2] * 3
    assert (folder / "azure.png").is_file()


def test_a_system_that_fails_to_start_is_reported_with_its_last_words(tmp_path):
    system = systems.System("broken", "peer", [sys.executable, "-c", "exit('no such flag')"])
    comparison = compare.Comparison(Scoreboard([system], 1), tmp_path, [])
    comparison.run([schedule.Turn(system, 1, ())], {1: {}})
    report = (tmp_path / "report.md").read_text()
    assert "broken, round 1: ended with status 1: no such flag" in report


def test_the_report_admits_when_vllm_cannot_be_held_to_avx2():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\nflags\t\t: sse avx2 fma"
    plain, wide = (machine.describe(cpuinfo + more, True) for more in ("", " avx512f"))
    assert "AMD EPYC (family 25, model 17), with avx2, fma." in plain
    assert "could not be held" not in plain
    assert "could not be held" in wide
