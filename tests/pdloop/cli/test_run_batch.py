"""`pdloop run-batch`: its files, and a run that is interrupted and taken up again."""

import json
import os
import signal

import pytest

from pdloop.cli.batch_files import open_results, read_jobs
from stage.api import SetupError
from tests.support.serving import forked
from tests.support.serving.cluster import GREEDY, until


def line(name, url="/v1/completions", **body):
    body = {"prompt": [1, 2], "max_tokens": 2, **GREEDY} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def jobs_of(folder, content, model="m"):
    (folder / "in").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_jobs(folder / "in", model)


def test_a_byte_order_mark_crlf_and_empty_lines_change_nothing(tmp_path):
    lines = line("a"), line("b").replace("[1, 2]", '"\u2028é"')
    clean = jobs_of(tmp_path, "\n".join(lines))
    saved = jobs_of(tmp_path, "\ufeff\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n")
    assert [job._replace(line=0) for job in saved] == [job._replace(line=0) for job in clean]
    assert [(job.line, job.problem) for job in saved] == [(2, ""), (4, "")]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (b"{oops", "not JSON"),
        (b'"caf\xe9"', "not JSON in UTF-8"),
        (b"[" * 10**5, "not JSON"),
        (b"[]", "Expected `object`"),
        (line("a").encode(), "line 1 has the same custom_id, 'a'"),
        (b'{"custom_id": "\\ud800", "\\ud800": 1, "url": "\\ud800", "body": {}}', "no line"),
        (line(7).encode(), "custom_id"),
        (b'{"custom_id": "x", "url": "/v1/completions"}', "body"),
        (line("x", "/cluster/scale").encode(), "/v1/chat/completions"),
        (line("x", stream=True).encode(), "stream"),
    ],
    ids=range(10),
)
def test_a_bad_line_fails_alone_and_is_named(tmp_path, bad, problem):
    first, failed, last = jobs_of(
        tmp_path, b"\n".join([line("a").encode(), bad, line("b").encode()])
    )
    assert not (first.problem or last.problem) and failed.custom_id != "a"
    message = json.loads(failed.result(None, failed.problem))["error"]["message"]
    assert message.startswith("line 2: ") and problem in message


@pytest.mark.parametrize("cut", [1, 10, 60])
def test_failures_and_a_line_that_was_cut_short_are_tried_again(tmp_path, cut):
    a, b, c = jobs = jobs_of(tmp_path, "\n".join(map(line, "abc")))
    (out := tmp_path / "out").write_bytes(a.result({}) + b.result(None, "bad") + c.result({})[:cut])
    file, done = open_results(out, jobs)
    file.close()
    assert (done, out.read_bytes()) == ({a.id}, a.result({}))


@pytest.mark.parametrize("change", ["body", "model", "input", "text", "error"])
def test_a_file_that_holds_anything_else_is_left_alone(tmp_path, change):
    (job,) = jobs_of(tmp_path, line("a"))
    content = {"input": line("a").encode(), "text": b"notes", "error": b'{"id": "a", "error": 1}'}
    content = content.get(change, job.result({}))
    (out := tmp_path / "out").write_bytes(content)
    jobs = jobs_of(
        tmp_path,
        line("a", seed=1) if change == "body" else line("a"),
        "m" + change * (change == "model"),
    )
    with pytest.raises(SetupError, match=r"line 1 of .* is no result of these requests"):
        open_results(out, jobs)
    assert out.read_bytes() == content


@pytest.mark.slow
def test_a_run_after_an_interruption_does_only_what_is_missing(tiny, tmp_path, server):
    lines = [line(f"r{n}", prompt=[n, 3], max_tokens=100) for n in range(30)]
    lines += "oops", line("long", max_tokens=10**6)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    lines.append(json.dumps({"custom_id": "chat", "url": "/v1/chat/completions", "body": chat}))
    (tmp_path / "in").write_text("\n".join(lines))
    out, log = tmp_path / "out", tmp_path / "log"
    command = ["run-batch", tiny, "-i", tmp_path / "in", "--output-file", out, "--device", "cpu"]
    command += ["--both", 1, "--max-num-seqs", 1, "--dtype", "float32", "--api-key", "k"]

    def start():
        log.write_text("")
        return forked.Command(list(map(str, command)), log, dict(os.environ))

    first = start()
    until(lambda: out.exists() and out.read_text().count("\n") > 2, seconds=200)
    first.send_signal(signal.SIGTERM)
    assert first.wait(30) == 1 and "run the same command again" in log.read_text()
    assert "2 failed" in log.read_text() or "1 failed" in log.read_text()
    before = [each for each in out.read_text().splitlines() if not json.loads(each)["error"]]
    assert 1 < len(before) < 30
    assert start().wait(200) == 0 and "31 succeeded and 2 failed" in log.read_text()
    after = out.read_text().splitlines()
    assert after[: len(before)] == before and len(after) == len(lines)
    results = {each["custom_id"]: each for each in map(json.loads, after)}
    assert results["long"]["response"]["status_code"] == 400
    assert "line 32: " in results["long"]["error"]["message"]
    assert results["chat"]["response"]["body"]["object"] == "chat.completion"
    (choice,) = results["r29"]["response"]["body"]["choices"]
    assert choice["token_ids"] == server.complete([29, 3], max_tokens=100)["token_ids"]
