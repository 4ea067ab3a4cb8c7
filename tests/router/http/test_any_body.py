"""Whatever a client sends, the reply is strict JSON, it is no 500, and no worker dies."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocols.bodies.schemas import UNSUPPORTED
from router.protocols.chat.body import ChatBody
from router.protocols.completions.body import CompletionBody
from router.protocols.tokenizing import DetokenizeBody, TokenizeBody
from tests.support.models.checkpoints import VOCAB
from tests.support.serving.agents import CLOCK, SCHEMA, WEATHER, json_format
from tests.support.serving.http import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

TOKEN = st.integers(0, VOCAB - 1)
TOKENS = st.lists(TOKEN, min_size=1, max_size=20)
TEXT = st.text(min_size=1, max_size=12)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(["system", "developer", "user", "assistant"]),
            "content": st.text(max_size=9)
            | st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}), max_size=2),
        }
    ),
    min_size=1,
    max_size=3,
)
VALID = {
    "n": st.integers(1, 3),
    "max_tokens": st.integers(3, 9),
    "min_tokens": st.integers(0, 3),
    "temperature": st.floats(0, 100),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(-1, 10**30),
    "min_p": st.floats(0, 1),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0.01, 100),
    "logit_bias": st.dictionaries(TOKEN.map(str), st.floats(-100, 100), max_size=3),
    "stop": TEXT | st.lists(TEXT, max_size=3),
    "stop_token_ids": TOKENS,
    "max_loops": st.integers(2, 4),
    "exit_threshold": st.floats(0, 1),
    "stream_options": st.fixed_dictionaries({"include_usage": st.booleans()}),
    **dict.fromkeys(["seed", "priority"], st.integers(-(2**63), 2**63 - 1)),
    **dict.fromkeys(["stream", "ignore_eos", "skip_special_tokens"], st.booleans()),
    **dict.fromkeys(["return_token_ids", "include_stop_str_in_output"], st.booleans()),
}
BODIES = {
    COMPLETIONS: st.fixed_dictionaries(
        {"prompt": TEXT | TOKENS | st.lists(TEXT | TOKENS, min_size=1, max_size=3)},
        optional=VALID | {"echo": st.booleans(), "logprobs": st.integers(0, 20)},
    ),
    CHAT: st.fixed_dictionaries(
        {
            "messages": MESSAGES,
            "max_completion_tokens": st.integers(3, 9),
            "logprobs": st.just(True),
        },
        optional=VALID | {"top_logprobs": st.integers(0, 20)},
    ),
    "/tokenize": st.fixed_dictionaries({"prompt": TEXT})
    | st.fixed_dictionaries({"messages": MESSAGES}),
    "/detokenize": st.fixed_dictionaries({"tokens": TOKENS}),
}
EXTREMES = [
    *(None, True, False, 0, -1, 1, VOCAB, 2**31, 2**63, -(2**63) - 1, 10**400, 1e308, 5e-324, -0.0),
    *(float("nan"), float("inf"), "", "\0", "\ud800", "1", "x" * 2000, [], [[]], [""], {}),
    *(list(range(VOCAB)), {"": None}, {"-1": 1}, {"5": 1e9}, {"9" * 5000: 1}, {"self": 1}),
]
KEYS = st.sampled_from(["role", "content", "type", "text", "include_usage", "tone", "3"])
JUNK = st.recursive(
    st.sampled_from(EXTREMES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
KINDS = CompletionBody, ChatBody, TokenizeBody, DetokenizeBody
FIELDS = {path: sorted(kind.model_fields) for path, kind in zip(BODIES, KINDS, strict=True)}


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def send(server, path, body):
    response = server.http.post(path, content=json.dumps(body))
    text = response.content.decode()
    assert response.status_code in (200, 400, 404), text
    if response.headers["content-type"] == "text/event-stream":
        *chunks, last, _ = (event.removeprefix("data: ") for event in text.split("\n\n"))
        assert last == "[DONE]"
        assert all("choices" in strict(chunk) for chunk in chunks)
    else:
        assert bool(strict(text).get("error")) == (response.status_code != 200)
    return response.status_code


def test_valid_bodies_are_served_and_spoiled_ones_never_break_anything(guarded):
    statuses = Counter()

    @settings(max_examples=200)
    @given(st.sampled_from([COMPLETIONS, CHAT, *BODIES]), st.data())
    def check(path, data):
        body = data.draw(BODIES[path])
        assert send(guarded, path, body) == 200
        names = st.sampled_from(FIELDS[path]) | st.sampled_from(sorted(UNSUPPORTED))
        spoiled = data.draw(st.dictionaries(names, JUNK, min_size=1, max_size=2))
        statuses[send(guarded, path, body | spoiled)] += 1

    check()
    assert min(statuses[200], statuses[400]) >= 5


def test_every_field_survives_every_extreme(guarded):
    common = {"max_tokens": 1, "min_tokens": 1, "max_completion_tokens": 1, "tokens": [1]}
    for path, names in FIELDS.items():
        given = {"messages": [{"role": "user", "content": ""}]} if path == CHAT else {"prompt": "a"}
        for name in set(names) - (
            set(FIELDS[COMPLETIONS]) - {"logprobs"} if path == CHAT else set()
        ):
            for value in EXTREMES:
                send(guarded, path, common | given | {name: value})


def paths(value, path=()):
    members = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, member in members:
        yield (*path, key)
        yield from paths(member, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


FUNCTION = WEATHER | {"strict": True}
PAST_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
AGENT_BODIES = {
    CHAT: {
        "messages": [
            {"role": "assistant", "content": None, "reasoning": "", "tool_calls": [PAST_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": json_format(
            SCHEMA | {"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [{}]}}}
        ),
        "reasoning_effort": "none",
    },
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", **PAST_CALL["function"]},
            {"type": "function_call_output", "call_id": "a", "output": "Rain."},
        ],
        "tools": [{"type": "function", **CLOCK}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "clock"}]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": ""}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": {}}},
    },
}


@pytest.mark.parametrize("path", AGENT_BODIES)
def test_every_part_of_an_agents_request_survives_every_kind_of_value(scripted, path):
    body = AGENT_BODIES[path] | {"max_tokens": 2}
    assert send(scripted, path, body) == 200
    for place in paths(AGENT_BODIES[path]):
        for value in (None, True, -1, 10**400, 0.5, "", "\0#", [], [[]], [{}], {}, {"type": []}):
            send(scripted, path, replaced(body, place, value))
