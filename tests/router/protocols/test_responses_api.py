"""/v1/responses through a real cluster, held to the types of OpenAI's library."""

import json
from itertools import groupby

import jsonschema
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.serving.agents import CLOCK, SCHEMA, WEATHER
from tests.support.serving.http import assert_refused, named_events

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
BODY = {"input": "Hello", "tools": TOOLS, "temperature": 0, "store": True}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def texts(response):
    """Each item's type, status and text."""
    return [
        (item["type"], item["status"], item.get("arguments") or item["content"][0]["text"])
        for item in response["output"]
    ]


def test_each_item_and_part_is_added_before_its_deltas_and_done_after_them(scripted):
    events = named_events(scripted, PATH, BODY | scripted.says["thought"])
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(kind):
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if "text" in kind else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = *item("reasoning_text"), *item("output_text"), *item("function_call_arguments")
    kinds = [kind for kind, _ in groupby(event["type"].partition(".")[2] for event in events)]
    assert kinds == ["created", "in_progress", *items, "completed"]

    last = events[-1]["response"]
    assert last["id"] == events[0]["response"]["id"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == last["output"]
    for number, (made, (*_, text)) in enumerate(zip(last["output"], texts(last), strict=True)):
        own = [event for event in events if event.get("output_index") == number]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {made["id"]}
        assert "".join(event.get("delta", "") for event in own) == text


def test_a_whole_response_is_what_its_stream_ends_with(scripted):
    body = BODY | scripted.says["thought"] | {"instructions": "Be brief.", "metadata": {"a": "b"}}
    whole = scripted.http.post(PATH, json=body).json()
    last = named_events(scripted, PATH, body)[-1]["response"]
    expected = {
        "reasoning": "It may rain.",
        "message": "One moment.",
        "function_call": '{"city": "Oslo"}',
    }
    assert (
        texts(whole)
        == texts(last)
        == [(kind, "completed", text) for kind, text in expected.items()]
    )
    response = Response.model_validate(whole)
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert last["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_a_response_that_is_cut_off_is_incomplete(scripted):
    body = BODY | scripted.says["prose"] | {"reasoning": {"effort": "low"}, "max_output_tokens": 5}
    last = EVENT.validate_python(named_events(scripted, PATH, body)[-1])
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in last.response.output] == [
        ("reasoning", "incomplete")
    ]


def test_the_library_sends_its_own_items_back(scripted):
    ask = {"model": "scripted", "tools": TOOLS, "extra_body": scripted.says["thought"]}
    with scripted.openai.responses.stream(input="Hello", **ask) as stream:
        first = stream.get_final_response()
    result = {
        "type": "function_call_output",
        "call_id": first.output[-1].call_id,
        "output": "Rain.",
    }
    history = [{"role": "user", "content": "Hello"}, *first.output, result]
    second = scripted.openai.responses.create(input=history, **ask)
    assert second.usage.input_tokens > first.usage.input_tokens + len(
        "It may rain.One moment.Rain."
    )


def test_a_format_and_a_named_tool_are_forced(server):
    text = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    response = server.openai.responses.create(model="tiny", input="Hi", text=text)
    jsonschema.validate(json.loads(response.output_text), SCHEMA)
    choice = {"type": "function", "name": "clock"}
    response = Response.model_validate(
        server.http.post(PATH, json=BODY | {"tool_choice": choice}).json()
    )
    assert ([item.name for item in response.output], response.tool_choice.name) == (
        ["clock"],
        "clock",
    )


def test_a_call_in_a_namespace_names_both_and_can_be_sent_back(server):
    tools = [{"type": "namespace", "name": "home", "description": "", "tools": TOOLS[1:]}]
    ask = {"model": "tiny", "tools": tools, "tool_choice": "required"}
    (call,) = server.openai.responses.create(input="Hi", **ask).output
    assert (call.namespace, call.name) == ("home", "clock")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon."}
    assert server.openai.responses.create(input=[call, result], **ask).status == "completed"


def test_an_error_is_the_last_event_of_a_stream(server):
    body = {
        "input": "Hi",
        "guided_regex": "a",
        "stop_token_ids": server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"],
    }
    *_, failed, error = map(EVENT.validate_python, named_events(server, PATH, body))
    assert (failed.response.status, error.type) == ("failed", "error")
    assert "the grammar cannot go on" in error.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [], "instructions": "Be brief."}, "input: it holds no message"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: web_search"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "no tool is named 'x'"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input.0: web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "x" * 9000}, "This model's maximum context length is 8192 tokens"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format.schema",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_not_supported_is_a_400_that_names_it(server, fields, words):
    assert_refused(server.http.post(PATH, json=BODY | fields), 400, next(iter(fields)), words)
