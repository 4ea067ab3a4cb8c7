"""Custom tools, whose input is raw text, held to the types of OpenAI's library."""

import json

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from router.protocols.bodies.custom_tools import InputDecoder
from router.protocols.chat.body import ChatBody
from router.protocols.responses.body import ResponsesBody
from tests.support.serving.agents import TOOLS
from tests.support.serving.http import CHAT, HELLO, chat, named_events, streamed

PATH = "/v1/responses"
LARK = {"syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/'}
PATCH = '*** Begin Patch\n+\t"é😀" \\u0041 \\'


@pytest.mark.parametrize(
    ("arguments", "raw"),
    [
        (json.dumps({"input": PATCH}), PATCH),
        (json.dumps({"input": PATCH, "more": "b"}, ensure_ascii=False, indent=1), PATCH),
        (json.dumps({"more": "b" * 300, "input": PATCH}), PATCH),
        (json.dumps({"patch": PATCH}), PATCH),
        ('{"input": "a\\ud83d b\\q"}', "a\ufffd b\\q"),
        ('{"input": "cut \\u00', "cut "),
        ('{"input": [1]}', '{"input": [1]}'),
        ('{"inp', ""),
    ],
    ids=range(8),
)
def test_the_input_is_the_same_however_the_arguments_are_cut(arguments, raw):
    for size in (1, 2, 3, 5, 7, len(arguments)):
        decoder = InputDecoder()
        pieces = [decoder.push(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(pieces) + decoder.flush() == raw


def test_the_input_streams_as_it_is_made():
    decoder = InputDecoder()
    assert list(map(decoder.push, ['{"input": "a', "b\\", "nc", '"}'])) == ["a", "b", "\nc", ""]


def test_a_replayed_call_and_its_tool_read_as_a_function_of_one_string_in_both_apis():
    call = {"name": "patch", "input": PATCH}
    response = {
        "tools": [{"type": "custom", "name": "patch", "format": {"type": "grammar"} | LARK}],
        "input": [
            {"type": "custom_tool_call", "call_id": "a"} | call,
            {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        ],
    }
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": LARK}}
    completion = {
        "tools": [{"type": "custom", "custom": custom}],
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "a", "type": "custom", "custom": call}]},
            {"role": "tool", "tool_call_id": "a", "content": "Done."},
        ],
    }
    one = ResponsesBody.parse(json.dumps(response).encode()).conversation()
    other = ChatBody.parse(json.dumps(completion).encode()).conversation()
    assert (one.messages, one.tools.declarations) == (other.messages, other.tools.declarations)
    assert one.messages[0]["tool_calls"][0]["function"]["arguments"] == {"input": PATCH}
    properties = one.tools.callable[0].parameters["properties"]
    assert LARK["definition"] in properties["input"]["description"]


@pytest.mark.slow
def test_a_response_streams_a_custom_call_with_its_raw_input(server):
    pattern = {"type": "grammar", "syntax": "regex", "definition": 'a\\n"b"'}
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "patch", "format": pattern}]}
    body |= {"tool_choice": {"type": "custom", "name": "patch"}, "temperature": 0}
    validate = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    _, _, added, *deltas, done, item_done, last = map(validate, named_events(server, PATH, body))
    assert (added.item.type, added.item.input) == ("custom_tool_call", "")
    assert {delta.type for delta in deltas} == {"response.custom_tool_call_input.delta"}
    assert [delta.delta for delta in deltas] == list('a\n"b"')
    whole = Response.model_validate(server.http.post(PATH, json=body).json())
    calls = done, item_done.item, *last.response.output, *whole.output
    assert [call.input for call in calls] == ['a\n"b"'] * 4


@pytest.mark.slow
def test_a_chat_gives_a_custom_call_before_a_functions(scripted):
    tools = [TOOLS[0], {"type": "custom", "custom": {"name": "clock"}}]
    fields = {"tools": tools, "max_tokens": 200} | scripted.says["calls"]
    (choice,) = ChatCompletion.model_validate(chat(scripted, **fields).json()).choices
    custom, function = choice.message.tool_calls
    assert (custom.custom.name, custom.custom.input) == ("clock", "")
    assert json.loads(function.function.arguments) == {"city": "</tool_call>", "days": 2}


@pytest.mark.slow
def test_a_chat_streams_the_string_that_a_model_gave_under_another_name(scripted):
    tools = [{"type": "custom", "custom": {"name": "weather"}}]
    chunks = streamed(
        scripted, CHAT, {"messages": HELLO, "tools": tools} | scripted.says["thought"]
    )
    parts = [part for c in chunks for part in c["choices"][0]["delta"].get("tool_calls", [])]
    assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "weather")
    assert "".join(part["custom"]["input"] for part in parts) == "Oslo"
