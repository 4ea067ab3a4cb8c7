"""Each family's calls and thoughts, from its template to all three APIs, in special tokens."""

# ruff: noqa: RUF001

import asyncio
import json
import re
from functools import cache, partial
from types import SimpleNamespace
from typing import get_args

import jsonschema
import msgspec
import pytest
import transformers

from router.protocols.chat.body import ChatBody
from router.protocols.chat.reply import ChatReply
from router.protocols.input_processor import InputProcessor
from router.protocols.messages.body import MessagesBody
from router.protocols.messages.reply import MessagesReply
from router.protocols.prompts import PromptEncoder
from router.protocols.responses.body import ResponsesBody
from router.protocols.responses.reply import ResponsesReply
from router.settings import ReasoningParser, RouterSettings, ToolCallParser
from router.text.conversation import Conversation
from router.text.grammars.builder import build_grammar
from router.text.grammars.spec import GrammarSpec
from router.text.parsers.reply_parser import FORMS, find_markers
from router.text.templates.chat_renderer import ChatRenderer
from router.text.templates.chat_template import ChatTemplate
from router.text.tokenizer import TemplateOptions, Tokenizer
from stage.api import FinishReason, Output, SetupError, Token
from tests.router.text.test_grammar_rules import think
from tests.router.text.test_grammars import Model, parsed, tools
from tests.support import SHARED
from tests.support.models.checkpoints import CHATML, save_tokenizer
from tests.support.serving.agents import TOOLS, WEATHER, json_format
from tests.support.serving.http import HELLO
from tests.support.serving.scripted import LIMITS

NEXT = "<|end|><|start|>assistant"
CITY = '{"city": "Oslo", "days": 2}'
XML_CALLS = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
)
# For each template: its parser, a thought as the model writes it after the prompt, and calls.
FAMILIES = {
    "gpt_oss": (
        "openai",
        f"<|channel|>analysis<|message|>Hm.{NEXT}",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{CITY}",
    ),
    "deepseek_r1_distill": (
        "deepseek_v3",
        "Hm.\n</think>\n\n",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n"
        f"{CITY}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v3_1": (
        "deepseek_v31",
        "Hm.</think>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{CITY}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v3_2": (
        "deepseek_v32",
        "Hm.</think>\n\n",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="clock">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    "kimi_k2": (
        "kimi_k2",
        "<think>Hm.</think>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{CITY}<|tool_call_end|><|tool_call_begin|>functions.clock:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "glm4_6": (
        "glm45",
        "\n<think>Hm.</think>\n",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days"
        "</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>",
    ),
    "glm5_2": (
        "glm47",
        "Hm.</think>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days"
        "</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
    ),
    "qwen3_5": ("qwen3_xml", "Hm.\n</think>\n\n", XML_CALLS),
    "nemotron3": ("qwen3_xml", "Hm.\n</think>\n", XML_CALLS),
    "minimax": (
        "minimax_m2",
        "Hm.\n</think>\n\n",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="clock">\n</invoke>\n'
        "</minimax:tool_call>",
    ),
    "ministral3": (
        "mistral",
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{CITY}[TOOL_CALLS]clock[ARGS]{{}}",
    ),
}
EACH_FAMILY = pytest.mark.parametrize("name", FAMILIES)
MINIMAX = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.tool_calls %}"
    '<minimax:tool_call>\n{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">\n'
    '{% for k, v in c.function.arguments | items %}<parameter name="{{ k }}">{{ v }}</parameter>\n'
    "{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>{% endif %}{% endfor %}ai: <think>"
)
MARKER = re.compile(
    r"｜DSML｜|</?[|｜]?(?!DSML|invoke|parameter|function>)[\w:▁]+[|｜]?>|\[/?[A-Z_]+\]"
)
STOPS = ["<|call|>", "<|return|>", "<|user|>", "<|observation|>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("families"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*sorted({*MARKER.findall(str(FAMILIES))}), *STOPS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


@pytest.fixture(scope="module")
def load(folder):
    @cache
    def load(name):
        path = SHARED / "templates" / f"{name}.jinja"
        if name != "minimax" and not path.is_file():
            pytest.skip(f"the template {name} is not beside this clone")
        parser = "deepseek_v3" if name == "deepseek_r1_distill" else None  # it hides its calls
        options = TemplateOptions(MINIMAX if name == "minimax" else path.read_text(), parser)
        return Tokenizer.load(folder, optional=False, options=options)

    return load


def process(tokenizer, kind=ChatBody, **body):
    encoder = PromptEncoder(tokenizer, 10**5, 10**5)
    processor = InputProcessor(encoder, frozenset(), {}, LIMITS, RouterSettings(), 0, "", "")
    return processor.chat(kind.parse(json.dumps(body).encode()))


def answer(tokenizer, text, kind=ChatBody, reply=ChatReply, **body):
    """Return the whole reply to a body, if the model says a text."""
    request = process(tokenizer, kind, **body)
    tokens = [*tokenizer.encode(text, add_special_tokens=False), 0]
    outputs = (Output("", Token(t, 1, 0.0), None if t else FinishReason.STOP) for t in tokens)

    async def get():
        delta = request.generations[0].add_output(next(outputs), 0.0)
        request.generations[0].finish_reason = delta.finish_reason
        return delta

    async def collect():
        parts = reply(request, "m", tokenizer).whole(SimpleNamespace(get=get))
        return json.loads(b"".join([part async for part in parts]))

    return asyncio.run(collect())


def prompt(tokenizer, kind=ChatBody, **body):
    return tokenizer.chats.render(kind.parse(json.dumps(body).encode()).conversation()).text


def grammar(model, tokenizer, **body):
    spec = process(tokenizer, messages=HELLO, **{"enable_thinking": True} | body).grammar_spec
    return build_grammar(msgspec.json.decode(spec, type=GrammarSpec), model.vocabulary)


@pytest.mark.parametrize(
    ("body", "opening"),
    [
        ({}, "<|im_start|>assistant\n<think>\n"),
        ({"enable_thinking": False}, "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ({"add_generation_prompt": False}, ""),
    ],
)
def test_the_generation_prompt_is_found_whatever_the_request_makes_of_it(load, body, opening):
    chat = ChatBody.parse(json.dumps(body | {"messages": HELLO}).encode()).conversation()
    assert load("qwen3_5").chats.generation_prompt(chat) == opening


@EACH_FAMILY
def test_a_thought_and_calls_reach_each_api_and_return_to_one_prompt(load, name):
    tokenizer, (parser, thought, calls) = load(name), FAMILIES[name]
    assert tokenizer.chats.form.name == parser
    expected = [("weather", CITY), ("clock", "{}")][: 1 if name == "gpt_oss" else 2]

    body = {"tools": TOOLS, "enable_thinking": True}
    (choice,) = answer(tokenizer, thought + calls, messages=HELLO, **body)["choices"]
    said, made = choice["message"], choice["message"]["tool_calls"]
    assert (said["reasoning"], said["content"], choice["finish_reason"]) == (
        "Hm.",
        None,
        "tool_calls",
    )
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in made] == expected
    told = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain."} for call in made]
    following = prompt(tokenizer, messages=[*HELLO, said, *told], **body)
    assert following.count("Rain.") == len(expected) and "Tell the time." in following
    own = f"Hm.{NEXT} to=functions.weather<|channel|>commentary json<|message|>{CITY}<|call|>"
    assert (own if name == "gpt_oss" else calls) in following

    body["tools"] = [{"type": "function", **tool["function"]} for tool in TOOLS]
    unstored = partial(ResponsesReply, store=None)
    body["store"] = False
    reply = answer(tokenizer, thought + calls, ResponsesBody, unstored, input="Hello", **body)
    reasoning, *made = reply["output"]
    assert reasoning["content"][0]["text"] == "Hm."
    assert [(call["name"], call["arguments"]) for call in made] == expected
    told = [
        {"type": "function_call_output", "call_id": c["call_id"], "output": "Rain."} for c in made
    ]
    items = [*HELLO, *reply["output"], *told]
    assert prompt(tokenizer, ResponsesBody, input=items, **body) == following

    body["tools"] = [t["function"] | {"input_schema": t["function"]["parameters"]} for t in TOOLS]
    body["max_tokens"] = 999
    reply = answer(tokenizer, thought + calls, MessagesBody, MessagesReply, messages=HELLO, **body)
    reasoning, *made = reply["content"]
    assert (reasoning["thinking"], reply["stop_reason"]) == ("Hm.", "tool_use")
    assert [(call["name"], json.dumps(call["input"])) for call in made] == expected
    told = [{"type": "tool_result", "tool_use_id": call["id"], "content": "Rain."} for call in made]
    turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": told}]
    assert prompt(tokenizer, MessagesBody, messages=HELLO + turns, **body) == following


@EACH_FAMILY
def test_a_grammar_allows_what_the_model_would_write_and_nothing_that_misfits(model, load, name):
    _, thought, calls = FAMILIES[name]
    final = "<|channel|>final<|message|>" * (name == "gpt_oss")
    lead = f"<|channel|>commentary<|message|>So.{NEXT}" if final else "So."
    schema = json.loads(json.dumps(WEATHER["parameters"]).replace(', "maxLength": 6', ""))
    weather = {"type": "function", "function": WEATHER | {"parameters": schema, "strict": True}}
    wrong, formatted = re.sub(r"\b2(?=\n?[<}])", "10", calls), json_format({"type": "integer"})
    texts = [calls, wrong, lead + calls, lead + wrong, f"{final}12", f"{final}Hi"]
    for fields, allowed in [
        ({"tool_choice": "required", "parallel_tool_calls": True}, [0]),
        ({}, [0, 2, 4, 5]),
        ({"response_format": formatted}, [0, 4]),
    ]:
        rules = grammar(model, load(name), tools=[weather, TOOLS[1]], **fields)
        assert [n for n, t in enumerate(texts) if model.accepts(rules, thought + t)] == allowed
        tokens = model.encode(thought + calls)  # no mask makes the model spell a marker out
        assert len(model.matcher(rules).masks(tokens)) == len(tokens) + 1


@pytest.mark.parametrize("form", range(5, len(FORMS)), ids=lambda form: FORMS[form].name)
def test_forced_calls_are_always_well_formed(model, form):
    texts = {"note": {"type": "string"}, "kind": {"enum": ["a", None]}}
    schemas = [WEATHER["parameters"], {"properties": texts, "required": [*texts]}]
    offer = tools(*schemas, must_call=True, may_call_several=True)
    rules = model.grammar(tools=offer, form=type(FORMS[form]).__name__)
    for seed in range(5):
        said = model.ramble(rules, seed, getattr(FORMS[form], "value_end", '"'))
        _, text, calls = parsed(said, form, offer)
        assert calls and not text, said
        for call in calls.values():
            jsonschema.validate(
                json.loads("".join(call.arguments)), schemas[int(call.start.name[1])]
            )


@pytest.mark.parametrize(
    ("name", "stops"), [("gpt_oss", STOPS[:2]), ("glm4_6", STOPS[2:]), ("kimi_k2", ["<|im_end|>"])]
)
def test_a_turn_ends_on_the_tokens_of_its_family(load, name, stops):
    stop_ids = process(load(name), messages=HELLO).generations[0].request.params.stop_token_ids
    assert set(map(load(name).id_to_token, stop_ids)) == {"<|endoftext|>", *stops}


def test_the_end_of_a_message_is_a_marker_only_beside_harmonys_other_tokens():
    assert find_markers({0: "<|end|>", 1: "<|user|>"}) == set()
    assert find_markers({0: "<|end|>", 1: "<|channel|>", 2: "<|call|>"}) == {0, 1}


def test_a_plain_chat_in_harmony_never_shows_a_header(load):
    text = f"{FAMILIES['gpt_oss'][1]}<|channel|>final<|message|>Yes."
    for separate, content in (True, "Yes."), (False, "Hm.\nYes."):
        reply = answer(load("gpt_oss"), text, messages=HELLO, separate_reasoning=separate)
        assert reply["choices"][0]["message"]["content"] == content


def test_harmonys_thought_is_closed_at_once_if_thinking_is_off(model, load):
    rules = grammar(model, load("gpt_oss"), enable_thinking=False)
    assert think(model, rules, FAMILIES["gpt_oss"][1]) == "<|channel|>analysis<|message|><|end|>"


def history(*ids, **fields):
    names = dict(zip(ids, ["weather", "clock"], strict=True))
    calls = [{"id": i, "function": {"name": n, "arguments": "{}"}} for i, n in names.items()]
    told = [{"role": "tool", "tool_call_id": i, "content": f"{names[i]}!"} for i in reversed(ids)]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *told]


def test_harmonys_history_pairs_each_result_with_its_call_and_keeps_text_and_thought(load):
    turns = history("a", "b", content="One.", reasoning="Hm.") + history("c", "d", content="Two.")
    bare = [{"type": "function", "function": {"name": "clock"}}]
    text = prompt(load("gpt_oss"), messages=HELLO + turns, tools=bare)
    assert "type clock = () => any;" in text
    messages = re.findall(r"<\|start\|>(.*?)<\|(?:end|call)\|>", text.partition("Hello")[2])
    step = [
        "assistant to=functions.weather<|channel|>commentary json<|message|>{}",
        'functions.weather to=assistant<|channel|>commentary<|message|>"weather!"',
    ]
    step += [each.replace("weather", "clock") for each in step]
    lead = "assistant<|channel|>commentary<|message|>"
    thought = "assistant<|channel|>analysis<|message|>Hm."
    assert messages == [thought, f"{lead}One.", *step, f"{lead}Two.", *step]


def renderer(model, source, *parsers):
    template = ChatTemplate(model.tokenizer._wrapped, source)
    return SimpleNamespace(chats=ChatRenderer(template, *parsers or (None, None)))


def test_kimis_ids_name_the_tool_and_count_the_calls_of_the_chat(model):
    source = (
        "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}{% for c in m.tool_calls %}"
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }} {{ c.function.arguments }}"
        "{% endfor %}{% endfor %}"
    )
    text = prompt(renderer(model, source), messages=HELLO + history("a", "b") * 2)
    ids = ["weather:0", "clock:1", "clock:1", "weather:0", "weather:2", "clock:3", "clock:3"]
    assert re.findall(r"functions\.(\S+)", text) == [*ids, "weather:2"]


def test_a_template_that_needs_arguments_as_text_and_has_its_own_switch_is_served(model):
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<｜tool▁calls▁begin｜>"
        "{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>{% endfor %}{% endfor %}{{ '<think>' if thinking }}"
    )
    served = renderer(model, source)
    text = prompt(served, messages=HELLO + history("a", "b"), reasoning_effort="low")
    assert served.chats.form.name == "deepseek_v31"
    assert "clock<｜tool▁sep｜>{}" in text and text.endswith("clock!weather!<think>")


def test_each_parsers_name_selects_it(model):
    for name in get_args(ToolCallParser):
        assert renderer(model, CHATML, name, None).chats.form.name == name.replace("coder", "xml")
    assert {form.name for form in FORMS} <= set(get_args(ToolCallParser))
    others = {"mistral": "[THINK]", "openai_gptoss": "<|channel|>analysis<|message|>"}
    for name in get_args(ReasoningParser):
        rendered = renderer(model, CHATML, None, name).chats.render(Conversation(HELLO))
        assert rendered.markers.opening == others.get(name, "<think>")
    with pytest.raises(SetupError, match="hermes cannot read Harmony"):
        renderer(model, CHATML, "hermes", "openai_gptoss")


def test_a_tokenizer_in_another_format_is_refused_with_the_cure(tmp_path):
    (tmp_path / "tiktoken.model").touch()
    with pytest.raises(SetupError, match=r"no tokenizer\.json; .*convert its tiktoken\.model"):
        Tokenizer.load(tmp_path, optional=False)
