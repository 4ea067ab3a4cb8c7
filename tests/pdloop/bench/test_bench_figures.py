"""From chunks to token times, from records to a summary, and from saved results to a plot."""

import json

import pytest
from msgspec.structs import replace

from pdloop.bench import plot, workload
from pdloop.bench.report import report
from pdloop.bench.result import Failure, Percentiles, Record, Settings, WorkloadSource, load
from pdloop.bench.runner import arrivals
from pdloop.bench.stream import StreamedReply
from pdloop.bench.summary import summarise
from pdloop.client.http import RequestError
from pdloop.client.sse import SseParser
from stage.api import SetupError
from tests.support import ROOT
from tests.support.serving.fake_server import event, usage

VERSION_1 = ROOT / "tests/compatibility/result-v1.json"
CLOSING = event("", "length")


def settings(requests, **fields):
    source = WorkloadSource(requests=requests, seed=0, input_len=10, output_len=3)
    return Settings(url="", model="", workload=source, timeout_s=1, **fields)


def record(**changes):
    fields = {"index": 0, "input_len": 10, "output_len": 3, "start_s": 0, "end_s": 2}
    fields |= {"ttft_ms": 100, "gaps_ms": [10, 20], "output_tokens": 3, "has_usage": True}
    return Record(**fields | changes)


@pytest.mark.parametrize(
    ("events", "times", "tokens"),
    [
        pytest.param([event(""), event(""), CLOSING, usage(3)], [0, 1, 2], 3, id="no text"),
        pytest.param([event("ab"), event("c", "length"), usage(3)], [0, 1], 3, id="two in a chunk"),
        pytest.param([event(), event(), event(), CLOSING, usage(3)], [0, 1, 2], 3, id="closing"),
        pytest.param([event(""), event(), event("b", "stop"), usage(2)], [1, 2], 2, id="opening"),
        pytest.param([event(), event(), event(), CLOSING], [0, 1, 2], None, id="no usage"),
        pytest.param(
            [event(), event("é"), event("", "length", usage={"completion_tokens": 3})],
            [0, 1],
            3,
            id="held back, as by llama.cpp",
        ),
    ],
)
def test_only_chunks_that_hold_a_token_are_timed(events, times, tokens):
    stream, parser = StreamedReply(), SseParser()
    for now, data in enumerate(events):
        assert parser.feed(b": ping\r\n" + data[:9]) == []
        (parsed,) = parser.feed(data[9:].replace(b"\n", b"\r\n"))
        stream.add_event(parsed, now)
    stream.check_finished()
    assert (stream.token_times(3), stream.output_tokens) == (times, tokens)


@pytest.mark.parametrize("line", [b"error: out of memory", b'error: {"message": "out of memory"}'])
def test_an_error_in_a_field_of_its_own_keeps_its_message(line):
    (parsed,) = SseParser().feed(line + b"\r\n")
    with pytest.raises(RequestError, match=r"^out of memory$"):
        StreamedReply().add_event(parsed, 0)


def test_failed_requests_take_time_and_add_nothing_to_throughput():
    failed = record(failure=Failure("timeout"), end_s=4, gaps_ms=[900], cached_tokens=9)
    summary = summarise([record(cached_tokens=4), record(gaps_ms=[30]), failed], settings(4))
    assert (summary.completed, summary.failed, summary.unfinished) == (2, 1, 1)
    assert (summary.requests_per_s, summary.output_tokens_per_s) == (0.5, 1.5)
    assert summary.gap_ms == Percentiles(20, 28, 29.8)
    assert (summary.cached_tokens, summary.good) == (4, None)


def test_goodput_counts_whole_replies_within_every_limit():
    bad = [{"ttft_ms": 101}, {"gaps_ms": [1, 21]}, {"output_tokens": 2}, {"failure": Failure("x")}]
    records = [record(), *(record(**changes) for changes in bad)]
    summary = summarise(records, settings(5, max_ttft_ms=100, max_gap_ms=20))
    assert (summary.good, summary.goodput_per_s, summary.short) == (1, 0.5, 1)
    assert summarise(records, settings(5, max_gap_ms=20)).good == 2


def test_poisson_arrivals_have_the_rate_asked_for():
    due = arrivals(workload.fixed(1, 1, 2000, seed=1), settings(2000, rate=50))
    assert (due[0], due[-1]) == (0, pytest.approx(40, rel=0.1))


def test_a_result_of_version_1_opens_in_every_release():
    result = load(VERSION_1)
    assert (result.summary.completed, result.summary.failures) == (2, {"HTTP 503": 1})
    assert summarise(result.requests, result.settings) == result.summary
    assert "1 with HTTP 503: busy" in report(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "summary": []}, "version 2.* upgrade pdloop"),
        ({"format": "other"}, "not a result of pdloop bench"),
        ({"format": None}, "not a result of pdloop bench"),
        ({"summary": {}}, "damaged"),
    ],
)
def test_a_newer_or_foreign_file_is_named_as_such(tmp_path, changes, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    with pytest.raises(SetupError, match=message):
        load(tmp_path / "r.json")


def test_rounds_of_one_label_are_one_point_and_no_failure_is_hidden():
    saved = load(VERSION_1)

    def result(label, rate, gap, failed=0):
        gap_ms = gap and Percentiles(1, 1, gap)
        summary = replace(saved.summary, requests_per_s=rate, gap_ms=gap_ms, failed=failed)
        return replace(saved, label=label, summary=summary)

    rounds = [result("a", 1, 30), result("a", 9, 10), result("a", 2, 80)]
    figure = plot.draw([*rounds, result("b", 3, 50, failed=2), result("c", 0, None, failed=3)])
    labels = {text.get_text(): text.xy for text in figure.axes[0].texts}
    assert labels == {"a": (30, 2), "b (2 failed)": (50, 3)}
    assert "c (3 failed)" in figure.get_supxlabel()


def test_results_under_different_loads_are_not_rounds():
    saved = load(VERSION_1)
    other = replace(saved, settings=replace(saved.settings, clients=64))
    assert ["64 clients" in point.label for point in plot.points([saved, other])] == [False, True]
