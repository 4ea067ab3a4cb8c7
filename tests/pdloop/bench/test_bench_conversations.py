"""Replaying a folder of conversations: the files, the prompts, and the figures."""

import json
import random
import tarfile
from itertools import takewhile
from operator import eq

import pytest
from aiohttp import web

from pdloop.bench import plot
from pdloop.bench.conversations import from_folder
from pdloop.bench.report import report
from pdloop.bench.result import load
from pdloop.bench.runner import run
from pdloop.bench.traces import agents, read_trace
from stage.api import SetupError
from tests.support import SHARED
from tests.support.models.checkpoints import VOCAB
from tests.support.serving.benchmarks import bench, growing, save, turn
from tests.support.serving.fake_server import fake_server, healthy, send, sse, usage


class PerfectCache:
    """A server that keeps the KV of every token that it has run, and names its random replies."""

    def __init__(self, names=lambda ids: ids, counts=lambda number: True, stops_after=99):
        self.replies, self._held, self._random = [], [[]], random.Random(0)
        self._names, self._counts, self._stops_after = names, counts, stops_after

    async def __call__(self, request, body, number):
        prompt, length = body["prompt"], min(body["max_tokens"], self._stops_after)
        cached = max(common(prompt[:-1], held) for held in self._held)
        self.replies.append(reply := [self._random.randrange(1000) for _ in range(length)])
        self._held.append(prompt + reply[:-1])
        names = self._names(reply) if body.get("return_token_ids") else []
        choices = [{"text": "a", "token_ids": names[n : n + 1] or None} for n in range(length)]
        choices[-1]["finish_reason"] = "length"
        details = {"cached_tokens": cached} if self._counts(number) else None
        chunks = (sse({"choices": [choice]}) for choice in choices)
        return await send(request, *chunks, usage(length, prompt_tokens_details=details))


def replay(folder, *turns, server=None, **options):
    """Return the result, and the prompt and the reply of each turn."""
    save(folder, turns)
    server = server or PerfectCache()
    with fake_server(server) as seen:
        result = run(seen.url, from_folder(folder, seed=1, **options))
    return result, [body["prompt"] for body in seen.bodies], server.replies


def common(one, other):
    return len(list(takewhile(bool, map(eq, one, other))))


def test_an_extending_turn_has_the_earlier_prompt_the_real_reply_and_new_tokens(tmp_path):
    result, prompts, replies = replay(tmp_path, turn([1, 2], 10), turn([1, 2, 3, 4], 5))
    assert [len(prompt) for prompt in prompts] == [128, 256]
    assert prompts[1][:138] == prompts[0] + replies[0]
    assert [record.turn.ideal_tokens for record in result.requests] == [128, 256 - 137]


def test_any_other_turn_keeps_only_the_common_blocks_of_whichever_turn_has_most(tmp_path):
    turns = turn([1, 2, 3, 4]), turn([1, 5]), turn([6]), turn([1, 2, 3, 7])
    _, prompts, _ = replay(tmp_path, *turns, shrink=4)
    assert [len(prompt) for prompt in prompts] == [64, 32, 16, 64]
    assert [common(prompts[0], prompt) for prompt in prompts[1:]] == [16, 0, 48]


def test_a_reply_is_kept_whole_even_if_the_trace_has_no_room_for_it(tmp_path):
    _, prompts, replies = replay(tmp_path, turn([1], 90), turn([1, 2]), turn([1, 2, 3, 4]))
    assert prompts[1][:-1] == prompts[0] + replies[0]
    assert len(prompts[2]) == 256


def test_a_repeated_turn_is_sent_again_without_its_reply(tmp_path):
    result, prompts, _ = replay(tmp_path, turn([1, 2]), turn([1, 2]))
    assert (prompts[1], result.requests[1].turn.ideal_tokens) == (prompts[0], 1)


def test_a_nested_agents_turns_are_sent_in_its_place_and_its_parent_goes_on_after(tmp_path):
    nested = {"type": "subagent", "requests": [turn([7]), turn([7, 8])]}
    _, prompts, replies = replay(tmp_path, turn([1]), nested, turn([1, 2, 3]))
    assert common(prompts[0], prompts[1]) == 0
    assert prompts[2][:68] == prompts[1] + replies[1]
    assert prompts[3][:68] == prompts[0] + replies[0]


@pytest.mark.parametrize(
    "options", [{}, {"names": lambda _: []}, {"stops_after": 2}], ids=["ids", "no ids", "short"]
)
def test_a_cache_with_no_limit_and_no_pages_computes_exactly_the_ideal(tmp_path, options):
    draw, turns, ids = random.Random(3), [], iter(range(1, 1000))
    for _ in range(40):
        start = draw.choice(turns)["hash_ids"] if turns else []
        kept = start[: draw.choice([None, None, -1, 2])]
        added = [next(ids) for _ in range(draw.randint(not kept, 3))]
        turns.append(turn(kept + added, draw.randint(0, 150)))
    result, *_ = replay(tmp_path, *turns, server=PerfectCache(**options), shrink=8)
    computed = [record.input_len - record.cached_tokens for record in result.requests]
    assert [record.turn.ideal_tokens for record in result.requests] == computed
    assert f"{sum(computed):,} prompt tokens, 1.000 times the ideal" in report(result)


@pytest.mark.parametrize("names", [lambda _: [], lambda ids: ids[1:]], ids=["none", "too few"])
def test_without_token_ids_lengths_are_kept_and_the_report_says_what_is_lost(tmp_path, names):
    result, prompts, _ = replay(tmp_path, *growing(2), server=PerfectCache(names))
    assert (len(prompts[1]), prompts[1][:64]) == (128, prompts[0])
    assert result.summary.turns.ideal_tokens == 128
    assert "2 turns came without token_ids, so reuse of replies is not measured" in report(result)


@pytest.mark.parametrize(("counts", "lacking"), [(lambda _: False, "3 turns"), (bool, "1 turn")])
def test_tokens_computed_are_unknown_unless_every_turn_has_a_count(tmp_path, counts, lacking):
    result, *_ = replay(tmp_path, *growing(3), server=PerfectCache(counts=counts))
    assert result.summary.turns.computed_tokens is None
    assert f"unknown, since {lacking} came without cached_tokens" in report(result)
    assert "cached)" not in report(result)


def test_a_turn_waits_for_the_reply_before_it_and_then_for_its_shrunk_pause(tmp_path):
    turns = turn([1], think_time=500), turn([1, 2], think_time=0.8), turn([1, 2, 3])
    save(tmp_path, turns)
    assert [each.turn.pause_s for each in from_folder(tmp_path, shrink=16).requests] == [0, 0.05, 0]
    first, second, third = replay(tmp_path, *turns, shrink=16)[0].requests
    assert second.start_s - first.end_s >= 0.0499
    assert third.start_s >= second.end_s


def test_first_and_later_turns_are_timed_apart(tmp_path):
    result, *_ = replay(tmp_path, *growing(4))
    first, *later = (record.ttft_ms for record in result.requests)
    assert result.summary.turns.first_ttft_ms.p50 == first
    assert result.summary.turns.later_ttft_ms.p50 == sorted(later)[1]


def test_conversations_share_nothing_and_a_client_has_one_at_a_time(tmp_path):
    save(tmp_path, growing(2), growing(2))
    with fake_server() as server:
        assert run(server.url, from_folder(tmp_path), clients=1).summary.completed == 4
        assert run(server.url, from_folder(tmp_path), rate=1000).summary.completed == 4
        assert run(server.url, from_folder(tmp_path)).settings.clients == 2
    prompts = [body["prompt"] for body in server.bodies[:4]]
    assert [len(prompt) for prompt in prompts] == [64, 128, 64, 128]
    assert common(prompts[0], prompts[2]) == 0


def test_a_failed_turn_ends_only_its_own_conversation(tmp_path):
    async def reply(request, body, number):
        return web.Response(status=503) if number == 1 else await healthy(request, body)

    save(tmp_path, growing(4), growing(2))
    with fake_server(reply) as server:
        summary = run(server.url, from_folder(tmp_path), clients=1).summary
    assert summary.failures == {"an earlier turn failed": 2, "HTTP 503": 1}
    assert (summary.completed, summary.unfinished, len(server.bodies)) == (3, 0, 4)


def test_skip_counts_only_conversations_that_fit_so_that_sets_share_none(tmp_path):
    pausing = [turn([1]), turn([1, 2], think_time=9)]
    long = [turn([1]), turn(range(1, 9))]
    save(tmp_path, growing(9), growing(1), growing(2), pausing, growing(2), long, growing(3))
    options = {"turns": 2, "max_len": 100, "max_pause": 4, "shrink": 2, "conversations": 2}
    first, second = (from_folder(tmp_path, skip=skip, **options).source for skip in (0, 2))
    assert (first.conversations, first.requests, first.left_out) == (("00.json", "02.json"), 4, 1)
    assert second.conversations == ("04.json", "06.json")
    with pytest.raises(SetupError, match=r"has 4 conversations within --turns and .* need 5"):
        from_folder(tmp_path, skip=3, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    save(tmp_path, [turn([1], think_time=2)])
    (tmp_path / "._00.json").write_bytes(b"\0\5")
    (tmp_path / "LICENSE").touch()
    spelled = {"IN": "64", "out": 4.0, "hashIds": [1], "Think Time": 2, "model": "é"}
    text = json.dumps({"requests": [spelled]}, indent=1, ensure_ascii=False)
    (tmp_path / "01.JSON").write_text(text, encoding, newline="\r\n")
    clean, other = map(agents.read, agents.files_in(tmp_path))
    assert other == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ", line 1, column 1: not valid JSON"),
        ('{"requests": [\n{"in": 64,,', ", line 2, column 11: not valid JSON"),
        ("[" * 100_000, " cannot be read as JSON"),
        ([], ", the top level: Expected `object`, got `array`"),
        ({"turns": []}, ", the top level: .*missing .*`requests`"),
        ({"requests": []}, " holds no requests"),
        ({"requests": [turn([1]), {"in": 64, "out": 1}]}, r", requests\[1\]: .*`hash_ids`"),
        ({"requests": [turn([1], -1)]}, r", requests\[0\]: .*>= 0.*out"),
        ({"requests": [turn([1], think_time=float("nan"))]}, r", requests\[0\]: .*think_time"),
        ({"requests": [{"requests": [turn([1]), 5]}]}, r", requests\[0\].requests\[1\]: Expected"),
        ({"requests": [turn([1, 2])], "block_size": 16}, ".*2 hash_ids do not fit 128 tokens"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_the_place(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(SetupError, match=f"a.json{message}"):
        from_folder(tmp_path)


def test_a_file_or_a_parent_in_place_of_the_folder_gets_advice(tmp_path):
    save(tmp_path / "talks", growing(1))
    with pytest.raises(SetupError, match="seems to be a conversation; give its folder"):
        read_trace(tmp_path / "talks/00.json")
    with pytest.raises(SetupError, match=r"holds no \.json file"):
        from_folder(tmp_path)
    with tarfile.open(tmp_path / "packed", "w:xz") as archive:
        archive.add(tmp_path / "talks", "talks")
    with pytest.raises(SetupError, match="unpack it"):
        read_trace(tmp_path / "packed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--turns 2", "--turns needs --trace"),
        ("--trace talks/00.json --turns 2", "--turns needs a folder"),
        ("--trace talks --requests 2", "give --conversations and --turns"),
        ("--trace talks --speed 2", "--speed does not go with conversations"),
        ("--trace talks --conversations 0", "--conversations must be 1 or more"),
        ("--trace talks --max-pause nan", "--max-pause must be 0 or more"),
        ("--trace talks --output talks/00.json", "--output must lie outside talks"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "talks", growing(2))
    with fake_server() as server, pytest.raises(SetupError, match=message):
        bench(server.url, *options.split())
    assert not server.bodies


def test_a_real_server_names_its_replies_and_never_beats_the_ideal(server, tmp_path):
    save(tmp_path / "talks", growing(3), growing(5))
    options = ["--trace", tmp_path / "talks", "--turns", 3, "--shrink", 2, "--vocab-size", VOCAB]
    ended = bench(server.url, *options, "--output", tmp_path / "r")
    result = load(tmp_path / "r")
    turns = result.summary.turns
    assert (ended.exit_code, result.summary.completed, turns.without_token_ids) == (0, 6, 0)
    assert turns.ideal_tokens == 2 * (32 + 31 + 31)
    assert turns.ideal_tokens <= turns.computed_tokens < result.summary.input_tokens
    assert "6 turns in 2 conversations of talks" in ended.stdout
    assert plot.points([result])[0].rates == [result.summary.requests_per_s]


@pytest.mark.slow
def test_every_published_conversation_can_be_planned(tmp_path):
    if not (packed := SHARED / "traces/agent_conversations.tar.xz").exists():
        pytest.skip("the published conversations are not in ../shared")
    with tarfile.open(packed) as archive:
        archive.extractall(tmp_path, filter="data")
    source = from_folder(tmp_path / "agent_conversations", shrink=32).source
    assert (len(source.conversations), source.requests) == (161, 5778)
