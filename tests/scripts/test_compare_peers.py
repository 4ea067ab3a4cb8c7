"""The parts of scripts/bench/peers/ that need no peer."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdloop.bench.plot import points
from pdloop.bench.result import load
from stage.api import SetupError
from tests.support import ROOT
from tests.support.serving.benchmarks import growing, save, turn
from tests.support.serving.fake_server import event, fake_server, send, usage

sys.path.append(str(ROOT / "scripts/bench"))
from lib.launching import Launched
from peers import (
    compare,
    conversation_sets,
    conversations,
    loads,
    machine,
    running,
    schedule,
    systems,
)
from peers.running import Journal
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
    board = Scoreboard(found, rounds=(1, 2, 3))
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


def test_one_poisson_load_can_run_with_only_the_closed_loop_that_sets_its_rate(found):
    chosen = ["--systems", "split", "defaults", "--loads", "azure", "poisson-90", "--rounds", "1"]
    assert [(turn.system.name, turn.loads) for turn in plan(found, *chosen)] == [
        (name, ("azure", "poisson-90")) for name in (DEFAULTS, SPLIT, "pdloop split int8")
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

    monkeypatch.setattr(running, "launch", launch)
    folder.mkdir()
    chosen = ["--systems", "int8", "vllm", "--loads", "azure", "poisson-50"]
    turns = plan(found, *chosen, "--targets-only", "--rounds", "2", "--poisson-rounds", "1")
    board = Scoreboard(found, (1, 2))
    compare.compare(Journal(board, folder, []), turns, {n: loads.make(trace, n) for n in (1, 2)})

    assert not board.problems
    assert len(set(prompts[1]) - set(prompts[2])) == 1  # the warm-up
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
    journal = Journal(Scoreboard([system], [1]), tmp_path, [])
    compare.compare(journal, [schedule.Turn(system, 1, ())], {1: {}})
    report = (tmp_path / "report.md").read_text()
    assert "broken, round 1: ended with status 1: no such flag" in report


def test_the_report_admits_when_vllm_cannot_be_held_to_avx2():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\nflags\t\t: sse avx2 fma"
    plain, wide = (machine.describe(cpuinfo + more, True) for more in ("", " avx512f"))
    assert "AMD EPYC (family 25, model 17), with avx2, fma." in plain
    assert "could not be held" not in plain
    assert "could not be held" in wide


@pytest.fixture
def talkers(found, tmp_path):
    return conversations.find_systems(tmp_path / "bin/python", "model", "float32")


@pytest.fixture
def talks(tmp_path, monkeypatch):
    """Sets are two conversations of two turns here. Each of 04.json's turns is twice as long."""
    for name, value in {"CONVERSATIONS": 2, "TURNS": 2, "SHRINK": 2, "HELD_TOKENS": 132}.items():
        monkeypatch.setattr(conversation_sets, name, value)
    usual = [growing(2)] * 4
    save(tmp_path / "talks", *usual, [turn([1, 2]), turn([1, 2, 3, 4])], *usual[:3])
    return tmp_path / "talks"


def launches(talkers, *options):
    args = conversations.parse(["--trace", "t", "--output", "o", *options])
    return conversations.plan(talkers, args, token_bytes=10)


def value_of(flag, system):
    return system.command[system.command.index(flag) + 1]


def test_sets_share_no_conversation_and_all_fit_one_size_of_pool(talks):
    sets = conversation_sets.make(talks, [1, 2, 3])
    assert [each.source.conversations[0] for each in sets.values()] == [
        "00.json",
        "02.json",
        "05.json",
    ]
    with pytest.raises(SetupError, match="gives 3 sets, so there is no set 4"):
        conversation_sets.make(talks, [4])


def test_vllm_starts_once_for_each_load_and_a_disk_serves_one_set(talkers):
    planned = launches(talkers, "--systems", "split", "defaults", "--sets", "1", "3")
    assert [(each.system.name, each.load, each.sets, each.disk_gib) for each in planned] == [
        (SPLIT, "ample", (1, 3), 0),
        (DEFAULTS, "ample", (1, 3), 0),
        (SPLIT, "scarce", (1,), 4),
        (SPLIT, "scarce", (3,), 4),
        (DEFAULTS, "scarce", (1, 3), 0),
    ]


@pytest.mark.parametrize(("load", "share"), [("ample", 2), ("scarce", 0.5)])
def test_both_systems_can_hold_the_same_tokens_and_any_turn(talkers, load, share):
    chosen = launches(talkers, "--systems", "split", "defaults", "--sets", "1", "--loads", load)
    ours, theirs = (each.system for each in chosen)
    tokens = conversation_sets.HELD_TOKENS * share
    assert 2 * value_of("--kv-tokens", ours) == tokens >= 2 * systems.CONTEXT
    assert value_of("--kv-cache-memory-bytes", theirs) == (tokens + 32) * 10
    assert "VLLM_CPU_KVCACHE_SPACE" not in theirs.environment


def test_each_set_meets_an_empty_cache_and_is_reported_as_it_ends(
    talkers, talks, tmp_path, monkeypatch
):
    events, disks, folder = [], [], tmp_path / "results"

    async def reply(request, body, _):
        events.extend(["turn"] * ("return_token_ids" in body))
        details = {"prompt_tokens_details": {"cached_tokens": 0}}
        return await send(request, event(finish="length"), usage(body["max_tokens"], **details))

    @contextmanager
    def launch(command, *_):
        events.append("launch")
        if "--kv-disk-path" in command:
            disks.append(Path(command[command.index("--kv-disk-path") + 1]))
            assert not any(disks[-1].iterdir())
        with fake_server(reply) as server:
            yield Launched(server.url, 0, 1.0)

    def post(_, path):
        events.append(path)
        assert f"| ample: computed over the ideal | {SPLIT} | at most 1.06 | 1.500 |  |" in report()
        return {"success": True}

    def report():
        return (folder / "report.md").read_text()

    monkeypatch.setattr(running, "launch", launch)
    monkeypatch.setattr(conversations, "post", post)
    folder.mkdir()
    journal = Journal(Scoreboard(talkers, [1, 2], conversation_sets.SHEET), folder, [])
    planned = launches(talkers, "--systems", "split", "--sets", "1", "2")
    sets = conversation_sets.make(talks, [1, 2])
    journal.take_all(planned, partial(conversations.take, journal, sets))

    one = ["turn"] * 4
    assert events == ["launch", *one, "/reset_prefix_cache", *one, *["launch", *one] * 2]
    assert len(set(disks)) == 2 and not any(disk.exists() for disk in disks)
    assert report().count("| at most 1.06 | 1.500 | 1.500 | missed |") == 2
    assert not journal.board.problems
