"""Tools and reasoning on the chat route, through real clusters."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.serving.agents import SCRIPTS, TOOLS, WEATHER
from tests.support.serving.http import CHAT, HELLO, assert_refused, chat, ids, joined, streamed

pytestmark = pytest.mark.slow

NAMED = {"type": "function", "function": {"name": "weather"}}


def both_ways(server, **fields):
    """Return a reply's choice and usage, having checked that its stream adds up to the same."""
    body = {"messages": HELLO, "tools": TOOLS, "temperature": 0, "max_tokens": 300} | fields
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    whole, state = ChatCompletion.model_validate(response.json()), ChatCompletionStreamState()
    for chunk in streamed(server, CHAT, body | {"stream_options": {"include_usage": True}}):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    summed = state.current_completion_snapshot
    assert list(map(seen, summed.choices)) == list(map(seen, whole.choices))
    assert summed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return seen(whole.choices[0]), whole.usage


def seen(choice):
    message, calls = choice.message, choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    functions = [(call.function.name, call.function.arguments) for call in calls]
    return getattr(message, "reasoning", None), message.content, functions, choice.finish_reason


def test_calls_that_the_model_chooses_to_write_are_parsed(scripted):
    calls = [("clock", "{}"), ("weather", '{"city": "</tool_call>", "days": 2}')]
    reply, _ = both_ways(scripted, n=2, **scripted.says["calls"])
    assert reply == (None, "Let me see.", calls, "tool_calls")


def test_without_parallel_calls_the_reply_ends_with_its_first_call(scripted):
    reply, _ = both_ways(scripted, parallel_tool_calls=False, **scripted.says["calls"])
    assert reply[2:] == ([("clock", "{}")], "tool_calls")


def test_nothing_is_a_call_if_the_choice_is_none(scripted):
    reply, _ = both_ways(scripted, tool_choice="none", **scripted.says["calls"])
    assert reply == (None, SCRIPTS["calls"], [], "stop")


def test_a_tool_that_is_not_listed_is_called_in_every_api(scripted):
    says = scripted.says["calls"] | {"max_tokens": 300}
    (_, _, calls, _), _ = both_ways(scripted, tools=TOOLS[:1], **says)
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "patch"}]} | says
    _, *items = scripted.http.post("/v1/responses", json=body).json()["output"]
    body = {"messages": HELLO, "tools": [{"name": "other", "input_schema": {}}]} | says
    _, *blocks = scripted.http.post("/v1/messages", json=body).json()["content"]
    assert [name for name, _ in calls] == [each["name"] for each in blocks] == ["clock", "weather"]
    assert [(item["name"], item["arguments"]) for item in items] == calls


def test_a_thought_is_closed_at_its_budget_even_if_it_stays_in_the_content(scripted):
    fields = {"thinking": {"budget_tokens": 2}, "max_tokens": 3}
    for separate in (True, False):
        reply = chat(scripted, **fields, separate_reasoning=separate, **scripted.says["prose"])
        assert reply.json()["choices"][0]["token_ids"][2:] == ids(scripted, "</think>")


def test_a_thought_in_special_tokens_is_split_off_and_counted(scripted):
    reply, usage = both_ways(scripted, **scripted.says["thought"])
    assert reply == ("It may rain.", "One moment.", [("weather", '{"city": "Oslo"}')], "tool_calls")
    tokens = chat(scripted, max_tokens=99, **scripted.says["thought"]).json()["choices"][0]
    (end,) = scripted.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
    assert usage.completion_tokens_details.reasoning_tokens == tokens["token_ids"].index(end) + 1


def test_a_plain_chat_splits_its_thought_off_under_both_names(scripted):
    fields = {"max_tokens": 99} | scripted.says["thought"]
    thought, _, text = SCRIPTS["thought"].removeprefix("<think>\n").partition("\n</think>\n\n")
    expected = {"content": text, "reasoning": thought, "reasoning_content": thought}
    (whole,) = chat(scripted, **fields).json()["choices"]
    (summed,) = joined(streamed(scripted, CHAT, {"messages": HELLO} | fields))
    assert whole["message"] == summed["message"] == {"role": "assistant"} | expected


def test_a_thought_stays_in_the_content_on_request(scripted):
    fields = {"separate_reasoning": False} | scripted.says["thought"]
    reply, _ = both_ways(scripted, tools=None, **fields)
    text = SCRIPTS["thought"].replace("<think>", "").replace("</think>", "")
    assert reply == (None, text, [], "stop")
    (reasoning, text, calls, _), _ = both_ways(scripted, **fields)
    assert (reasoning, text) == (None, SCRIPTS["thought"].partition("\n<tool_call>")[0])
    assert calls == [("weather", '{"city": "Oslo"}')]


def test_a_call_that_a_thought_only_quotes_is_no_forced_call(scripted):
    fields = {"separate_reasoning": False, "tool_choice": "required", "enable_thinking": True}
    (reasoning, _, calls, _), _ = both_ways(
        scripted, **fields, max_tokens=8, **scripted.says["calls"]
    )
    assert reasoning and not calls


def test_a_thought_that_the_prompt_opens_and_the_limit_cuts_is_only_reasoning(scripted):
    fields = {"tools": None, "reasoning_effort": "low", "max_tokens": 5}
    (reasoning, *rest), usage = both_ways(scripted, **fields, **scripted.says["prose"])
    assert reasoning and SCRIPTS["prose"].startswith(reasoning)
    assert (*rest, usage.completion_tokens_details.reasoning_tokens) == (None, [], "length", 5)


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_call_that_is_cut_short_ends_with_length_and_gains_nothing(scripted, is_forced):
    fields = (
        {"tool_choice": NAMED, "reasoning_effort": "none"}
        if is_forced
        else scripted.says["thought"]
    )
    (_, _, [(_, complete)], _), usage = both_ways(scripted, **fields)
    lengths = set()
    for max_tokens in range(1, usage.completion_tokens, 1 + 2 * is_forced):
        (_, _, calls, finish), _ = both_ways(scripted, max_tokens=max_tokens, **fields)
        assert finish == "length"
        assert all(complete.startswith(arguments) for _, arguments in calls)
        lengths |= {len(arguments) for _, arguments in calls}
    assert len(lengths) > 2


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        NAMED,
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
    ],
    ids=lambda choice: str(choice)[:20],
)
def test_even_a_random_model_makes_valid_forced_calls(server, choice):
    tools = TOOLS[:1] if choice == "required" else TOOLS
    for seed in range(3):
        fields = {
            "tool_choice": choice,
            "parallel_tool_calls": False,
            "temperature": 1,
            "seed": seed,
        }
        (_, content, [(name, arguments)], finish), _ = both_ways(server, tools=tools, **fields)
        assert (content, name, finish) == (None, "weather", "tool_calls")
        jsonschema.validate(json.loads(arguments), WEATHER["parameters"])


def test_each_tool_turn_finds_the_pages_that_it_shares_with_the_turn_before(server):
    messages, before = [{"role": "user", "content": "Ten turns."}], []
    for turn in range(10):
        fields = {"messages": messages, "tools": TOOLS}
        reply = chat(server, **fields, tool_choice=NAMED, max_tokens=200).json()
        prompt, message = reply["prompt_token_ids"], reply["choices"][0]["message"]
        assert prompt == server.http.post("/tokenize", json=fields).json()["tokens"]
        assert prompt[: len(before)] == before
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(before) // 16 * 16
        result = {
            "role": "tool",
            "tool_call_id": message["tool_calls"][0]["id"],
            "content": str(turn),
        }
        messages, before = [*messages, message, result], prompt


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": ["f"]}, "tools.0"),
        ({"tools": [{"type": "mcp"}]}, "tools.0: mcp tools"),
        ({"tools": [{"type": "custom"}]}, "tools.0.custom"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"tools": function(name='a"b')}, "tools.0.function.name"),
        ({"tools": function(parameters={"type": "array"})}, "tools.0.function.parameters"),
        ({"tools": function() * 2}, "tools.1"),
        (
            {"tools": function(strict=True, parameters={"properties": {"a": {"if": {}}}})},
            "tools.0.function.parameters.properties.a",
        ),
        ({"tool_choice": "always", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}, "tools": TOOLS}, "tool_choice.function"),
        ({"tool_choice": NAMED, "tools": TOOLS[1:]}, "tool_choice: no tool is named 'weather'"),
        ({"messages": [{"role": "tool", "content": 1}]}, "messages.0"),
        ({"reasoning_effort": "hard"}, "reasoning_effort"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_tool_is_a_400_that_names_the_place(server, fields, place):
    assert_refused(chat(server, **fields), 400, next(iter(fields)), place)


def test_an_overlong_prompt_is_refused_in_the_words_that_libraries_know(server):
    for content in ("x" * 9000, "x" * 900_000):
        for response in (
            chat(server, messages=[{"role": "user", "content": content}]),
            server.post(["a", content]),
        ):
            error = response.json()["error"]
            assert error["message"].startswith("This model's maximum context length is 8192 tokens")
            assert error["code"] == "context_length_exceeded"
