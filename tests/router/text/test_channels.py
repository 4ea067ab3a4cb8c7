"""Harmony's messages, which are parsed whole and a character at a time with the same result."""

import random

import pytest

from router.text.conversation import Tool, ToolOffer
from router.text.events import fold
from router.text.markers import HARMONY
from router.text.parsers.json_calls import Harmony
from router.text.parsers.reply_parser import ReplyParser, Thought
from stage.api import FinishReason
from tests.router.text.test_thoughts import generate

NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
OFFER = ToolOffer((), [Tool("f", {}, False, "")])


def create(thought=Thought.OPTIONAL, has_format=False, offer=OFFER):
    return ReplyParser(thought, Harmony(), offer, has_format, HARMONY)


def parse(text, **options):
    results = []
    for pieces in [text], [*text, ""]:
        parser = create(**options)
        events = [e for i, p in enumerate(pieces, 1) for e in parser.push(p, i == len(pieces))]
        reasoning, content, calls = fold(events)
        read = [(call.start.name, "".join(call.arguments)) for call in calls.values()]
        results.append((reasoning, content, read))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=functions.f code",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=f<|channel|>commentary",
    ],
)
@pytest.mark.parametrize("thought", ["", THOUGHT])
def test_a_message_with_a_recipient_is_a_call(thought, header):
    expected = ("Hm." * bool(thought), "", [("f", '{"a": 1}')])
    assert parse(f'{thought}{header}<|message|>{{"a": 1}}') == expected


def test_a_message_for_a_recipient_that_is_no_call_loses_only_its_header():
    code = f"<|channel|>analysis to=python code<|message|>print(1){NEXT}"
    assert parse(f"{code}{FINAL}One.") == ("print(1)", "One.", [])
    assert parse(CALL.replace('{"a": 1}', "a = 1")) == ("", "a = 1", [])
    assert parse(CALL, offer=ToolOffer((), [])) == ("", '{"a": 1}', [])


def test_messages_of_one_kind_are_joined_in_any_order():
    lead = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    text = f"{THOUGHT}{lead}{THOUGHT}{CALL}{NEXT}{CALL}{NEXT}{FINAL}Done.<|end|>"
    assert parse(text) == ("Hm.\nHm.", "Wait.\nDone.", [("f", '{"a": 1}')] * 2)


def test_a_thought_that_is_not_split_off_is_text_without_its_header():
    assert parse(f"{THOUGHT}{FINAL}Yes.", thought=Thought.NONE) == ("", "Hm.\nYes.", [])


@pytest.mark.parametrize("text", ["No header.", " to=be", "Say <|end|> or <|channel|> to end"])
def test_text_that_is_no_header_is_kept(text):
    assert parse(text) == parse(FINAL + text) == ("", text, [])


def test_a_header_inside_json_stays_in_it():
    quoted = f'{{"a": "{NEXT}{FINAL}"}}'
    assert parse(CALL.replace('{"a": 1}', quoted)) == ("", "", [("f", quoted)])
    assert parse(FINAL + quoted, has_format=True) == ("", quoted, [])


def test_a_header_that_the_limit_cuts_is_dropped():
    text = f"{THOUGHT}<|channel|>commentary to=functions.f"
    assert generate(text, 1, create()) == (("Hm.", "", {}), FinishReason.LENGTH)


def test_stop_strings_see_neither_the_thought_nor_the_headers():
    reply = generate(f"{THOUGHT}{FINAL}Yes. No", 1, create(), [".", "final"])
    assert reply == (("Hm.", "Yes", {}), FinishReason.STOP)


def test_any_row_of_markers_loses_no_text():
    parts = [THOUGHT, FINAL, CALL, NEXT, "<|end|>", "<|channel|>", "<|message|>", *'🙂🙂{"} \n']
    for seed in range(200):
        text = "".join(random.Random(seed).choices(parts, k=8))
        assert str(parse(text)).count("🙂") == text.count("🙂"), text
