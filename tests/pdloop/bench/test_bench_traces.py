"""Traces in every spelling, and the workloads that are made of them."""

import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdloop.bench import workload
from pdloop.bench.traces import read_trace
from stage.api import SetupError
from tests.support import SHARED

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
WHEN = "2023-11-16 18:15:46"
DATES = [
    "{:%Y-%m-%d %H:%M:%S.%f}0".format,
    "{:%Y-%m-%dT%H:%M:%S.%f}Z".format,
    "{:%Y/%m/%d %H:%M:%S.%f}".format,
    "{:%d.%m.%Y %H:%M:%S,%f}".format,
    "{:%d/%m/%y %H:%M:%S.%f}".format,
    "{:%m/%d/%Y %I:%M:%S.%f %p}".format,
    "{:%d-%b-%Y %H:%M:%S.%f}".format,
    "{:%B %d, %Y %H:%M:%S.%f}".format,
    lambda moment: f"{(moment - datetime(1899, 12, 30)) / timedelta(days=1):.10f}",
    lambda moment: f"{(moment - datetime(1970, 1, 1)).total_seconds():.3f}".replace(".", ","),
]
NUMBERS = [
    str,
    "{:,}".format,
    "{:.1f}".format,
    "{:.5E}".format,
    lambda n: f"{n:,}".replace(",", "\u00a0"),
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def write(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return write


TRACES = SHARED / "traces"


def mooncake(*rows):
    names = "timestamp", "input_length", "output_length", "hash_ids"
    return "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)


def shared(name):
    if not (TRACES / name).is_file():
        pytest.skip(f"the trace {name} is not beside this clone")
    return TRACES / name


def prompts(load):
    return [request.prompt.tolist() for request in load.requests]


def common_prefix(prompts):
    return next(n for n, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_a_trace_saved_by_a_spreadsheet_reads_the_same(file, random):
    delimiter, case = random.choice(",;\t"), random.choice([str, str.upper, str.lower])
    date, number = random.choice(DATES), random.choice(NUMBERS)
    order, quote_all = random.sample(range(4), 4), random.random() < 0.3
    start = datetime(2023, 11, 30, 23, 59, 58)  # the month changes within the trace
    offsets = [0, *sorted(random.randrange(5000) / 1000 for _ in range(4))]
    rows = [(offset, random.randrange(20_000), random.randrange(999)) for offset in offsets]

    def line(*cells):
        cells = [cells[place] for place in order]
        return delimiter.join(f'"{c}"' if quote_all or delimiter in c else c for c in cells)

    lines = random.choice([[], ["Größe, by request"], [line("Export", "", "", ""), ""]])
    lines.append(line(*map(case, ["TIMESTAMP", "Context Tokens", "GeneratedTokens", "Note"])))
    for offset, tokens_in, tokens_out in rows:
        moment = date(start + timedelta(seconds=offset))
        lines.append(line(moment, number(tokens_in), number(tokens_out), "x"))
        lines += random.choice([[], [], [""], [delimiter * 3]])
    text = random.choice(["\n", "\r\n", "\r"]).join(lines)
    read = read_trace(file(text, random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    assert [row[1:3] for row in read] == [row[1:] for row in rows]
    assert [row.time_s for row in read] == pytest.approx(offsets, abs=1e-4)


def test_json_lines_may_have_a_mark_a_title_empty_rows_and_other_letter_case(file):
    clean = mooncake((0, 600, 5, [0, 1]), (1500, 9, 7, [2]))
    expected = [(0, 600, 5, (0, 1)), (1.5, 9, 7, (2,))]
    assert read_trace(file(clean)) == expected
    assert read_trace(file("Title\n" + clean.upper().replace("\n", "\r\n\r\n"), "utf-8-sig")) == (
        expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        ("PK\x03\x04", "save it as CSV"),
        ("title\nTIMESTAMP;ContextTokens\n", "line 2: .* no column GeneratedTokens"),
        (f"{HEADER}\n{WHEN},1.5,2", "line 3: ContextTokens is '1.5', not a whole"),
        (f"{HEADER}{WHEN},1,-2", "line 2: GeneratedTokens is '-2'"),
        (f"{HEADER}{WHEN},1", "line 2: GeneratedTokens is empty"),
        (f"{HEADER}{WHEN},1,234,5", "line 2: more cells"),
        (f"{HEADER}{WHEN},3.000,5", "line 2: .* decimals or thousands"),
        (f'{HEADER}{WHEN},"1,2\n{WHEN},1,2', "line 2: not valid CSV"),
        (f"{HEADER}15:46.7,1,2", "line 2: .* has lost its date"),
        (f"{HEADER}23:59:58,1,2\n00:00:01,1,2", "line 2: .* has lost its date"),
        (f"{HEADER}11/16/2023 18:15,1,2", "line 2: .* has lost its seconds"),
        (f"{HEADER}2023-11-16,1,2", "line 2: .* has no time of day"),
        (f"{HEADER}2023-11-31 10:00:00,1,2", "line 2: .* is not a date"),
        (f"{HEADER}12,1,2", "line 2: .* nor Unix time"),
        (f"{HEADER}1/2/2024 23:59:00,1,2\n2/2/2024 0:00:00,1,2", "line 3: .* its month first"),
        (f"{HEADER}13/2/2024 1:00,1,2\n2/13/2024 1:00,1,2", "line 3: .* has no month where"),
        (mooncake((0, 1, 1, [])) + '{"timestamp": 1', "line 2: .* truncated"),
        ('\n{"timestamp": 1, "input_length": 2}', "line 2: .* `output_length`"),
    ],
)
def test_a_trace_that_cannot_be_read_for_sure_names_the_line_and_the_cause(file, text, message):
    with pytest.raises(SetupError, match=message):
        read_trace(file(text))


def test_the_order_of_day_and_month_may_stay_unknown_within_one_day(file):
    rows = read_trace(file(f"{HEADER}1/2/2024 10:00:00,1,2\n1/2/2024 10:00:03,1,2"))
    assert [row.time_s for row in rows] == [0, 3]


@pytest.mark.parametrize("shrink", [1, 5, 16])
def test_prompts_share_exactly_the_blocks_that_the_trace_names(file, shrink):
    rows = [(0, 1536, 9, [0, 1, 2]), (0, 1100, 9, [0, 1, 3]), (0, 600, 9, [0, 4]), (0, 90, 9, [5])]
    made = prompts(workload.from_trace(file(mooncake(*rows)), shrink=shrink, vocab_size=16))
    assert [len(prompt) for prompt in made] == [round(row[1] / shrink) for row in rows]
    common = [common_prefix([made[0], other]) for other in made[1:]]
    assert common == [round(1024 / shrink), round(512 / shrink), 0]


def test_prompts_of_a_fixed_shape_differ_from_their_first_token_and_fit_the_vocabulary():
    made = prompts(workload.fixed(8, 1, 100, vocab_size=259))
    assert len({prompt[0] for prompt in made}) == 100
    assert max(map(max, made)) < 259


def test_prompts_repeat_only_with_the_seed_of_an_earlier_run():
    first = workload.fixed(8, 1, 2)
    assert prompts(workload.fixed(8, 1, 2)) != prompts(first)
    assert prompts(workload.fixed(8, 1, 2, seed=first.source.seed)) == prompts(first)


def test_a_trace_that_cannot_give_what_is_asked_says_so(file):
    path = file(mooncake((0, 10, 10, []), (0, 50, 10, [])))
    for options, message in [
        ({"skip": 2}, "leaves none of the 2"),
        ({"max_len": 19}, "leaves out every request"),
        ({"max_len": 20, "requests": 2}, "has only 1"),
    ]:
        with pytest.raises(SetupError, match=message):
            workload.from_trace(path, **options)


def test_the_published_azure_trace_gives_the_lengths_that_peers_are_compared_on():
    path = shared("azure_conv_2023.csv")
    assert read_trace(path)[1] == (pytest.approx(4.314579), 396, 109, ())
    load = workload.from_trace(path, skip=1000, requests=24, max_len=4096)
    assert round(sum(map(len, prompts(load))) / 24) == 800
    assert round(sum(request.output_len for request in load.requests) / 24) == 210
    assert (load.source.left_out, load.requests[0].time_s) == (5, 0)


def test_the_published_mooncake_trace_keeps_its_shared_prefix_when_shrunk():
    path = shared("mooncake_conversation.jsonl")
    assert len(read_trace(path)) == 2000
    assert common_prefix(prompts(workload.from_trace(path, requests=6, shrink=16))) == 32
