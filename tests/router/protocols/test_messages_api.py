"""/v1/messages through a real cluster, held to the types of Anthropic's library."""

import json
from itertools import groupby

import anthropic
import httpx
import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.support.serving.agents import CLOCK, SCHEMA, SCRIPTS, WEATHER
from tests.support.serving.http import HELLO, ids, named_events

pytestmark = pytest.mark.slow

PATH = "/v1/messages"
TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in (WEATHER, CLOCK)]
BODY = {"messages": HELLO, "tools": TOOLS, "max_tokens": 200}


def both_ways(server, extra=(), **fields):
    """Return a message, having checked that the library builds the same from its stream."""
    body, extra = BODY | fields | {"model": server.model}, {"temperature": 0, **dict(extra)}
    whole = Message.model_validate(server.http.post(PATH, json=body | extra).json())
    with server.anthropic.messages.stream(**body, extra_body=extra) as stream:
        summed = stream.get_final_message()
    assert seen(summed) == seen(whole)
    return whole


def seen(message):
    fields = {"type", "text", "thinking", "name", "input"}
    blocks = [block.model_dump(include=fields) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def test_blocks_are_numbered_from_0_and_each_is_stopped_before_the_next(scripted):
    events = named_events(scripted, PATH, BODY | scripted.says["calls"])
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)

    def step(event):
        inner = event.get("content_block") or event.get("delta") or {}
        return event["type"].removeprefix("content_block_"), event.get("index"), inner.get("type")

    expected = [("message_start", None, None)]
    for number, kinds in enumerate(
        [("text", "text_delta"), *[("tool_use", "input_json_delta")] * 2]
    ):
        expected += [
            ("start", number, kinds[0]),
            ("delta", number, kinds[1]),
            ("stop", number, None),
        ]
    expected += [("message_delta", None, None), ("message_stop", None, None)]
    assert [each for each, _ in groupby(map(step, events))] == expected


def test_a_thought_a_text_and_a_call_are_blocks_that_can_be_sent_back(scripted):
    message = both_ways(scripted, scripted.says["thought"])
    thought, text, call = message.content
    assert (thought.thinking, text.text) == ("It may rain.", "One moment.")
    assert (call.name, call.input, message.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Rain."}],
    }
    history = [
        *HELLO,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    ask = {"model": "scripted", "messages": history, "tools": TOOLS}
    usage = scripted.anthropic.messages.create(**ask, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 0
    counted = scripted.anthropic.messages.count_tokens(**ask).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_each_way_of_stopping_is_reported(scripted):
    says = scripted.says["prose"]
    assert seen(both_ways(scripted, says, tools=[]))[:3] == (
        [{"type": "text", "text": SCRIPTS["prose"]}],
        "end_turn",
        None,
    )
    assert seen(both_ways(scripted, says, stop_sequences=["x", "END"]))[1:3] == (
        "stop_sequence",
        "END",
    )
    cut = both_ways(
        scripted, says, max_tokens=5, thinking={"type": "enabled", "budget_tokens": 1024}
    )
    assert ([block.type for block in cut.content], cut.stop_reason) == (["thinking"], "max_tokens")


def test_a_call_that_is_cut_short_has_the_arguments_that_are_complete(scripted):
    length = both_ways(scripted, says := scripted.says["calls"]).usage.output_tokens
    cuts = [both_ways(scripted, says, max_tokens=n) for n in range(length - 12, length, 2)]
    assert {cut.stop_reason for cut in cuts} == {"max_tokens"}
    inputs, complete = [cut.content[-1].input for cut in cuts], {"city": "</tool_call>", "days": 2}
    assert all(each.items() <= complete.items() for each in inputs)
    assert inputs[0] != inputs[-1] == complete


def test_a_call_that_a_stop_sequence_cuts_is_the_same_whole_and_streamed(scripted):
    message = both_ways(scripted, scripted.says["calls"], stop_sequences=["days"])
    assert message.content[-1].input == {"city": "</tool_call>"}


def test_a_billing_block_that_changes_does_not_defeat_the_cache(server):
    for nonce in "ab":
        texts = f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 9
        system = [{"type": "text", "text": text} for text in texts]
        usage = server.http.post(PATH, json=BODY | {"system": system, "max_tokens": 1}).json()[
            "usage"
        ]
    assert usage["input_tokens"] <= 16


def test_a_tool_and_a_format_are_forced(server):
    (call,) = both_ways(server, tool_choice={"type": "tool", "name": "weather"}).content
    jsonschema.validate(call.input, WEATHER["parameters"])
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.type for block in both_ways(server, tool_choice=choice).content] == ["tool_use"]
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    (text,) = both_ways(server, tools=[], output_config=config).content
    jsonschema.validate(json.loads(text.text), SCHEMA)


def test_a_last_turn_of_the_assistant_is_continued(server):
    def count(messages):
        return server.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count([*HELLO, {"role": "assistant", "content": "Hi"}]) == count(HELLO) + 2


def test_an_error_in_a_stream_is_raised_by_the_library(server):
    extra = {"guided_regex": "ab", "stop_token_ids": ids(server, "b")}
    stream = server.anthropic.messages.create(
        **BODY | {"tools": []}, model="tiny", stream=True, extra_body=extra
    )
    with pytest.raises(anthropic.APIError, match="the grammar cannot go on"):
        list(stream)


def test_a_wrong_key_is_refused_in_the_shape_of_this_api(scripted):
    response = httpx.post(
        scripted.url + PATH, json=BODY, headers={"x-api-key": "no"}, trust_env=False
    )
    assert ErrorResponse.model_validate(response.json()).error.type == "authentication_error"


def saying(content):
    return {"messages": [{"role": "user", "content": content}], "tools": None}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"max_tokens": None}, 400, "max_tokens: Field required"),
        ({"tool_choice": {"type": "tool"}}, 400, "tool_choice: it needs a name"),
        (
            {"messages": [{"role": "assistant", "content": "{"}], "guided_regex": "a"},
            400,
            "continue",
        ),
        ({"model": "other"}, 404, "does not exist"),
        (saying([{"type": "image", "source": {}}]), 400, "messages.0: image parts"),
        (saying("x" * 8300), 400, "prompt is too long: 8319 tokens > 8192 maximum"),
        (saying("x" * 900_000), 400, "prompt is too long"),
        (
            saying("x" * 8000),
            400,
            "input length and `max_tokens` exceed context limit: 8019 + 200 > 8192",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, 400, "tools.0: web_search"),
        ({"tools": [{"name": "a"}]}, 400, "tools.0.input_schema"),
        ({"tool_choice": {"type": "tool", "name": "a"}}, 400, "no tool is named 'a'"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_refusal_has_the_shape_and_the_words_of_this_api(server, fields, status, words):
    response = server.http.post(PATH, json=BODY | fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, words in error.message) == (status, True), error.message
    assert error.type == {400: "invalid_request_error", 404: "not_found_error"}[status]
