"""Every case is parsed whole, a character at a time and in random pieces, with the same result."""

import json
import random
import re
from itertools import groupby, pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.text.conversation import Tool, ToolOffer
from router.text.events import CallStart, TextDelta, fold
from router.text.parsers.reply_parser import FORMS, ReplyParser, Thought
from router.text.parsers.xml_calls import TaggedForm
from tests.support.serving.agents import call

HERMES, XML, MISTRAL, MISTRAL_ARGS, LLAMA = FORMS[:5]
NAMED = {form.name: form for form in FORMS}
TAGGED = [form for form in FORMS if isinstance(form, TaggedForm)]
EACH_FORM = pytest.mark.parametrize("form", FORMS, ids=lambda form: type(form).__name__)
PROPERTIES = {
    "text": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"$ref": "#/$defs/count"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "day": {"type": "string", "format": "date"},
}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"count": {"type": "integer"}}}
TOOLS = [Tool("f", PARAMETERS, False, ""), Tool("g", {}, False, "")]


def events_of(pieces, form, thought=Thought.OPTIONAL, several=True, tools=TOOLS):
    parser = ReplyParser(thought, form, ToolOffer((), tools, may_call_several=several))
    return [e for i, piece in enumerate(pieces, 1) for e in parser.push(piece, i == len(pieces))]


def joined(events):
    return [
        (kind[0].__name__, "".join(e.name if kind[0] is CallStart else e.text for e in group))
        for kind, group in groupby(events, lambda e: (type(e), getattr(e, "number", None)))
    ]


def parse(text, form=HERMES, **options):
    """Return the reasoning, the text, and each call's name and arguments."""
    rng, whole = random.Random(text), events_of([text], form, **options)
    cuts = [sorted(rng.choices(range(len(text) + 1), k=count)) for count in (1, 4, 12)]
    for cut in [range(len(text)), *cuts]:
        pieces = [text[start:stop] for start, stop in pairwise([0, *cut, len(text)])]
        assert joined(events_of(pieces, form, **options)) == joined(whole)
    reasoning, content, calls = fold(whole)
    return reasoning, content, [(c.start.name, "".join(c.arguments)) for c in calls.values()]


def written(form, *calls):
    return form.write([{"name": name, "arguments": arguments} for name, arguments in calls])


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@EACH_FORM
def test_a_marker_in_an_argument_stays_in_it(form):
    text = '</tool_call> "}] </function>\n</parameter>\n <tool_call> [TOOL_CALLS] </think>\\'
    _, content, calls = parse(written(form, ("f", {"text": text})), form)
    assert (content, decoded(calls)) == ("", [("f", {"text": text})])


@EACH_FORM
def test_parallel_calls_in_one_step_have_their_own_numbers_and_ids(form):
    events = events_of([written(form, ("g", {}), ("f", {"count": 1}))], form)
    first, second = (event for event in events if isinstance(event, CallStart))
    assert [(each.number, each.name) for each in (first, second)] == [(0, "g"), (1, "f")]
    assert first.id != second.id
    assert form.name == "kimi_k2" or form.template_id(first.id, "g", 0) == first.id


@EACH_FORM
def test_a_call_without_arguments_has_an_empty_object(form):
    text = written(form, ("g", {}), ("f", {"count": 1}))
    assert parse(text, form) == ("", "", [("g", "{}"), ("f", '{"count": 1}')])


@EACH_FORM
def test_only_the_first_call_is_read_if_no_more_are_allowed(form):
    assert parse(written(form, ("g", {}), ("f", {})), form, several=False) == (
        "",
        "",
        [("g", "{}")],
    )


@EACH_FORM
def test_a_call_that_is_cut_short_gains_no_braces(form):
    arguments = {"text": 'a "b"', "count": 12, "note": "c", "items": [{"d": []}]}
    text, complete = written(form, ("f", arguments)), json.dumps(arguments)
    for length in range(len(text)):
        _, content, calls = parse(text[:length], form)
        if calls:
            assert not content
            so_far = calls[0][1].removesuffix("\\n")
            assert complete.startswith(so_far) or form in TAGGED
            last = form.end_function[-2:] if form in TAGGED else "]}"
            assert (so_far == complete) <= (length >= text.index(last, text.rindex("[]")))
        else:
            assert content == text[:length]


@EACH_FORM
def test_arguments_stream_as_they_are_written(form):
    text = written(form, ("f", {"text": "a long story"}))
    parser = ReplyParser(Thought.NONE, form, ToolOffer((), TOOLS))
    (begun,) = fold(parser.push(text.partition(" story")[0], is_last=False)).calls.values()
    assert "".join(begun.arguments) == '{"text": "a long'


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "Use <tool_call> and </tool_call> for that. \n"),
        (HERMES, call("no name", a=1)),
        (HERMES, 'Send {"name": "f", "arguments": {}}'),
        (HERMES, '{"name": "f", "arguments": {}} is a call.'),
        (HERMES, '{"name": "Ann"}'),
        (XML, "Begin with <function=f> and go on."),
        (HERMES, '<tool_call>{"name": 5}</tool_call> <tool_call>{"name": "f", "x": 1}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, "a < b, and <tool_ca"),
        (HERMES, " <thinker> I <think> so"),
        (XML, "<tool_call>\n<function=no name>\n</function>\n</tool_call>"),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, ' {"answer": {"name": "f", "parameters": {}}}'),
        (LLAMA, 'Call it with {"name": "f", "parameters": {}}.'),
        (MISTRAL, "[TOOL_CALLS] [1, 2] [TOOL_CALLS]nothing"),
        (NAMED["glm45"], "Use <tool_call> and </tool_call>, or <tool_call>f\nalone."),
        (NAMED["kimi_k2"], "<|tool_calls_section_begin|> opens <|tool_call_begin|>f here."),
        (NAMED["minimax_m2"], 'Write <invoke name="f"> inside <minimax:tool_call> for it.'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(form, text):
    assert parse(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>\n'),
        (HERMES, '<tool_call> {"name":"f","parameters":{"a": 1}}'),
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": 1}\n</tool_call>'),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]'),
        (MISTRAL, '[TOOL_CALLS]f{"a": 1}'),
        (XML, "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"),
        (NAMED["glm45"], "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
        (NAMED["glm47"], "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1\n</tool_call>"),
        (NAMED["minimax_m2"], '<invoke name="f"><parameter name="a">1</parameter></invoke>'),
        (NAMED["minimax_m2"], "<invoke name='f'><parameter name=a>1</parameter></invoke>"),
        (NAMED["minimax_m2"], "<invoke name=f><parameter name='a'>1</parameter></invoke>"),
        (
            NAMED["kimi_k2"],
            "<|tool_calls_section_begin|>\n<|tool_call_begin|> f:12 <|tool_call_argument_begin|> "
            '{"a": 1} <|tool_call_end|>\n<|tool_calls_section_end|>',
        ),
    ],
)
def test_other_spellings_of_a_call_are_read(form, text):
    assert parse(text, form) == ("", "", [("f", '{"a": 1}')])


@EACH_FORM
def test_a_call_to_a_tool_that_is_not_listed_is_a_call(form):
    assert parse(written(form, ("other", {"a": 1})), form) == ("", "", [("other", '{"a": 1}')])


@EACH_FORM
def test_a_call_to_a_listed_tool_that_the_choice_rules_out_stays_text(form):
    offer, text = ToolOffer([{"function": {"name": "h"}}], TOOLS), written(form, ("h", {}))
    assert fold(ReplyParser(Thought.NONE, form, offer).push(text, True)) == ("", text, {})


@pytest.mark.parametrize(
    ("form", "lead"), [(HERMES, ""), (HERMES, "So:"), (XML, ""), (XML, "So:"), (MISTRAL, "")]
)
def test_a_call_without_its_opening_marker_is_read_unless_its_tool_is_strict(form, lead):
    calls = [("f", {"text": "a", "count": 1}), ("g", {})]
    text = lead + written(form, *calls).replace(form.marker, "")
    _, content, read = parse(text, form)
    assert (content, decoded(read)) == (lead, calls)
    strict = [Tool(name, PARAMETERS, True, "") for name in "fg"]
    assert parse(text, form, tools=strict) == ("", text, [])


@pytest.mark.parametrize("line_break", ["\n", ""])
def test_a_tagged_call_keeps_its_arguments_whichever_closing_tags_are_left_out(line_break):
    calls = [("f", {"text": "a", "count": 1, "note": "b"}), ("f", {"flag": True})]
    pieces = re.split("(</parameter>\n|</function>\n)", written(XML, *calls))
    for kept in product([0, 1], repeat=len(pieces) // 2):
        text = "".join(piece * (i % 2 == 0 or kept[i // 2]) for i, piece in enumerate(pieces))
        _, content, read = parse(text.replace("\n", line_break), XML)
        assert (content, decoded(read)) == ("", calls), text


@pytest.mark.parametrize(
    "text",
    [
        "a\n</function>\n</tool_call>\n<tool_call>\nb",
        "a\n</parameter>\n</tool_call>",
        "a <parameter=count> b\n<parameter=other>\n<parameter=text>",
    ],
)
def test_tags_in_a_value_that_is_closed_stay_in_it(text):
    assert decoded(parse(written(XML, ("f", {"text": text})), XML)[2]) == [("f", {"text": text})]


@EACH_FORM
def test_calls_that_end_an_unclosed_thought_are_calls(form):
    text = written(form, ("f", {"text": "a"}), ("g", {}))
    assert parse(f"<think>Hm.{text}\n", form) == ("Hm.", "", [("f", '{"text": "a"}'), ("g", "{}")])
    assert parse(f"<think>Hm.{text}</think>No.", form) == (f"Hm.{text}", "No.", [])
    begun = text[: text.rindex(f"a{form.value_end}" if form in TAGGED else 'a"')]
    assert parse(f"<think>Hm.{begun}", form) == (f"Hm.{begun}", "", [])


@pytest.mark.parametrize("form", TAGGED, ids=lambda form: form.name)
def test_a_tagged_value_keeps_its_white_space_and_the_tags_that_it_quotes(form):
    for text in ("\n a\n\n", f"a{form.end_parameter}b", f"{form.tail}{form.closing}{form.marker}b"):
        calls = [("f", {"text": text, "count": 1}), ("g", {})]
        _, content, read = parse(f"So.\n{written(form, *calls)}\nDone.", form)
        assert (content, decoded(read)) == ("So.\nDone.", calls)


@pytest.mark.parametrize("form", TAGGED, ids=lambda form: form.name)
def test_a_key_that_is_cut_short_arrives_as_it_was_written(form):
    text = written(form, ("f", {"count": 1, "text": "a"})).partition("ext")[0]
    assert parse(text, form) == ("", "", [("f", '{"count": 1, "t')])


def test_a_tag_that_announces_a_string_decides_where_the_schema_does_not():
    calls = [("f", {"note": "null", "other": "12"}), ("f", {"note": None, "other": 12})]
    form = NAMED["deepseek_v32"]
    assert decoded(parse(written(form, *calls), form)[2]) == calls
    assert parse(written(form, ("f", {"count": "12"})), form)[2] == [("f", '{"count": 12}')]


@EACH_FORM
def test_a_name_may_have_dots_and_colons(form):
    assert parse(written(form, ("a.b:1", {})), form)[2] == [("a.b:1", "{}")]


def test_a_call_that_an_unclosed_thought_only_considers_stays_in_it():
    considered = f"Perhaps {call('f')}, or rather"
    assert parse(considered + call("g"), thought=Thought.OPEN) == (considered, "", [("g", "{}")])


def test_a_call_ends_with_its_object_if_the_closing_marker_never_comes():
    text = 2 * (call("g").removesuffix("</tool_call>") + "Done. ")
    assert parse(text)[1:] == ("\nDone.\nDone. ", [("g", "{}")] * 2)
    assert parse(text, several=False)[2] == [("g", "{}")]


def test_text_that_fits_a_format_holds_no_calls():
    text = json.dumps({"a": "use <tool_call><function=f></function> so"})
    parser = ReplyParser(Thought.NONE, XML, ToolOffer((), TOOLS), has_format=True)
    assert parser.push(text, is_last=True) == [TextDelta(text)]


def test_broken_arguments_end_with_their_call_and_the_next_is_read():
    broken = '<tool_call>{"name": "f", "arguments": {"a": [oops</tool_call>'
    assert parse(broken + call("g"))[1:] == ("", [("f", '{"a": [oops'), ("g", "{}")])


@pytest.mark.parametrize("form", [HERMES, MISTRAL, MISTRAL_ARGS, LLAMA])
def test_line_breaks_and_stray_backslashes_in_arguments_arrive_as_valid_json(form):
    script = "grep '\\d+' \\\n\tnotes.txt\n"
    text = written(form, ("f", {"text": 'SCRIPT"\\'})).replace("SCRIPT", script)
    assert decoded(parse(text, form)[2]) == [("f", {"text": script + '"\\'})]


def test_the_tags_that_were_read_before_a_call_broke_do_not_become_text():
    text = written(XML, ("f", {"text": "a"})).replace("</function>", "<parameter=<oops")
    assert parse(text, XML)[1:] == ("<oops\n</tool_call>", [("f", '{"text": "a"')])


def test_white_space_beside_a_call_is_dropped_but_words_stay_apart():
    assert parse(f"Before. \n{call('g')}\n{call('g')}\nAfter.\n")[1] == "Before.\nAfter.\n"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("text", text, text) for text in ("12", "null", '"a"', " a\n\n", "")],
        ("note", "null", None),
        ("note", '"12"', '"12"'),
        ("count", " 12 ", 12),
        ("count", "many", "many"),
        ("flag", "True", True),
        ("items", "['a', None]", ["a", None]),
        ("items", "[NaN]", "[NaN]"),
        ("day", "2027", "2027"),
        *[("day", text, text) for text in ('"a\\n"', "'a' 'b'")],
        ("other", '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_gives_the_type_of_a_tagged_value(key, text, value):
    assert decoded(parse(written(XML, ("f", {key: text})), XML)[2]) == [("f", {key: value})]


@pytest.mark.parametrize(
    ("thought", "text", "reasoning", "content"),
    [
        (Thought.OPTIONAL, "\n<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (Thought.OPTIONAL, "<think>\n\n</think>\n\n</think>", "", "</think>"),
        (Thought.OPEN, "Hm.</think>Yes.", "Hm.", "Yes."),
        (Thought.OPEN, f"Perhaps {call('g')} </thi", f"Perhaps {call('g')} </thi", ""),
        (Thought.NONE, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_a_thought_is_split_from_the_text(thought, text, reasoning, content):
    assert parse(text, thought=thought) == (reasoning, content, [])


def test_without_tools_no_text_is_held_back():
    parser = ReplyParser(Thought.NONE, HERMES, ToolOffer())
    assert parser.push("a <tool_call ", is_last=False) == [TextDelta("a <tool_call ")]


FRAMING = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
    ),
    *(
        '{"name": "f", "arguments": ',
        '{"name": "g", "parameters": ',
        '"name": "f"',
        '"arguments": ',
    ),
    *("<function=f>", "</function>", "<parameter=text>", "<parameter=count>", "</parameter>"),
    *'{}[]",;\\ \n<f',
]
OWN_WORDS = "ЖЯ🙂"  # no framing has these


@EACH_FORM
@settings(max_examples=40)
@given(data=st.data())
def test_any_cutting_of_any_text_gives_the_same_events_and_loses_nothing(form, data):
    valid = written(form, ("f", {"text": "Ж", "items": ["Я"]}))
    parts = st.sampled_from([*FRAMING, *re.findall("<.*?>", valid), *OWN_WORDS]) | st.builds(
        lambda length: valid[:length], st.integers(0, len(valid) + 20)
    )
    text = "".join(data.draw(st.lists(parts, max_size=10)))
    options = {"thought": data.draw(st.sampled_from(Thought))}
    reasoning, content, calls = parse(text, form, **options)
    kept = reasoning + content + "".join(map("".join, calls))
    assert all(kept.count(letter) == text.count(letter) for letter in OWN_WORDS)
    assert calls or "<think>" in text or options["thought"] is Thought.OPEN or content == text


@EACH_FORM
@pytest.mark.parametrize("unit", [" ", "<tool_call>{", '"', "</parameter>"])
def test_the_text_that_waits_to_be_read_stays_short(form, unit):
    """So each piece costs the same, however long the reply has become."""
    parser = ReplyParser(Thought.OPTIONAL, form, ToolOffer((), TOOLS))
    parser.push(written(form, ("f", {"text": "?"})).partition("?")[0], is_last=False)
    for piece in unit * 100:
        parser.push(piece, is_last=False)
        assert len(parser.answer._scanner._text) < 60


def read_turn(form, text, ends_turn=True):
    """Return the arguments of a reply's calls to `t`, which arrives a character at a time."""
    tool = Tool("t", {"properties": {"a": {"type": "string"}}}, False, "")
    answer = ReplyParser(Thought.NONE, FORMS[form], ToolOffer((), [tool])).answer
    events = [event for character in text for event in answer.push(character, is_last=False)]
    reply = fold(events + answer.push("", is_last=True, ends_turn=ends_turn))
    assert not reply.text
    return ["".join(call.arguments) for call in reply.calls.values()]


def test_a_tagged_call_without_closing_tags_ends_at_the_next_call_or_with_the_turn():
    call = "<function=t>\n<parameter=a>\nx\n</parameter>\n"
    for following in (f"{call}</function>", f"<tool_call>\n{call}"):
        assert read_turn(1, f"<tool_call>\n{call}{following}") == ['{"a": "x"}'] * 2
    assert read_turn(1, f"<tool_call>\n{call}", ends_turn=False) == ['{"a": "x"']
    assert read_turn(1, "<tool_call>\n<function=t>\n<parameter=a>\nx") == ['{"a": "x']


@pytest.mark.parametrize("indent", [0, 2, 4, "\t"])
def test_an_indented_call_without_its_marker_is_a_call(indent):
    assert read_turn(0, json.dumps({"name": "t", "arguments": {}}, indent=indent)) == ["{}"]
