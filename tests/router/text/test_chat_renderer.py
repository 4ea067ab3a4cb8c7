"""Prompts with tools, against transformers on the templates that models ship."""

import json

import pytest
import transformers

from router.errors import ApiError
from router.protocols.chat.body import ChatBody
from router.protocols.messages.body import MessagesBody
from router.protocols.responses.body import ResponsesBody
from router.text.conversation import Conversation
from router.text.events import fold
from router.text.parsers.reply_parser import ReplyParser, Thought, find_markers
from router.text.tokenizer import TemplateOptions, Tokenizer
from tests.support import SHARED
from tests.support.models.checkpoints import CHATML
from tests.support.serving.agents import CLOCK, TOOLS, WEATHER, call
from tests.support.serving.http import HELLO

FORMS = {
    **dict.fromkeys(["qwen2_5", "qwen3"], "hermes"),
    **dict.fromkeys(["qwen3_coder", "nanbeige4_2"], "qwen3_xml"),
    "llama3_1": "llama3_json",
    "glm4_6": "glm45",
    "glm5_2": "glm47",
    "deepseek_v3_2": "deepseek_v32",
}
IGNORE_TOOLS = ["gemma3", "phi3_5"]
ARGUMENTS = {"city": 'Å "x"', "days": 2}
SYSTEM = {"role": "system", "content": "Be brief."}


def history(arguments, calls=1):
    function = {"name": "weather", "arguments": arguments}
    made = [{"id": f"call_{n}", "type": "function", "function": function} for n in range(calls)]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "Rain."} for each in made]
    return [SYSTEM, *HELLO, {"role": "assistant", "content": "", "tool_calls": made}, *results]


@pytest.fixture(scope="module")
def load(tiny):
    def load(name, *parsers):
        path = SHARED / "templates" / f"{name}.jinja"
        if "{" not in name and not path.is_file():
            pytest.skip(f"the template {name} is not beside this clone")
        source = name if "{" in name else path.read_text()
        return Tokenizer.load(tiny, optional=False, options=TemplateOptions(source, *parsers))

    return load


def render(tokenizer, kind=ChatBody, **body):
    return tokenizer.chats.render(kind.parse(json.dumps(body).encode()).conversation())


def assert_as_transformers(tiny, tokenizer, text, messages, **options):
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        messages, chat_template=tokenizer.template.source, add_generation_prompt=True, **options
    )
    assert tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"]


@pytest.mark.parametrize("name", FORMS)
def test_a_prompt_with_tools_and_calls_equals_that_of_transformers(load, tiny, name):
    tokenizer, calls = load(name), 1 if name == "llama3_1" else 2
    tools = [{"function": {"strict": True} | CLOCK, "type": "function"}, TOOLS[0]]
    for rest in ([], [{"role": "assistant", "content": "Wet."}, *HELLO]):
        messages = history(json.dumps(ARGUMENTS), calls) + rest
        text, form, *_ = render(tokenizer, messages=messages, tools=tools)
        assert_as_transformers(tiny, tokenizer, text, history(ARGUMENTS, calls) + rest, tools=tools)
    assert form.name == FORMS[name]
    assert tokenizer.chats.summary.startswith(f"tool calls: {FORMS[name]};")


@pytest.mark.parametrize("name", [*FORMS, *IGNORE_TOOLS])
def test_a_plain_prompt_equals_that_of_transformers(load, tiny, name):
    messages = [SYSTEM, *HELLO, {"role": "assistant", "content": "Hi."}, *HELLO]
    text = render(tokenizer := load(name), messages=messages).text
    assert_as_transformers(tiny, tokenizer, text, messages)


@pytest.mark.parametrize(
    ("name", "parser", "thought", "opening"),
    [
        ("qwen3", None, Thought.OPTIONAL, "<think>"),
        ("nanbeige4_2", "qwen3", Thought.OPEN, "<think>"),
        ("ministral3", None, Thought.OPTIONAL, "[THINK]"),
    ],
)
def test_the_template_tells_whether_a_thought_comes_and_with_which_markers(
    load, name, parser, thought, opening
):
    chats = load(name, None, parser).chats
    rendered = chats.render(Conversation(HELLO))
    assert (rendered.thought, rendered.markers.opening) == (thought, opening)
    assert find_markers(dict(enumerate(rendered.markers))) == {0, 1}


@pytest.mark.parametrize("name", FORMS)
def test_a_call_as_the_template_writes_it_is_read_back(load, name):
    text, form, *_ = render(load(name), messages=history(ARGUMENTS), tools=TOOLS)
    written = form.write([{"name": "weather", "arguments": ARGUMENTS}])
    assert written in text
    offer = ChatBody(messages=HELLO, tools=TOOLS).conversation().tools
    (read,) = fold(ReplyParser(Thought.NONE, form, offer).push(written, True)).calls.values()
    assert json.loads("".join(read.arguments)) == ARGUMENTS


@pytest.mark.parametrize("name", [*FORMS, *IGNORE_TOOLS])
def test_the_three_apis_give_one_prompt(load, name):
    tokenizer, question = load(name), {"role": "user", "content": "And now?"}
    chat = history(ARGUMENTS, calls=2)
    chat[2] |= {"content": "Wait.", "reasoning": "Hm."}
    expected = render(tokenizer, messages=[*chat, question], tools=TOOLS)

    ids, function = ["call_0", "call_1"], {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    items = [*HELLO, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}]
    items += [{"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]}]
    items += [{"type": "function_call", "call_id": each, **function} for each in ids]
    items += [{"type": "function_call_output", "call_id": each, "output": "Rain."} for each in ids]
    tools = [{"type": "function", **each} for each in (WEATHER, CLOCK)]
    body = {"instructions": "Be brief.", "input": [*items, question], "tools": tools}
    assert render(tokenizer, ResponsesBody, **body)[:3] == expected[:3]

    said = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}]
    said += [
        {"type": "tool_use", "id": each, "name": "weather", "input": ARGUMENTS} for each in ids
    ]
    told = [{"type": "tool_result", "tool_use_id": each, "content": "Rain."} for each in ids]
    told += [{"type": "text", "text": "And now?", "cache_control": {"type": "ephemeral"}}]
    turns = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": told}]
    tools = [each | {"input_schema": each["parameters"]} for each in (WEATHER, CLOCK)]
    body = {"system": [{"type": "text", "text": "Be brief."}], "messages": turns, "tools": tools}
    assert render(tokenizer, MessagesBody, max_tokens=1, **body)[:3] == expected[:3]


@pytest.mark.parametrize("name", [*IGNORE_TOOLS, CHATML], ids=lambda name: name[:6])
def test_a_template_that_ignores_tools_gets_them_as_text(load, name):
    text, form, *_ = render(tokenizer := load(name), messages=history({"days": 2}, 2), tools=TOOLS)
    assert form.name == "hermes" and "described in the system turn" in tokenizer.chats.summary
    assert text.index("Be brief.") < text.index(json.dumps(WEATHER)) < text.index("Hello")
    assert f"{call('weather', days=2)}\n{call('weather', days=2)}" in text
    assert text.count("<tool_response>\nRain.\n</tool_response>") == 2


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("later", ["", "{{ raise_exception('only one') }}"])
def test_two_system_turns_are_joined_for_a_template_that_refuses_or_drops_the_second(
    load, role, later
):
    source = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    source += later + "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
    text = render(load(source), messages=[SYSTEM, {"role": role, "content": "Rhyme."}, *HELLO]).text
    assert text == "<system>Be brief.\n\nRhyme.<user>Hello"


def test_a_template_without_a_system_turn_gets_the_tools_in_the_first_turn(load):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert "Tell the time" in render(load(source), messages=HELLO, tools=TOOLS).text


@pytest.mark.parametrize("name", [*FORMS, *IGNORE_TOOLS])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "NaN", ""])
def test_malformed_arguments_in_the_history_are_kept(load, name, arguments):
    text = render(load(name), messages=history(arguments), tools=TOOLS).text
    assert ("invalid_json" in text) == bool(arguments)


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "system"), ("nanbeige4_2", "user"), ("gemma3", "user")]
)
def test_a_late_developer_turn_keeps_its_place_as_user_text_if_need_be(load, name, role):
    messages = [SYSTEM, *HELLO, {"role": "assistant", "content": "Hi."}]
    text = render(
        load(name), messages=[*messages, {"role": "developer", "content": "Rhyme."}, *HELLO]
    ).text
    assert f"{role}\nRhyme." in text.partition("Hi.")[2]


@pytest.mark.parametrize(
    ("name", "effort", "thought"),
    [
        ("qwen3", "high", Thought.OPTIONAL),
        ("qwen3", "none", Thought.NONE),
        ("nanbeige4_2", "low", Thought.OPEN),
        ("nanbeige4_2", "none", Thought.NONE),
        ("qwen2_5", "high", Thought.NONE),
    ],
)
def test_the_effort_switches_thinking(load, tiny, name, effort, thought):
    rendered = render(tokenizer := load(name), messages=HELLO, reasoning_effort=effort)
    assert_as_transformers(tiny, tokenizer, rendered.text, HELLO, enable_thinking=effort != "none")
    assert rendered.thought is thought


def test_the_effort_reaches_the_template(load):
    assert (
        render(load("{{ reasoning_effort }}"), messages=HELLO, reasoning_effort="low").text == "low"
    )


def test_flags_override_what_the_template_shows(load):
    tokenizer = load(CHATML, "qwen3_coder", "deepseek_r1")
    text, form, thought, *_ = render(tokenizer, messages=HELLO, tools=TOOLS)
    assert form.name == "qwen3_xml" and "<function=tool_name>" in text
    assert thought is Thought.OPTIONAL


def test_a_variable_may_choose_another_form(load):
    body = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"tool_call_format": "json"}}
    assert render(load("nanbeige4_2"), **body).form.name == "hermes"


def test_mistral_gets_ids_of_nine_characters_that_still_match(load):
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS][{{ c.function | tojson }}] id={{ c.id }} {% endfor %}"
        "{% if m.role == 'tool' %} id={{ m.tool_call_id }} {% endif %}{% endfor %}"
    )
    text, form, *_ = render(load(source), messages=history({}), tools=TOOLS)
    made, answered = (word[3:] for word in text.split() if word.startswith("id="))
    assert form.name == "mistral" and made == answered and len(made) == 9 and made.isalnum()


def test_a_refusal_that_no_mending_avoids_is_a_400(load):
    source = "{% for m in messages %}{{ raise_exception('rude') if 'Hello' in m.content }}"
    with pytest.raises(ApiError, match="rude"):
        render(load(source + "{{ m.content }}{% endfor %}"), messages=HELLO)


@pytest.mark.parametrize(
    ("name", "fields", "several"),
    [
        ("qwen3", {"tool_choice": "required"}, True),
        (CHATML, {"tool_choice": "required"}, False),
        (CHATML, {"tool_choice": "required", "parallel_tool_calls": True}, True),
        (CHATML, {}, True),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_model_that_has_not_learned_tools_is_made_to_call_only_once(load, name, fields, several):
    assert (
        render(load(name), messages=HELLO, tools=TOOLS, **fields).tools.may_call_several is several
    )
