"""Every API turns one conversation into the same turns, and loses nothing that a tool said."""

import json
from typing import ClassVar

import pytest

from router.errors import ApiError
from router.protocols.chat.body import ChatBody
from router.protocols.input_processor import InputProcessor
from router.protocols.messages.body import CountTokensBody
from router.protocols.prompts import PromptEncoder
from router.protocols.responses.body import ResponsesBody
from router.protocols.tokenizing import TokenizeBody
from router.settings import RouterSettings
from router.text.tokenizer import TemplateOptions, Tokenizer
from stage.api import LoopLimits

NOTE = "[The image is left out, since this model reads only text.]"


def say(role, content):
    return {"role": role, "content": content}


class Chat:
    body, field = ChatBody, "messages"
    image: ClassVar = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    def reply(self, thought, text, *ids):
        calls = [{"id": each, "function": {"name": "f", "arguments": '{"a": 1}'}} for each in ids]
        return [
            say("assistant", text) | {"reasoning_content": thought or None, "tool_calls": calls}
        ]

    def result(self, call_id, content, **fields):
        return say("tool", content) | {"tool_call_id": call_id} | fields

    def read(self, entries, **fields):
        return self.body.parse(json.dumps({self.field: entries} | fields).encode()).conversation()

    def last_text(self, *entries):
        history = [say("user", "Go."), *self.reply("", "", "a"), *entries]
        return self.read(history).messages[-1]["content"]


class Tokenize(Chat):
    body = TokenizeBody


class Responses(Chat):
    body, field = ResponsesBody, "input"
    image: ClassVar = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}

    def reply(self, thought, text, *ids):
        call = {"type": "function_call", "name": "f", "arguments": '{"a": 1}'}
        reasoning = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
        return [reasoning, say("assistant", text), *(call | {"call_id": each} for each in ids)]

    def result(self, call_id, content, **fields):
        return {"type": "function_call_output", "call_id": call_id, "output": content} | fields


class Messages(Chat):
    body = CountTokensBody
    image: ClassVar = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}

    def reply(self, thought, text, *ids):
        calls = [{"type": "tool_use", "id": each, "name": "f", "input": {"a": 1}} for each in ids]
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        return [say("assistant", blocks + calls)]

    def result(self, call_id, content, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return say("user", [block | fields])


@pytest.fixture(params=[Chat, Tokenize, Responses, Messages])
def api(request):
    return request.param()


def calls(*ids):
    function = {"name": "f", "arguments": {"a": 1}}
    return {"tool_calls": [{"id": each, "type": "function", "function": function} for each in ids]}


def test_roles_that_do_not_alternate_give_the_same_turns_in_every_api(api):
    start = [say("system", "Rule."), say("user", "One."), say("user", "Two.")]
    late = [say("system", "Late."), say("user", "Three.")]
    replies = [*api.reply("", "Well."), *api.reply("Hm.", "So.", "a", "b")]
    results = [api.result("b", "B"), api.result("a", "A")]
    assert api.read(start + replies + results + late).messages == [
        *start,
        say("assistant", "Well."),
        say("assistant", "So.")
        | {"reasoning": "Hm.", "reasoning_content": "Hm."}
        | calls("a", "b"),
        *[say("tool", name.upper()) | {"tool_call_id": name} for name in "ba"],
        *late,
    ]


def test_results_with_no_id_answer_the_open_calls_in_order(api):
    results = [api.result(None, text) for text in "ABC"]
    assert api.read([*api.reply("", "", None, "b"), *results]).messages == [
        say("assistant", "") | calls("call_0", "b"),
        say("tool", "A") | {"tool_call_id": "call_0"},
        say("tool", "B") | {"tool_call_id": "b"},
        say("user", "A tool reports:\nC"),
    ]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"status": "failed"}, "Error: 1"),
        ({"is_error": True}, "Error: 1"),
        ({"status": "running"}, "Still running: 1"),
        ({"status": "completed"}, "1"),
    ],
)
def test_a_result_tells_how_its_call_went(api, fields, text):
    assert api.last_text(api.result("a", "1", **fields)) == text


def test_a_tools_picture_becomes_a_note_and_a_users_own_is_refused(api):
    parts = [{"type": "text", "text": "See:"}, api.image]
    assert api.last_text(api.result("a", parts)) == f"See:\n{NOTE}"
    assert api.last_text(api.result("a", "Attached."), say("user", parts)) == f"See:\n{NOTE}"
    with pytest.raises(ApiError, match=r"image.* parts are not supported"):
        api.last_text(api.result("a", ""), *api.reply("", "Done."), say("user", parts))


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "tool_reference", "tool_name": "f"}, "The tool f can now be called."),
        ({"type": "tool_removal", "tool": {"name": "f"}}, "The tool f can no longer be called."),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}, "T\nD"),
        ({"type": "document", "source": {"content": [Messages.image]}}, NOTE),
        ({"type": "document", "source": {"type": "base64"}}, NOTE.replace("image", "document")),
        ({"type": "input_file", "file_data": "AAAA"}, NOTE.replace("image", "file")),
        (
            {"type": "search_result", "source": "S", "content": [{"type": "text", "text": "C"}]},
            "S\nC",
        ),
        ({"type": "new", "a": "é", "blob": "AB" * 200}, '{"type": "new", "a": "é", "blob": "..."}'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_model_is_told_what_any_part_of_a_result_says(api, part, text):
    assert api.last_text(api.result("a", [part])) == text


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"thinking": {"type": "between_tools"}}, None),
        ({"thinking_token_budget": 0}, 0),
        ({"thinking_token_budget": -1}, None),
        ({"thinking_token_budget": 9, "thinking": {"budget_tokens": 7}}, 7),
    ],
)
def test_a_thoughts_budget_is_read_in_each_spelling(api, fields, budget):
    assert api.read([say("user", "Go.")], **fields).thought_budget == budget


def test_a_response_takes_a_budget_among_its_reasoning_options():
    assert Responses().read("Go.", reasoning={"max_tokens": 7}).thought_budget == 7


@pytest.mark.parametrize(
    "name", ["lora_path", "lora_request", "adapter_id", "thinking_budget", "regex", "json_schema"]
)
def test_a_field_that_cannot_be_honoured_is_refused_by_its_name(api, name):
    with pytest.raises(ApiError, match=f"{name} is not supported"):
        api.read([say("user", "Go.")], **{name: "a"})


@pytest.mark.parametrize(
    "off",
    [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}],
)
def test_thinking_is_off_even_if_the_template_has_no_switch(tiny, off):
    options = TemplateOptions("{{ messages[0].content }}<think>")
    encoder = PromptEncoder(Tokenizer.load(tiny, optional=False, options=options), 2**20, 999)
    limits = LoopLimits(1, False, 1, 1, 1)
    processor = InputProcessor(encoder, frozenset(), {}, limits, RouterSettings(), 0, "", "")
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    assert processor.chat(ChatBody.model_validate(body)).grammar_spec is None
    spec = processor.chat(ChatBody.model_validate(body | off)).grammar_spec
    assert json.loads(spec)["thought_budget"] == 0
