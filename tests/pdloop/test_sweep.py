"""`pdloop sweep` against real servers, and its reading of files."""

import json
import math
from statistics import fmean
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from pdloop.cli.app import app
from pdloop.sweep import report
from pdloop.sweep.result import SweepResult, SweepRow
from pdloop.sweep.texts import Chat, ScoredText, read_texts
from pdloop.sweep.windows import cut_windows
from stage.api import SetupError
from tests.support.serving.cluster import KEY

TEXT = "A looped model runs one block of layers several times.\nEach token may leave early."
CHAT = [{"role": "user", "content": "Say hi."}, {"role": "assistant", "content": "Say hi. There."}]
LINES = [{"prompt": "One two."}, {"messages": CHAT}, {"prompt": [3, 4, 5]}, "é\u2028x"]


def sweep(server, file, *flags):
    flags = ["--output", file.parent / "out.json", "--output-len", 4, *flags]
    arguments = ["sweep", server.url, file, *flags, "--api-key", KEY]
    run = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return run.stdout, json.loads((file.parent / "out.json").read_text())


def tokenize(server, **fields):
    return server.http.post("/tokenize", json=fields).json()["tokens"]


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.slow
def test_perplexity_at_full_depth_is_that_of_plain_scoring_window_by_window(guarded, tmp_path):
    file = write(tmp_path / "text.txt", TEXT)
    flags = "--window", 24, "--depths", 1, "--thresholds", 0.5, "--max-loss", "1e9%"
    printed, result = sweep(guarded, file, *flags, "--streams", 2, "--output-len", 24)
    tokens, logprobs = tokenize(guarded, prompt=TEXT), []
    for start in range(0, len(tokens) - 1, 23):
        choice = guarded.complete(tokens[start : start + 24], echo=True, max_tokens=0)
        logprobs += choice["logprobs"]["token_logprobs"][1:]

    full, shallow, gated = result["rows"]
    assert (result["format"], result["version"]) == ("pdloop-sweep", 1)
    assert result["windows"] > 1 and result["scored_tokens"] == len(logprobs) == len(tokens) - 1
    assert full["perplexity"] == pytest.approx(math.exp(-fmean(logprobs)), rel=1e-5)
    assert (full["loss"], full["agreement"], full["mean_depth"]) == (0, 1, 4)
    assert shallow["mean_depth"] == pytest.approx(1 + 3 * result["windows"] / len(logprobs))
    assert shallow["agreement"] < 1 and shallow["loss"] != 0 and 2 <= gated["mean_depth"] < 4
    assert all(row["tokens_per_s"] > 0 for row in result["rows"])
    assert "exit_threshold 0.5" in printed
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_only_the_reply_of_a_chat_is_scored_and_a_refused_line_is_named(guarded, tmp_path):
    file = write(tmp_path / "chats.jsonl", json.dumps({"messages": CHAT}))
    _, result = sweep(guarded, file, "--depths", "", "--thresholds", "")
    whole = tokenize(guarded, messages=CHAT, add_generation_prompt=False)
    prompt = tokenize(guarded, messages=CHAT[:1])
    assert result["scored_tokens"] == len(whole) - len(prompt) > 0
    with pytest.raises(SetupError, match=r"chats.jsonl, line 2: token id 999999 is outside"):
        sweep(guarded, write(file, '\n{"prompt": [1, 999999]}'))


@pytest.mark.slow
def test_a_dense_model_is_refused(server, tmp_path):
    with pytest.raises(SetupError, match="a sweep needs a looped model"):
        sweep(server, write(tmp_path / "text.txt", TEXT))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, encoding, newline):
    lines, plain = tmp_path / "a.JSONL", tmp_path / "a.txt"
    dumped = "\n \n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    for path, text in (lines, dumped), (plain, TEXT):
        path.write_text(f"\n{text}\n\n", encoding, newline=newline)
    assert read_texts(plain) == [ScoredText(str(plain), TEXT)]
    assert read_texts(lines) == [
        ScoredText(f"{lines}, line 2", "One two."),
        Chat(f"{lines}, line 4", CHAT),
        ScoredText(f"{lines}, line 6", [3, 4, 5]),
        ScoredText(f"{lines}, line 8", "é\u2028x"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b'"a"\n"caf\xe9"', "line 2: it is not UTF-8"),
        (b'"a"\n\n{"prompt": ', "line 3: it is not JSON .*on one line"),
        (b'{"question": "a"}', 'line 1: a line should be one object with "prompt"'),
        (b'{"messages": []}', "line 1: a line should be"),
        (b'[{"prompt": "a"}]', "line 1: a line should be"),
        (b'{"prompt": [1], "completion": [2]}', "should both be strings"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_cause(tmp_path, content, message):
    if content:
        (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_texts(tmp_path / "a.jsonl")


@pytest.mark.parametrize("size", [2, 5, 64])
@pytest.mark.parametrize("limit", [None, 1, 13])
def test_windows_fit_and_score_each_wanted_token_once(size, limit):
    server = SimpleNamespace(tokenize=lambda _, fields: list(fields["prompt"].encode()))
    texts = [
        ScoredText("", "abcdefghi", "jklmnopq"),
        ScoredText("", "r"),
        ScoredText("", "none", ""),
        ScoredText("", "stuvwxyz"),
    ]
    windows = list(cut_windows(server, texts, size, limit))
    assert (
        b"".join(bytes(each.tokens[each.first :]) for each in windows) == b"jklmnopqtuvwxyz"[:limit]
    )
    assert all(1 <= each.first < len(each.tokens) <= size for each in windows)


@pytest.mark.parametrize(
    ("max_loss", "advice"),
    [
        (0, "No setting within a loss of 0% is faster"),
        (0.02, "max_loops=4 --set stage.exit_threshold=0.5 --set stage.exit_mode=convergence"),
        (0.02, "That gain is within the spread"),
        (0.5, "3.00 times as fast as the full depth. Serve it with:\n  --set stage.max_loops=1"),
    ],
)
def test_the_fastest_setting_within_the_loss_is_advised(max_loss, advice):
    same = {"perplexity": 9, "agreement": 1, "rounds": [9, 16]}
    rows = [
        SweepRow(
            max_loops=depth,
            exit_threshold=threshold,
            mean_depth=mean,
            loss=loss,
            tokens_per_s=rate,
            **same,
        )
        for depth, threshold, mean, loss, rate in [
            (4, 1, 4, 0, 10),
            (1, 1, 1, 0.3, 30),
            (4, 0.9, 4, 0, 11),
            (4, 0.5, 3, 0.01, 15),
        ]
    ]
    names = dict.fromkeys(["started", "url", "model", "text"], "")
    counts = dict.fromkeys(["scored_tokens", "windows", "streams", "output_len"], 1)
    result = SweepResult(**names, **counts, exit_mode="convergence", max_loss=max_loss, rows=rows)
    assert advice in report.report(result)
