"""Structured output through real clusters."""

import json
import re

import jsonschema
import psutil
import pytest

from tests.support.serving.agents import SCHEMA, json_format
from tests.support.serving.cluster import at_once, until
from tests.support.serving.http import assert_refused, chat, ids

pytestmark = pytest.mark.slow

YES_OR_NO = {"regex": "yes|no", "choice": ["yes", "no"], "grammar": 'root ::= "yes" | "no"'}


def texts(server, **fields):
    """The text of a chat and that of a completion, each of which has ended by itself."""
    fields = {"max_tokens": 150, "temperature": 1, "seed": 1, "ignore_eos": False} | fields
    response = chat(server, **fields)
    assert response.status_code == 200, response.text
    choices = response.json()["choices"][0], server.complete("Hi", **fields)
    assert [choice["finish_reason"] for choice in choices] == ["stop", "stop"]
    return choices[0]["message"]["content"], choices[1]["text"]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": json_format()},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True, "min_tokens": 140},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_spelling_of_a_schema_is_followed_also_with_drafts(guarded, fields):
    for text in texts(guarded, **fields):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("kind", YES_OR_NO)
def test_each_spelling_of_the_other_formats_is_followed(server, kind):
    for fields in (
        {"structured_outputs": {kind: YES_OR_NO[kind]}},
        {f"guided_{kind}": YES_OR_NO[kind]},
    ):
        assert {*texts(server, **fields)} <= {"yes", "no"}


def test_json_object_gives_an_object(server):
    bias = dict.fromkeys(ids(server, '"}'), 8)
    for text in texts(server, response_format={"type": "json_object"}, logit_bias=bias):
        assert isinstance(json.loads(text), dict)


def test_a_bias_for_white_space_cannot_keep_a_reply_from_ending(server):
    bias = dict.fromkeys(ids(server, " \n"), 100)
    for text in texts(server, response_format=json_format(), logit_bias=bias):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("effort", ["none", "high"])
def test_the_content_fits_the_schema_with_thinking_on_and_off(scripted, effort):
    bias = dict.fromkeys(ids(scripted, "</think>"), 5)
    fields = {"logit_bias": bias, "temperature": 1, "seed": 4, "max_tokens": 400}
    fields |= {"reasoning_effort": effort, "response_format": json_format()}
    message = chat(scripted, **fields).json()["choices"][0]["message"]
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert ("reasoning" in message) == (effort == "high")


def chain(length):
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": json_format({"items": {"if": {}}})},
            "response_format.json_schema.schema.items",
        ),
        ({"response_format": json_format({"const": "x" * 2**19})}, "limit of 524288 bytes"),
        ({"response_format": json_format({"const": "x" * 2**18}), "n": 99}, "99 sequences"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "response_format": json_format()}, "keep one"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_format_is_a_400_that_names_the_place(server, fields, words):
    for response in (chat(server, **fields), server.post("Hi", **fields)):
        assert_refused(response, 400, next(iter(fields)), words)


def test_a_grammar_that_hangs_or_crashes_the_compiler_harms_only_its_request(scripted):
    hostile = {"guided_regex": "a?" * 100_000}, {"guided_json": chain(3000)}, {"guided_regex": "a"}
    slow, deep, harmless = at_once(
        lambda fields: chat(scripted, reasoning_effort="none", **fields), hostile
    )
    assert_refused(slow, 400, "guided_regex", "limit of 1 s")
    assert_refused(deep, 400, "guided_json", "nested too deeply")
    assert harmless.json()["choices"][0]["message"]["content"] == "a"


def test_a_compiler_that_was_killed_is_replaced(server):
    def builders():
        children = server.router.children()
        return [child for child in children if re.search("builder", str(child.cmdline()))]

    assert texts(server, guided_choice=["a"]) == ("a", "a")
    pids = [each.kill() or each.pid for each in builders()]
    until(lambda: pids and not any(map(psutil.pid_exists, pids)))
    assert texts(server, guided_choice=["b"]) == ("b", "b")


def test_a_stop_token_that_the_grammar_needs_is_the_requests_fault(server):
    asked = {"prompt": "b", "add_special_tokens": False}
    stops = server.http.post("/tokenize", json=asked).json()["tokens"]
    response = server.post("Hi", guided_regex="ab", stop_token_ids=stops)
    assert response.status_code == 400 and "stop_token_ids" in response.text
